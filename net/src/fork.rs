//! Descriptors that a forked child must not keep.
//!
//! A child's copy of a socket would swallow packets, and keep claims alive, once the parent has
//! closed its own.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once};

use crate::lock;

static GENERATION: AtomicU64 = AtomicU64::new(0);
/// Locked across `fork`, and while a descriptor is opened or closed, so a child sees it exact.
static OPEN: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

thread_local! {
    // No destructor, so that it also works in a `fork` from an exit handler.
    static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, Vec<RawFd>>>>> = const { Cell::new(None) };
}

/// A number that changes in the child of each `fork` after the first use of this crate.
#[inline]
pub fn fork_generation() -> u64 {
    GENERATION.load(Relaxed)
}

extern "C" fn before_fork() {
    HELD.set(Some(ManuallyDrop::new(lock(&OPEN))));
}

extern "C" fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    if let Some(mut open) = HELD.take().map(ManuallyDrop::into_inner) {
        for fd in open.drain(..) {
            // SAFETY: the descriptor's `Private` is now of an old generation, so it neither uses
            // nor closes it again.
            unsafe { rustix::io::close(fd) };
        }
    }
}

/// The owner of a descriptor that is closed in every forked child.
#[derive(Debug)]
pub struct Private<T: AsRawFd> {
    inner: ManuallyDrop<T>,
    generation: u64,
}

impl<T: AsRawFd> Private<T> {
    /// `open` must not block, nor make or drop another `Private`.
    pub fn open<E: Into<io::Error>>(open: impl FnOnce() -> Result<T, E>) -> io::Result<Private<T>> {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers are plain functions that do not unwind.
        HANDLERS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        let mut registry = lock(&OPEN);
        let inner = open().map_err(Into::into)?;
        registry.push(inner.as_raw_fd());
        Ok(Private { inner: ManuallyDrop::new(inner), generation: fork_generation() })
    }

    #[inline]
    fn check(&self) -> io::Result<()> {
        if self.generation == fork_generation() { Ok(()) } else { Err(rustix::io::Errno::BADF.into()) }
    }

    /// `EBADF` in a child.
    #[inline]
    pub fn get(&self) -> io::Result<&T> {
        self.check().map(|()| &*self.inner)
    }

    #[inline]
    pub fn get_mut(&mut self) -> io::Result<&mut T> {
        self.check().map(|()| &mut *self.inner)
    }

    /// -1 in a child, which system calls refuse and `poll` skips.
    #[inline]
    pub fn raw(&self) -> RawFd {
        self.get().map_or(-1, T::as_raw_fd)
    }
}

impl<T: AsRawFd> Drop for Private<T> {
    fn drop(&mut self) {
        if let Ok(fd) = self.get().map(T::as_raw_fd) {
            let mut registry = lock(&OPEN);
            registry.retain(|&open| open != fd);
            // SAFETY: `inner` is not used again.
            unsafe { ManuallyDrop::drop(&mut self.inner) };
        }
    }
}
