use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::{ReadWriteFlags, preadv2};

use crate::Exposed;

/// A count of events behind a descriptor that a program can poll. It stays open across `fork`.
#[derive(Debug)]
pub struct Doorbell {
    fd: Exposed,
    /// It was not `O_NONBLOCK` when a ring tried to write to it.
    was_blocking: AtomicBool,
}

impl Doorbell {
    pub fn new() -> io::Result<Doorbell> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE)?.into();
        Ok(Doorbell { fd, was_blocking: false.into() })
    }

    /// Adds one event.
    pub fn ring(&self) {
        // This fails only if the program has closed the descriptor, and then nobody listens.
        let _ = rustix::io::write(&self.fd, &1u64.to_ne_bytes());
    }

    /// Takes one event. Waits for it unless the descriptor is `O_NONBLOCK` (`EAGAIN`) or a signal
    /// arrives (`EINTR`). It is a `pthread_cancel` point, as in libibverbs.
    pub fn take(&self) -> io::Result<()> {
        crate::sys::cancellable_read(self.as_raw_fd(), &mut [0; 8]).map(drop)
    }

    /// Whether [`Self::take`] would wait.
    pub fn is_blocking(&self) -> bool {
        fcntl_getfl(&self.fd).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK))
    }

    pub(crate) fn may_be_nonblocking(&self) -> bool {
        !self.was_blocking.load(Relaxed)
    }

    pub(crate) fn ring_as_blocking(&self) {
        self.was_blocking.store(true, Relaxed);
        self.ring();
    }

    /// Takes one event if there is one, whatever the descriptor's mode.
    pub fn try_take(&self) -> bool {
        preadv2(&self.fd, &mut [IoSliceMut::new(&mut [0; 8])], u64::MAX, ReadWriteFlags::NOWAIT).is_ok()
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl AsRawFd for Doorbell {
    fn as_raw_fd(&self) -> RawFd {
        self.fd.as_fd().as_raw_fd()
    }
}
