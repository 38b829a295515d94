//! What belongs to one process, and so not to a child that `fork` copies it into.
//!
//! A child has none of its parent's threads, and may find any lock held for ever. So the handles of
//! the API keep their state in a [`ProcessLocal`], and no code behind them ever sees an inherited
//! object.
#![allow(unsafe_code)]

pub(crate) mod descriptor;

use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Once;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64};

static CURRENT: AtomicU64 = AtomicU64::new(0);

/// Tells a process from its ancestors, without a system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(u64);

impl Generation {
    pub fn current() -> Self {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers are plain functions that do not unwind.
        HANDLERS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        Self(CURRENT.load(Relaxed))
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == CURRENT.load(Relaxed)
    }

    /// Starts a new generation without a fork, because the program is closing the library's descriptors.
    ///
    /// # Safety
    ///
    /// No thread may be using a value that it got from a [`ProcessLocal`], since that closes the descriptors in it.
    /// Nor may any thread rely afterwards on a lock that is kept in one.
    pub unsafe fn advance() {
        descriptor::note_closure_by_program();
        before_fork();
        // SAFETY: the caller's promise.
        unsafe { in_child() };
    }
}

extern "C" fn before_fork() {
    descriptor::freeze();
}

extern "C" fn in_parent() {
    descriptor::thaw();
}

/// # Safety
///
/// As for [`Generation::advance`]. A forked child has no other thread.
unsafe extern "C" fn in_child() {
    CURRENT.fetch_add(1, Relaxed);
    // SAFETY: every owner of a descriptor is of an old generation now.
    unsafe { descriptor::close_all() };
    descriptor::thaw();
}

/// A value that only the process which made it can reach. A child leaks its copy instead of dropping it.
#[derive(Debug)]
pub struct ProcessLocal<T> {
    value: ManuallyDrop<T>,
    generation: Generation,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), generation: Generation::current() }
    }

    #[inline]
    pub fn get(&self) -> Option<&T> {
        self.generation.is_current().then_some(&self.value)
    }
}

impl<T: Default> Default for ProcessLocal<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.generation.is_current() {
            // SAFETY: the value is not used again.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

/// A static that starts afresh in each forked child.
pub struct ProcessStatic<T>(AtomicPtr<ProcessLocal<T>>);

impl<T: Default + Send + Sync + 'static> ProcessStatic<T> {
    #[expect(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub fn get(&self) -> &'static T {
        loop {
            let before = self.0.load(Acquire);
            if let Some(value) = self.existing() {
                return value;
            }
            let _ = self.0.compare_exchange(before, Box::leak(Box::default()), AcqRel, Acquire);
        }
    }

    /// Returns the value, if this process has used it. Safe in a signal handler.
    pub fn existing(&self) -> Option<&'static T> {
        // SAFETY: what is stored there is never freed.
        unsafe { self.0.load(Acquire).as_ref() }?.get()
    }
}
