//! A timer that any thread can set, and another can sleep on.

use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::time::Duration;

use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use crate::fork::descriptor::Private;

pub(crate) struct TimerFd(Private<OwnedFd>);

impl TimerFd {
    pub fn new() -> io::Result<TimerFd> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Private::open(|| time::timerfd_create(TimerfdClockId::Monotonic, flags)).map(TimerFd)
    }

    pub fn fd(&self) -> &OwnedFd {
        &self.0
    }

    pub fn raw(&self) -> RawFd {
        self.0.raw()
    }

    /// Makes the descriptor readable after `delay`, or with `None` never. This replaces any earlier setting.
    pub fn set(&self, delay: Option<Duration>) {
        let delay = delay.map(|delay| delay.max(Duration::from_nanos(1)));
        let it_value = delay.and_then(|delay| Timespec::try_from(delay).ok()).unwrap_or_default();
        let setting = Itimerspec { it_interval: Timespec::default(), it_value };
        // The call fails only on a descriptor or a time that is not valid.
        let _ = time::timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &setting);
    }

    /// Returns whether the timer has expired since it was last set or asked.
    pub fn take_expiry(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }
}
