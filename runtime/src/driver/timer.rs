//! When the background thread next wakes by itself.
//!
//! It has one kernel timer, which any thread may set. So a new deadline costs at most one system call
//! and no wake-up, and its sleeps need no timeouts of their own.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rxe_core::{Instant, Interval};

// `tests/loom.rs` includes this file, and puts loom's types in their place.
use super::{AtomicBool, AtomicU64, Mutex};

/// The protocol's timers wake the background thread no more often than this.
const SPACING: Interval = Interval::from_micros(250);

pub trait Kernel {
    /// Ends the background thread's current or next sleep.
    fn wake(&self);

    /// Sets its timer, in place of what was last asked for.
    fn wake_at(&self, at: Instant);
}

pub struct Timer {
    /// Whether the thread sleeps while the protocol's deadlines are its to keep.
    is_asleep: AtomicBool,
    /// Changed only under `setting`, together with the kernel's timer.
    at: AtomicU64,
    setting: Mutex<()>,
    fired_at: AtomicU64,
}

impl Timer {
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

    /// For the background thread. Returns whether it may sleep, and has the timer end that by `deadline`.
    pub fn begin_sleep(
        &self,
        deadline: impl FnOnce() -> Instant,
        now: Instant,
        kernel: &impl Kernel,
    ) -> bool {
        // Set first, so that either this thread sees a caller's new deadline or the caller sees this.
        self.is_asleep.store(true, SeqCst);
        let deadline = deadline();
        if now < deadline {
            self.advance(deadline, kernel);
        }
        now < deadline
    }

    /// For the background thread, after each sleep or look that may have taken the kernel timer's expiry.
    pub fn end_sleep(&self, now: Instant, kernel: &impl Kernel) {
        self.is_asleep.store(false, SeqCst);
        if self.at.load(SeqCst) <= now.as_nanos() {
            self.fired_at.store(now.as_nanos(), Relaxed);
            self.change(|at| if at <= now { Instant::NEVER } else { at }, kernel);
        }
    }

    /// For a caller that may have brought the deadline closer.
    #[inline]
    pub fn note_change(&self, deadline: impl FnOnce() -> Instant, kernel: &impl Kernel) {
        if self.is_asleep() {
            match deadline() {
                due if due == Instant::default() => kernel.wake(),
                deadline => self.advance(deadline, kernel),
            }
        }
    }

    /// Has it fire at the end of a lease, whatever it was set to.
    pub fn set(&self, at: Instant, kernel: &impl Kernel) {
        self.change(|_| at, kernel);
    }

    /// Has it fire by `deadline`, or as soon after that as its spacing allows.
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
