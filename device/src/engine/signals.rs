//! Holding signals back while a wait serves the sockets.
//!
//! A wait for an event stands for a `read`, which a signal interrupts only if its handler lacks
//! `SA_RESTART`. `ppoll` is interrupted by all, and does not tell by which. A pending signal can be asked.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr;

/// Raised by an instruction or a system call of the thread itself, and fatal if they are blocked.
const SYNCHRONOUS: [libc::c_int; 4] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGTRAP, libc::SIGSYS];

/// While it lives, this thread's signals stay pending.
pub(crate) struct BlockedSignals {
    before: libc::sigset_t,
}

impl BlockedSignals {
    pub fn new() -> Self {
        let (mut all, mut before) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
        // SAFETY: zeros are a valid set, and the calls touch only these two.
        unsafe {
            libc::sigfillset(all.as_mut_ptr());
            SYNCHRONOUS.iter().for_each(|&signal| _ = libc::sigdelset(all.as_mut_ptr(), signal));
            libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), before.as_mut_ptr());
            Self { before: before.assume_init() }
        }
    }

    /// Whether one is pending that would have made a call fail with `EINTR`. `read` is restartable, and
    /// `epoll_wait` is not.
    pub fn would_interrupt(&self, is_restartable: bool) -> bool {
        // SAFETY: zeros are a valid set and a valid action, and the calls write only to those.
        unsafe {
            let (mut pending, mut action): (libc::sigset_t, libc::sigaction) = std::mem::zeroed();
            libc::sigpending(&raw mut pending);
            (1..=libc::SIGRTMAX()).any(|signal| {
                libc::sigismember(&raw const pending, signal) == 1
                    && libc::sigismember(&raw const self.before, signal) == 0
                    && libc::sigaction(signal, ptr::null(), &raw mut action) == 0
                    && ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction)
                    && !(is_restartable && action.sa_flags & libc::SA_RESTART != 0)
            })
        }
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        // SAFETY: the set is the one that `new` was given.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &raw const self.before, ptr::null_mut()) };
    }
}
