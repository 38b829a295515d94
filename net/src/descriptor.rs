//! The descriptors that the library opens for itself, and that a forked child must not keep.
//!
//! A child's copy of a socket would swallow packets, and keep claims alive, once the parent has
//! closed its own.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Mutex, MutexGuard};

use crate::{Generation, lock};

type Open = BTreeSet<RawFd>;

/// Locked across `fork`, and while a descriptor is opened or closed, so a child sees it exact.
static OPEN: Mutex<Open> = Mutex::new(Open::new());

thread_local! {
    // No destructor, so that it also works in a `fork` from an exit handler.
    static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, Open>>>> = const { Cell::new(None) };
}

/// Keeps other threads from opening or closing a [`Private`] until [`thaw`].
pub(crate) fn freeze() {
    HELD.set(Some(ManuallyDrop::new(lock(&OPEN))));
}

pub(crate) fn thaw() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

/// For the start of a new generation, between [`freeze`] and [`thaw`].
pub(crate) fn close_all() {
    let mut held = HELD.take();
    for fd in held.iter_mut().flat_map(|open| std::mem::take(&mut ***open)) {
        // SAFETY: the descriptor's owner is of an old generation, so it is never used or closed again.
        unsafe { rustix::io::close(fd) };
    }
    HELD.set(held);
}

/// The owner of a descriptor that is closed in every forked child.
///
/// A child must not use it, so it has to be behind a [`ProcessLocal`](crate::ProcessLocal).
#[derive(Debug)]
pub struct Private<T: AsRawFd> {
    inner: ManuallyDrop<T>,
    generation: Generation,
}

impl<T: AsRawFd> Private<T> {
    /// `open` must not block, nor make or drop another `Private`.
    pub fn open<E: Into<io::Error>>(open: impl FnOnce() -> Result<T, E>) -> io::Result<Private<T>> {
        let generation = Generation::current();
        let mut registry = lock(&OPEN);
        let inner = open().map_err(Into::into)?;
        registry.insert(inner.as_raw_fd());
        Ok(Private { inner: ManuallyDrop::new(inner), generation })
    }

    #[inline]
    pub fn raw(&self) -> RawFd {
        self.inner.as_raw_fd()
    }
}

impl<T: AsRawFd> Deref for Private<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T: AsRawFd> DerefMut for Private<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}

impl<T: AsRawFd + AsFd> AsFd for Private<T> {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

impl<T: AsRawFd> Drop for Private<T> {
    fn drop(&mut self) {
        if self.generation.is_current() {
            let mut registry = lock(&OPEN);
            registry.remove(&self.raw());
            // SAFETY: `inner` is not used again.
            unsafe { ManuallyDrop::drop(&mut self.inner) };
        }
    }
}
