//! The program as a child that behaves as if it had been executed in this process's place.
//!
//! The child stays in this process group, so it keeps the terminal. The parent blocks all signals and takes them in
//! one loop, which passes on those that have not reached the child by themselves.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{io, mem, ptr};

use libc::{SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGTTIN, SIGTTOU, SIGWINCH};
use rustix::process::{self, DumpableBehavior, Pid, Signal, WaitOptions};

pub struct Child(Pid);

static IS_TOLD_TO_END: AtomicBool = AtomicBool::new(false);

/// Returns true once this process has received SIGINT, SIGQUIT or SIGTERM, however the child reacted.
pub fn is_told_to_end() -> bool {
    IS_TOLD_TO_END.load(Relaxed)
}

/// Returns a set with only `signal`, or with all signals for `None`.
fn set_of(signal: Option<c_int>) -> libc::sigset_t {
    // SAFETY: a set is only integers, and the calls write nothing else.
    unsafe {
        let mut set = mem::zeroed();
        match signal {
            Some(signal) => libc::sigaddset(&mut set, signal),
            None => libc::sigfillset(&mut set),
        };
        set
    }
}

/// Changes this thread's signal mask, and returns the old one.
fn change_mask(how: c_int, set: &libc::sigset_t) -> libc::sigset_t {
    let mut before = *set;
    // SAFETY: both sets are valid.
    unsafe { libc::pthread_sigmask(how, set, &mut before) };
    before
}

/// Raises `signal` in this process with its default action.
fn raise_with_default_action(signal: c_int) {
    // SAFETY: no handler is installed.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
    change_mask(libc::SIG_SETMASK, &change_mask(libc::SIG_UNBLOCK, &set_of(Some(signal))));
}

/// Ends this process by the same signal as the child, or returns the same exit code.
pub fn end_like(status: ExitStatus) -> ExitCode {
    let Some(signal) = status.signal() else { return ExitCode::from(status.code().unwrap_or(1) as u8) };
    // A core dump of this process would overwrite the program's.
    let _ = process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
    raise_with_default_action(signal);
    ExitCode::from(128 + signal as u8)
}

impl Child {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        /// The signal mask and the disposition of SIGCHLD that this process began with, and that each child gets.
        static INHERITED: OnceLock<(libc::sigset_t, libc::sighandler_t)> = OnceLock::new();
        let (mask, on_child) = *INHERITED.get_or_init(|| {
            // SAFETY: no handler is installed. While the signal is ignored, a child leaves no status.
            (change_mask(libc::SIG_BLOCK, &set_of(None)), unsafe { libc::signal(SIGCHLD, libc::SIG_DFL) })
        });
        let parent = process::getpid();
        let prepare = move || {
            // A SIGKILL to urxe cannot be passed on, so the kernel is asked to kill the child with it.
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if process::getppid() != Some(parent) {
                return Err(io::ErrorKind::Interrupted.into());
            }
            // SAFETY: the disposition is the inherited one, and so no handler.
            unsafe { libc::signal(SIGCHLD, on_child) };
            change_mask(libc::SIG_SETMASK, &mask);
            Ok(())
        };
        // SAFETY: `prepare` only makes system calls.
        unsafe { command.pre_exec(prepare) }.spawn().map(|child| Self(Pid::from_child(&child)))
    }

    pub fn pid(&self) -> Pid {
        self.0
    }

    /// Passes signals on until the child ends, or for `timeout` at most.
    pub fn wait(&self, timeout: Option<Duration>) -> io::Result<Option<ExitStatus>> {
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        loop {
            if let Some(status) = self.reap()? {
                return Ok(Some(status));
            }
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left.is_some_and(|left| left.is_zero()) {
                return Ok(None);
            }
            let Some(signal) = next_signal(left) else { continue };
            IS_TOLD_TO_END.fetch_or(matches!(signal.si_signo, SIGINT | SIGQUIT | SIGTERM), Relaxed);
            if self.should_forward(&signal) {
                // SAFETY: the child has not been reaped, so the id is still its own.
                unsafe { libc::kill(self.0.as_raw_pid(), signal.si_signo) };
            }
        }
    }

    /// Reaps the child and adopted orphans. If job control has stopped the child, this process stops too, since the
    /// shell sees only this one.
    fn reap(&self) -> io::Result<Option<ExitStatus>> {
        while let Some((pid, status)) = process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED)? {
            match status.stopping_signal() {
                _ if pid != self.0 => {}
                Some(signal @ (SIGTSTP | SIGTTIN | SIGTTOU)) => raise_with_default_action(signal),
                Some(_) => {}
                None => return Ok(Some(ExitStatus::from_raw(status.as_raw()))),
            }
        }
        Ok(None)
    }

    /// Whether the child needs `signal` passed on: it has neither had the signal too, nor sent it.
    fn should_forward(&self, signal: &libc::siginfo_t) -> bool {
        let leads_session = || process::getsid(None) == Ok(process::getpid());
        match signal.si_signo {
            SIGCHLD => false,
            // The terminal signals the whole group, but tells only a session's leader of a hang-up.
            SIGINT | SIGQUIT | SIGTSTP | SIGTTIN | SIGTTOU | SIGWINCH
                if signal.si_code == libc::SI_KERNEL =>
            {
                false
            }
            SIGHUP | SIGCONT if signal.si_code == libc::SI_KERNEL => leads_session(),
            // SAFETY: the member is an integer, whatever sent the signal.
            _ => signal.si_code > 0 || unsafe { signal.si_pid() } != self.0.as_raw_pid(),
        }
    }
}

fn next_signal(timeout: Option<Duration>) -> Option<libc::siginfo_t> {
    let timeout =
        timeout.map(|time| libc::timespec { tv_sec: time.as_secs() as _, tv_nsec: time.subsec_nanos() as _ });
    // SAFETY: the information is only integers, and the pointers are valid or null.
    unsafe {
        let mut signal = mem::zeroed();
        let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
        (libc::sigtimedwait(&set_of(None), &mut signal, timeout) > 0).then_some(signal)
    }
}
