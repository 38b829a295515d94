//! The timer that wakes the background thread.
//!
//! There is one kernel timer, which any thread may set. So a new deadline costs at most one system call and
//! no wake-up, and the background thread's sleeps need no timeouts of their own.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rxe_core::{Instant, Interval};

// `tests/loom.rs` includes this file, and substitutes loom's types for these.
use super::{AtomicBool, AtomicU64, Mutex};

/// The protocol's timers wake the background thread no more often than this.
const SPACING: Interval = Interval::from_micros(250);

pub trait Kernel {
    /// Ends the background thread's current or next sleep.
    fn wake(&self);

    /// Sets the background thread's timer, replacing any earlier setting.
    fn wake_at(&self, at: Instant);
}

pub struct WakeTimer {
    /// True while the background thread sleeps and is responsible for the protocol's deadlines.
    is_asleep: AtomicBool,
    /// When the timer fires. Changed only under `setting`, together with the kernel's timer.
    at: AtomicU64,
    setting: Mutex<()>,
    fired_at: AtomicU64,
}

impl WakeTimer {
    pub fn new() -> Self {
        Self {
            is_asleep: AtomicBool::new(false),
            at: AtomicU64::new(Instant::NEVER.as_nanos()),
            setting: Mutex::new(()),
            fired_at: AtomicU64::new(0),
        }
    }

    #[inline]
    pub fn is_asleep(&self) -> bool {
        self.is_asleep.load(SeqCst)
    }

    /// Called by the background thread. Returns true if it may sleep, and then sets the timer for `deadline`.
    pub fn begin_sleep(
        &self,
        deadline: impl FnOnce() -> Instant,
        now: Instant,
        kernel: &impl Kernel,
    ) -> bool {
        // Set the flag first, so that either this thread sees a caller's new deadline or the caller sees the
        // flag.
        self.is_asleep.store(true, SeqCst);
        let deadline = deadline();
        if now < deadline {
            self.advance(deadline, kernel);
        }
        now < deadline
    }

    /// Called by the background thread after each sleep or poll that may have consumed the timer's expiry.
    pub fn end_sleep(&self, now: Instant, kernel: &impl Kernel) {
        self.is_asleep.store(false, SeqCst);
        if self.at.load(SeqCst) <= now.as_nanos() {
            self.fired_at.store(now.as_nanos(), Relaxed);
            self.change(|at| if at <= now { Instant::NEVER } else { at }, kernel);
        }
    }

    /// Called by a program's thread that may have brought the deadline closer.
    #[inline]
    pub fn note_change(&self, deadline: impl FnOnce() -> Instant, kernel: &impl Kernel) {
        if self.is_asleep() {
            match deadline() {
                due if due == Instant::default() => kernel.wake(),
                deadline => self.advance(deadline, kernel),
            }
        }
    }

    /// Sets the timer to the end of a lease, even if that is later than its current setting.
    pub fn set(&self, at: Instant, kernel: &impl Kernel) {
        self.change(|_| at, kernel);
    }

    /// Makes the timer fire by `deadline`, or as soon after that as [`SPACING`] allows.
    #[inline]
    fn advance(&self, deadline: Instant, kernel: &impl Kernel) {
        let at = deadline.max(Instant::from_nanos(self.fired_at.load(Relaxed)) + SPACING);
        if at.as_nanos() < self.at.load(SeqCst) {
            self.change(|before| before.min(at), kernel);
        }
    }

    fn change(&self, choose: impl FnOnce(Instant) -> Instant, kernel: &impl Kernel) {
        let _setting = self.setting.lock();
        let before = Instant::from_nanos(self.at.load(SeqCst));
        let at = choose(before);
        self.at.store(at.as_nanos(), SeqCst);
        if at != before && at != Instant::NEVER {
            kernel.wake_at(at);
        }
    }
}
