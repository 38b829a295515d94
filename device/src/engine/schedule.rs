//! When the background thread next wakes by itself.
//!
//! It has one kernel timer, which any thread may set. So a new deadline costs at most one system call
//! and no wake-up, and its sleeps need no timeouts of their own.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crossbeam_utils::CachePadded;
use rxe_core::{Instant, Interval};

use super::timing::{LONGEST_LEASE, SHORTEST_LEASE, TIMER_SPACING};
use super::{AtomicInstant, Engine};
use crate::sync::Mutex;

#[derive(Default)]
pub(super) struct Schedule {
    /// Whether it sleeps while the protocol's deadlines are its to keep.
    pub is_asleep: AtomicBool,
    timer: Timer,
    /// The connection manager's deadline, as it was last told.
    other_deadline: AtomicInstant,
    lease: Lease,
}

struct Timer {
    /// Changed only under `setting`, together with the kernel's timer.
    at: AtomicInstant,
    setting: Mutex<()>,
    fired_at: AtomicInstant,
}

impl Default for Timer {
    fn default() -> Self {
        Self { at: Instant::NEVER.into(), setting: Mutex::default(), fired_at: AtomicInstant::default() }
    }
}

/// The time for which callers own the sockets. Their calls extend it, so it does not wake the
/// background thread while they keep calling.
#[derive(Default)]
struct Lease {
    since: AtomicInstant,
    renew_at: AtomicInstant,
    until: AtomicInstant,
    last_round: CachePadded<AtomicInstant>,
}

impl Engine {
    /// To be called after anything that may have brought the protocol's deadline closer.
    #[inline]
    pub fn wake_if_due(&self) {
        if self.schedule.is_asleep.load(SeqCst) {
            let deadline = self.hca.deadline();
            if deadline == Instant::default() { self.port.wake() } else { self.advance_timer(deadline) }
        }
    }

    /// Tells the background thread of the connection manager's deadline.
    pub fn wake_by(&self, deadline: Instant) {
        if deadline < self.schedule.other_deadline.swap(deadline, SeqCst) {
            self.port.wake();
        }
    }

    /// Has the timer fire by `deadline`, or as soon after it as its spacing allows.
    #[inline]
    pub(super) fn advance_timer(&self, deadline: Instant) {
        let timer = &self.schedule.timer;
        let at = deadline.max(timer.fired_at.load(Relaxed) + TIMER_SPACING);
        if at < timer.at.load(SeqCst) {
            self.set_timer(|before| before.min(at));
        }
    }

    fn set_timer(&self, choose: impl FnOnce(Instant) -> Instant) {
        let timer = &self.schedule.timer;
        let _setting = timer.setting.lock();
        let at = choose(timer.at.load(SeqCst));
        if timer.at.swap(at, SeqCst) != at && at != Instant::NEVER {
            self.port.wake_after(at - self.now());
        }
    }

    /// For the background thread, after each sleep. Gives whether the timer has fired.
    pub(super) fn take_timer(&self, now: Instant) -> bool {
        let timer = &self.schedule.timer;
        let has_fired = timer.at.load(SeqCst) <= now;
        if has_fired {
            timer.fired_at.store(now, Relaxed);
            self.set_timer(|at| if at <= now { Instant::NEVER } else { at });
        }
        has_fired
    }

    pub(super) fn begin_lease(&self, now: Instant) {
        self.schedule.lease.since.store(now, Relaxed);
        self.extend_lease(now);
    }

    /// Renews the lease if half of it has passed, and gives when that is next due.
    #[inline]
    pub(super) fn renew_lease(&self, now: Instant) -> Instant {
        let lease = &self.schedule.lease;
        if lease.renew_at.load(Relaxed) <= now && self.ownership.owner().is_callers() {
            self.extend_lease(now);
        }
        lease.renew_at.load(Relaxed)
    }

    fn extend_lease(&self, now: Instant) {
        let lease = &self.schedule.lease;
        let term = now.since(lease.since.load(Relaxed)).clamp(SHORTEST_LEASE, LONGEST_LEASE);
        self.set_timer(|_| {
            lease.renew_at.store(now + term / 2, Relaxed);
            lease.until.store(now + term, SeqCst);
            now + term
        });
    }

    pub(super) fn lease_end(&self) -> Instant {
        self.schedule.lease.until.load(SeqCst)
    }

    #[inline]
    pub(super) fn note_round(&self, now: Instant) {
        self.schedule.lease.last_round.store(now, Relaxed);
    }

    #[inline]
    pub(super) fn since_last_round(&self, now: Instant) -> Interval {
        now.since(self.schedule.lease.last_round.load(Relaxed))
    }
}
