//! The descriptor that a program polls for events.
//!
//! The descriptor is a timerfd, which like the kernel's channels is never writable. An eventfd always is, and
//! a pipe would take two descriptors. A timerfd can also be cleared without a `read`, which might block.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::Errno;
use rustix::ioctl::{Setter, ioctl, opcode};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use urxe_net::Exposed;

/// `TFD_IOC_SET_TICKS` makes a timerfd readable at once. Letting it expire takes an interrupt, some
/// microseconds later.
const SET_TICKS: rustix::ioctl::Opcode = opcode::write::<u64>(b'T', 0);
/// Cleared if the ioctl fails. Only a kernel built with checkpoint and restore support has it.
static HAS_SET_TICKS: AtomicBool = AtomicBool::new(true);

/// A descriptor that is readable while events are pending. It stays open across `fork`.
#[derive(Debug)]
pub struct Doorbell(Exposed);

impl Doorbell {
    pub fn new() -> io::Result<Self> {
        Ok(Self(time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?.into()))
    }

    /// Makes the descriptor readable. Edge-triggered polls wake even if it was readable already.
    pub fn ring(&self) {
        if HAS_SET_TICKS.load(Relaxed) {
            // SAFETY: the request reads one `u64`.
            match unsafe { ioctl(&self.0, Setter::<SET_TICKS, u64>::new(1)) } {
                // The program may have closed the descriptor, and then nobody listens.
                Ok(()) | Err(Errno::BADF) => return,
                Err(_) => HAS_SET_TICKS.store(false, Relaxed),
            }
        }
        self.ring_at(Duration::from_nanos(1));
    }

    pub fn clear(&self) {
        self.ring_at(Duration::ZERO);
    }

    /// Clears the descriptor, and makes it readable at `time` on the monotonic clock. Zero means never.
    fn ring_at(&self, time: Duration) {
        let it_value = Timespec::try_from(time).unwrap_or_default();
        let setting = Itimerspec { it_interval: Timespec::default(), it_value };
        let _ = time::timerfd_settime(&self.0, TimerfdTimerFlags::ABSTIME, &setting);
    }

    /// Returns true unless the descriptor has `O_NONBLOCK`.
    pub fn is_blocking(&self) -> bool {
        fcntl_getfl(&self.0).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK))
    }

    /// Sleeps until the doorbell `fd` rings, and clears it.
    ///
    /// This calls the C library's `read`. So `O_NONBLOCK` and `SA_RESTART` have their usual effect, and
    /// `pthread_cancel` may unwind through it, as in libibverbs.
    pub fn wait(fd: RawFd) -> Result<(), Errno> {
        unsafe extern "C-unwind" {
            fn read(fd: c_int, buffer: *mut c_void, len: usize) -> isize;
        }
        let mut ticks = [0u8; 8];
        // SAFETY: the kernel writes within the buffer, and the location of this thread's errno is always valid.
        unsafe {
            match read(fd, ticks.as_mut_ptr().cast(), ticks.len()) {
                0.. => Ok(()),
                _ => Err(Errno::from_raw_os_error(*libc::__errno_location())),
            }
        }
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Doorbell {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}
