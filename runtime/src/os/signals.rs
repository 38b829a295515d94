//! Makes a wait that serves the sockets handle signals like the single system call that it replaces.
//!
//! While the wait does work, its thread's signals are blocked. So a handler never runs with one of our locks
//! held, and may safely jump out. A signal that arrives meanwhile stays pending, and is checked to see if it
//! would have caused `EINTR`. To sleep, `ppoll` unblocks the signals atomically, so that none is missed.
//!
//! Every handler interrupts `epoll_wait`, as it does `ppoll`. But handlers with `SA_RESTART` do not interrupt
//! a `read`, and `ppoll` does not report which signal arrived. So when the wait replaces a `read`, those
//! signals stay blocked during the sleep.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_int;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;
use std::time::{Duration, Instant};

use libc::{pollfd, sigset_t, timespec};
use urxe_net::Private;

use super::sync::Mutex;

/// Signals that the thread's own instructions or system calls raise. Blocking them would make them fatal.
const SYNCHRONOUS: [c_int; 4] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGTRAP, libc::SIGSYS];
/// Querying all handlers takes 60 system calls, so short sleeps use a cached result up to this old.
const HANDLERS_LIFETIME: Duration = Duration::from_millis(100);

/// A handler has run, or is about to, that ends the wait with `EINTR`.
#[derive(Clone, Copy, Debug)]
pub struct Interrupted;

/// A set of signals, with bit 0 for signal 1.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Set(u64);

impl Set {
    fn of(set: &sigset_t) -> Self {
        // SAFETY: a `sigset_t` begins with the kernel's 64 bits.
        Self(unsafe { ptr::from_ref(set).cast::<u64>().read() })
    }

    fn to_c(self) -> sigset_t {
        // SAFETY: as above, and zeros are a valid set.
        unsafe {
            let mut set: sigset_t = std::mem::zeroed();
            ptr::from_mut(&mut set).cast::<u64>().write(self.0);
            set
        }
    }

    fn asynchronous() -> Self {
        Self(SYNCHRONOUS.iter().fold(u64::MAX, |all, signal| all & !(1 << (signal - 1))))
    }
}

/// The signals that have handlers, split by whether they interrupt or restart a `read`.
#[derive(Clone, Copy, Default)]
struct Handlers {
    interrupting: Set,
    restarting: Set,
}

impl Handlers {
    fn of(signals: Set) -> Self {
        let mut handlers = Self::default();
        for bit in (0..64).filter(|bit| signals.0 >> bit & 1 == 1) {
            // SAFETY: zeros are a valid action, and the call writes only to it.
            let (outcome, action) = unsafe {
                let mut action: libc::sigaction = std::mem::zeroed();
                (libc::sigaction(bit + 1, ptr::null(), &raw mut action), action)
            };
            if outcome == 0 && ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction) {
                let restarts = action.sa_flags & libc::SA_RESTART != 0;
                (if restarts { &mut handlers.restarting } else { &mut handlers.interrupting }).0 |= 1 << bit;
            }
        }
        handlers
    }

    fn no_older_than(age: Duration) -> Self {
        thread_local!(static KNOWN: Cell<Option<(Handlers, Instant)>> = const { Cell::new(None) });
        let known = KNOWN.get().filter(|(_, at)| at.elapsed() < age);
        let known = known.unwrap_or_else(|| (Self::of(Set::asynchronous()), Instant::now()));
        KNOWN.set(Some(known));
        known.0
    }
}

/// This thread's signals are blocked until [`Self::restore`]. It has no destructor, so that a handler or
/// `pthread_cancel` may leave the frame that holds it.
#[derive(Clone, Copy)]
pub struct BlockedSignals {
    /// The program's own mask.
    before: Set,
}

impl BlockedSignals {
    pub fn block() -> Self {
        let mut before = Set::default().to_c();
        // SAFETY: the call touches only these two sets.
        unsafe { libc::pthread_sigmask(libc::SIG_BLOCK, &Set::asynchronous().to_c(), &raw mut before) };
        Self { before: Set::of(&before) }
    }

    /// Restores the program's mask, which runs the handlers of pending signals.
    pub fn restore(self) {
        // SAFETY: the call reads only the set.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.before.to_c(), ptr::null_mut()) };
    }

    pub fn programs_mask(self) -> sigset_t {
        self.before.to_c()
    }

    /// Fails if a signal is pending that would have interrupted a `read`.
    pub fn check_read(self) -> Result<(), Interrupted> {
        if self.pending().interrupting == Set::default() { Ok(()) } else { Err(Interrupted) }
    }

    /// Fails if a signal is pending that would have interrupted `poll` or `epoll_wait`.
    pub fn check_poll(self) -> Result<(), Interrupted> {
        let Handlers { interrupting, restarting } = self.pending();
        if interrupting.0 | restarting.0 == 0 { Ok(()) } else { Err(Interrupted) }
    }

    fn pending(self) -> Handlers {
        let mut pending = Set::default().to_c();
        // SAFETY: the call writes only the set.
        unsafe { libc::sigpending(&raw mut pending) };
        Handlers::of(Set(Set::of(&pending).0 & !self.before.0))
    }

    /// Sleeps until one of `fds` is ready, for part of a `poll` or `epoll_wait`.
    ///
    /// # Safety
    /// `fds` must be writable until the sleep ends. A signal handler that ends it may free them.
    pub unsafe fn sleep_in_poll(self, fds: *mut [pollfd], timeout: Duration) -> Result<(), Interrupted> {
        // SAFETY: the caller's promise.
        let outcome = unsafe { raw_poll(fds, timeout, Some(self.before)) };
        if outcome == -libc::EINTR { Err(Interrupted) } else { Ok(()) }
    }

    /// Sleeps briefly until one of `fds` is readable, as part of a `read`. `SA_RESTART` handlers run
    /// afterwards.
    pub fn sleep_in_read(self, fds: [RawFd; 2], timeout: Duration) -> Result<(), Interrupted> {
        let known = Handlers::no_older_than(HANDLERS_LIFETIME);
        if known.interrupting.0 & !self.before.0 == 0 {
            sleep_until_readable(fds, timeout);
            return Ok(());
        }
        let mask = Set(self.before.0 | known.restarting.0);
        sleep(fds, timeout, mask).or_else(|interrupted| {
            // The interruption may have come from an `SA_RESTART` handler that was installed after the mask
            // was cached.
            let is_mask_outdated = Handlers::no_older_than(Duration::ZERO).restarting.0 & !mask.0 != 0;
            if is_mask_outdated { Ok(()) } else { Err(interrupted) }
        })
    }

    /// Prepares the final sleep of a `read`, which has no timeout. Returns `None` if a plain `read` will do.
    pub fn last_sleep(self, watches: &RestartWatches) -> Option<LastSleep> {
        let Handlers { interrupting, restarting } = Handlers::no_older_than(Duration::ZERO);
        let restarting = Set(restarting.0 & !self.before.0);
        if interrupting.0 & !self.before.0 == 0 {
            return None;
        }
        let watch = if restarting == Set::default() { -1 } else { watches.of(restarting)? };
        Some(LastSleep { signals: self, mask: Set(self.before.0 | restarting.0), watch })
    }
}

#[derive(Clone, Copy)]
pub struct LastSleep {
    signals: BlockedSignals,
    mask: Set,
    /// A signalfd that is readable while a signal with an `SA_RESTART` handler is pending.
    watch: RawFd,
}

impl LastSleep {
    /// Sleeps until `fd` is readable, or a handler has run. It is a `pthread_cancel` point.
    pub fn until_readable(self, fd: RawFd) -> Result<(), Interrupted> {
        unsafe extern "C-unwind" {
            fn ppoll(
                fds: *mut pollfd,
                count: libc::nfds_t,
                timeout: *const timespec,
                mask: *const sigset_t,
            ) -> c_int;
        }
        let mut fds = [fd, self.watch].map(readable);
        // SAFETY: the kernel touches only `fds` and the set.
        if unsafe { ppoll(fds.as_mut_ptr(), 2, ptr::null(), &self.mask.to_c()) } < 0 {
            return Err(Interrupted);
        }
        if fds[1].revents != 0 {
            self.signals.check_read()?;
            self.signals.restore();
            BlockedSignals::block();
        }
        Ok(())
    }
}

/// A signalfd for each set of `SA_RESTART` signals that a [`LastSleep`] has needed. They are only polled,
/// never read.
#[derive(Default)]
pub struct RestartWatches(Mutex<Vec<(Set, Private<OwnedFd>)>>);

impl RestartWatches {
    fn of(&self, signals: Set) -> Option<RawFd> {
        let mut watches = self.0.lock();
        if !watches.iter().any(|(set, _)| *set == signals) {
            // SAFETY: the call reads only the set, and its result is a new descriptor.
            let open = || match unsafe { libc::signalfd(-1, &signals.to_c(), libc::SFD_CLOEXEC) } {
                ..0 => Err(std::io::Error::last_os_error()),
                // SAFETY: as above.
                fd => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
            };
            watches.push((signals, Private::open(open).ok()?));
        }
        watches.iter().find(|(set, _)| *set == signals).map(|(_, fd)| fd.as_raw_fd())
    }
}

pub fn readable(fd: RawFd) -> pollfd {
    pollfd { fd, events: libc::POLLIN, revents: 0 }
}

/// Returns how many of `fds` are ready now, or the error number negated. Like the sleeps below, it is no
/// `pthread_cancel` point and leaves `errno` alone.
pub fn count_ready(fds: &mut [pollfd]) -> c_int {
    poll(fds, Duration::ZERO, None)
}

pub fn is_readable(fd: RawFd) -> bool {
    count_ready(&mut [readable(fd)]) > 0
}

/// Sleeps until one of `fds` is readable, with the thread's mask as it is.
pub fn sleep_until_readable(fds: [RawFd; 2], timeout: Duration) {
    poll(&mut fds.map(readable), timeout, None);
}

fn sleep(fds: [RawFd; 2], timeout: Duration, mask: Set) -> Result<(), Interrupted> {
    if poll(&mut fds.map(readable), timeout, Some(mask)) == -libc::EINTR { Err(Interrupted) } else { Ok(()) }
}

fn poll(fds: &mut [pollfd], timeout: Duration, mask: Option<Set>) -> c_int {
    // SAFETY: a reference is writable.
    unsafe { raw_poll(fds, timeout, mask) }
}

/// Returns the number of ready descriptors, or the error number negated.
///
/// # Safety
/// `fds` must be writable.
unsafe fn raw_poll(fds: *mut [pollfd], timeout: Duration, mask: Option<Set>) -> c_int {
    let mut timeout =
        timespec { tv_sec: timeout.as_secs().min(1 << 30) as _, tv_nsec: timeout.subsec_nanos() as _ };
    let mask = mask.as_ref().map_or(ptr::null(), |mask| &raw const mask.0);
    // SAFETY: the kernel touches only these, and the location of this thread's errno is always valid.
    unsafe {
        let before = *libc::__errno_location();
        match libc::syscall(
            libc::SYS_ppoll,
            fds.cast::<pollfd>(),
            fds.len(),
            &raw mut timeout,
            mask,
            size_of::<Set>(),
        ) {
            ..0 => -libc::__errno_location().replace(before),
            ready => ready as c_int,
        }
    }
}
