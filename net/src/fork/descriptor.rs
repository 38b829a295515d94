//! The descriptors that the library opens for itself, and that a forked child must not keep.
//!
//! A child's copy of a socket would swallow packets, and keep claims alive, once the parent has
//! closed its own.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut, RangeInclusive};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use super::Generation;
use crate::lock;

/// A bit for each descriptor that is a [`Private`]. Only the pages in use take memory.
static OPEN: [AtomicU64; 1 << 18] = [const { AtomicU64::new(0) }; _];
static HIGHEST: AtomicI32 = AtomicI32::new(-1);
/// Locked across `fork`, and while a descriptor is opened or closed, so a child sees `OPEN` exact.
static CHANGING: Mutex<()> = Mutex::new(());
/// How often the program has closed the library's descriptors.
static CLOSURES: AtomicU64 = AtomicU64::new(0);

thread_local! {
    // No destructor, so that it also works in a `fork` from an exit handler.
    static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, ()>>>> = const { Cell::new(None) };
}

/// Keeps other threads from opening or closing a [`Private`] until [`thaw`].
pub(crate) fn freeze() {
    HELD.set(Some(ManuallyDrop::new(lock(&CHANGING))));
}

pub(crate) fn thaw() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

#[inline]
fn flag_of(fd: RawFd) -> Option<(&'static AtomicU64, u64)> {
    OPEN.get(usize::try_from(fd).ok()? / 64).map(|word| (word, 1 << (fd % 64)))
}

#[inline]
fn is_private(fd: RawFd) -> bool {
    flag_of(fd).is_some_and(|(word, bit)| word.load(Relaxed) & bit != 0)
}

/// Refuses a descriptor past the end of `OPEN`.
fn check(fd: &impl AsRawFd) -> io::Result<()> {
    flag_of(fd.as_raw_fd()).map(drop).ok_or(rustix::io::Errno::MFILE.into())
}

fn forget(fd: RawFd) {
    flag_of(fd).map(|(word, bit)| word.fetch_and(!bit, Relaxed));
}

/// Whether a [`Private`] has one of these descriptors. Safe in a signal handler.
#[inline]
pub fn is_any_private(fds: RangeInclusive<RawFd>) -> bool {
    (0.max(*fds.start())..=HIGHEST.load(Relaxed).min(*fds.end())).any(is_private)
}

/// Closes every [`Private`] descriptor at the start of a new generation. Call it between [`freeze`] and [`thaw`].
///
/// # Safety
///
/// No [`Private`] that exists may be used again.
pub(super) unsafe fn close_all() {
    for fd in (0..=HIGHEST.load(Relaxed)).filter(|&fd| is_private(fd)) {
        forget(fd);
        // SAFETY: the caller's promise. An owner of an old generation does not close it when it is dropped.
        unsafe { rustix::io::close(fd) };
    }
}

/// Closes the socket behind `fd` while other threads may still use that number.
///
/// The number then stands for `placeholder` until its owner is dropped, so no call reaches a file opened later.
pub(crate) fn close_in_place(fd: &Private<impl AsRawFd>, placeholder: impl AsFd) -> io::Result<()> {
    // SAFETY: the descriptor is open while its owner lives, and this second owner never closes it.
    let mut target = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(fd.raw()) });
    Ok(rustix::io::dup3(placeholder, &mut target, rustix::io::DupFlags::CLOEXEC)?)
}

pub(crate) fn note_closure_by_program() {
    CLOSURES.fetch_add(1, Relaxed);
}

/// The owner of a descriptor that the program polls. It stays open across `fork`.
///
/// Once the program has closed the library's descriptors, the number is the program's, and is left alone.
#[derive(Debug)]
pub struct Exposed {
    fd: ManuallyDrop<OwnedFd>,
    closures: u64,
}

impl From<OwnedFd> for Exposed {
    fn from(fd: OwnedFd) -> Self {
        Self { fd: ManuallyDrop::new(fd), closures: CLOSURES.load(Relaxed) }
    }
}

impl AsFd for Exposed {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        if self.closures == CLOSURES.load(Relaxed) {
            // SAFETY: `fd` is not used again.
            unsafe { ManuallyDrop::drop(&mut self.fd) };
        }
    }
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
        let _changing = lock(&CHANGING);
        let inner = open().map_err(Into::into)?;
        check(&inner)?;
        Ok(Private::record(inner, generation))
    }

    /// As [`Self::open`], for the two ends of a pipe.
    pub(crate) fn open_pair(
        open: impl FnOnce() -> rustix::io::Result<(T, T)>,
    ) -> io::Result<[Private<T>; 2]> {
        let generation = Generation::current();
        let _changing = lock(&CHANGING);
        let ends: [T; 2] = open()?.into();
        ends.iter().try_for_each(check)?;
        Ok(ends.map(|end| Private::record(end, generation)))
    }

    fn record(inner: T, generation: Generation) -> Private<T> {
        HIGHEST.fetch_max(inner.as_raw_fd(), Relaxed);
        flag_of(inner.as_raw_fd()).map(|(word, bit)| word.fetch_or(bit, Relaxed));
        Private { inner: ManuallyDrop::new(inner), generation }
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
            let _changing = lock(&CHANGING);
            forget(self.raw());
            // SAFETY: `inner` is not used again.
            unsafe { ManuallyDrop::drop(&mut self.inner) };
        }
    }
}
