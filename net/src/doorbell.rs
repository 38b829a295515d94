use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{ReadWriteFlags, preadv2};

/// A count of events behind a descriptor that a program can poll. It stays open across `fork`.
#[derive(Debug)]
pub struct Doorbell(OwnedFd);

impl Doorbell {
    pub fn new() -> io::Result<Doorbell> {
        Ok(Doorbell(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE)?))
    }

    /// Adds one event.
    pub fn ring(&self) {
        // This fails only if the program has closed the descriptor, and then nobody listens.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Takes one event. Waits for it unless the descriptor is `O_NONBLOCK` (`EAGAIN`) or a signal
    /// arrives (`EINTR`). It is a `pthread_cancel` point, as in libibverbs.
    pub fn take(&self) -> io::Result<()> {
        crate::sys::cancellable_read(self.as_raw_fd(), &mut [0; 8]).map(drop)
    }

    /// Takes one event if there is one, whatever the descriptor's mode.
    pub fn try_take(&self) -> bool {
        preadv2(&self.0, &mut [IoSliceMut::new(&mut [0; 8])], u64::MAX, ReadWriteFlags::NOWAIT).is_ok()
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Doorbell {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
