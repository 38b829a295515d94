//! Locks that ignore poisoning.
//!
//! The locks are the standard library's, which keep no global state and so survive a `fork`.

use std::sync::{self, PoisonError, TryLockError};
pub use std::sync::{MutexGuard, RwLockReadGuard, RwLockWriteGuard};

use rxe_core::Shared;

#[derive(Debug, Default)]
pub struct Mutex<T>(sync::Mutex<T>);

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self(sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

#[derive(Debug, Default)]
pub struct RwLock<T>(sync::RwLock<T>);

impl<T> RwLock<T> {
    pub const fn new(value: T) -> Self {
        Self(sync::RwLock::new(value))
    }

    pub fn read(&self) -> RwLockReadGuard<'_, T> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, T> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Lets the protocol's state that lanes share be protected by one of these locks.
macro_rules! shared {
    ($lock:ident, $read:ident, $write:ident) => {
        impl<T: Send + Sync + 'static> $lock<T> {
            pub fn share(value: T) -> Box<dyn Shared<T>> {
                Box::new(Self::new(value))
            }
        }

        impl<T: Send + Sync> Shared<T> for $lock<T> {
            fn lend(&self, borrower: &mut dyn FnMut(&T)) {
                borrower(&self.$read());
            }

            fn lend_mut(&self, borrower: &mut dyn FnMut(&mut T)) {
                borrower(&mut self.$write());
            }
        }
    };
}

shared!(Mutex, lock, lock);
shared!(RwLock, read, write);
