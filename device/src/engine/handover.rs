//! What callers and the background thread tell each other, so that exactly one of them watches the sockets.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use rxe_core::Instant;

/// Fewer polls than this since a CQ was armed are the draining that comes before a sleep.
const POLLS_OF_A_POLLER: u64 = 32;
/// Empty polls in a row before the CPU is offered to others.
const POLLS_BEFORE_YIELD: u32 = 32;
/// How long polls that find completions waiting may go without a look at the sockets.
const LONGEST_WITHOUT_WORK: Duration = Duration::from_micros(200);

#[derive(Default)]
pub(crate) struct Handover {
    polls: AtomicU64,
    polls_at_arm: AtomicU64,
    /// When a caller last did a round of work.
    worked_at: AtomicU64,
    standing_back: AtomicBool,
    /// Until when the background thread sleeps on the sockets, or zero.
    asleep_until: AtomicU64,
}

/// The callers' side.
impl Handover {
    #[inline]
    pub(super) fn note_poll(&self) {
        // Only a change matters, so a lost increment does not.
        self.polls.store(self.polls.load(Relaxed) + 1, Relaxed);
    }

    #[inline]
    pub(super) fn note_work(&self, now: Instant) {
        self.worked_at.store(now.as_nanos(), Relaxed);
    }

    #[inline]
    pub(super) fn is_work_overdue(&self, now: Instant) -> bool {
        self.callers_poll() && now - Instant::from_nanos(self.worked_at.load(Relaxed)) > LONGEST_WITHOUT_WORK
    }

    /// Gives whether the background thread must be woken to take over.
    pub(super) fn note_arm(&self) -> bool {
        self.polls_at_arm.store(self.polls.load(Relaxed), SeqCst);
        self.standing_back.swap(false, SeqCst)
    }

    /// Whether a poll is expected soon, and the background thread will step in if none comes.
    #[inline]
    pub fn callers_poll(&self) -> bool {
        self.standing_back.load(Relaxed)
    }

    #[inline]
    pub(super) fn is_asleep(&self) -> bool {
        self.asleep_until.load(SeqCst) != 0
    }

    /// True for only one caller, who must wake the background thread.
    pub(super) fn would_oversleep(&self, deadline: Instant) -> bool {
        self.asleep_until
            .fetch_update(SeqCst, SeqCst, |until| (deadline.as_nanos() < until).then_some(0))
            .is_ok()
    }
}

/// The background thread's side.
impl Handover {
    pub(super) fn polls(&self) -> u64 {
        self.polls.load(Relaxed)
    }

    /// Stands back unless a caller is about to sleep.
    pub(super) fn try_stand_back(&self) -> bool {
        self.standing_back.store(true, SeqCst);
        let is_poller = self.polls().saturating_sub(self.polls_at_arm.load(SeqCst)) >= POLLS_OF_A_POLLER;
        if !is_poller {
            self.step_in();
        }
        is_poller
    }

    pub(super) fn step_in(&self) {
        self.standing_back.store(false, SeqCst);
    }

    /// Announces a sleep until `deadline`, which is read only once callers can see that a sleep is coming.
    pub(super) fn fall_asleep(&self, deadline: impl FnOnce() -> Instant) -> Instant {
        self.asleep_until.store(Instant::NEVER.as_nanos(), SeqCst);
        let deadline = deadline();
        self.asleep_until.fetch_min(deadline.as_nanos(), SeqCst);
        deadline
    }

    pub(super) fn wake_up(&self) {
        self.asleep_until.store(0, SeqCst);
    }
}

/// With more pollers than CPUs, the one that has nothing to do may be in the way of its peer.
#[inline]
pub(super) fn share_cpu(found_work: bool) {
    thread_local!(static IDLE_POLLS: Cell<u32> = const { Cell::new(0) });
    let idle = if found_work { 0 } else { IDLE_POLLS.get() + 1 };
    IDLE_POLLS.set(idle % POLLS_BEFORE_YIELD);
    if idle == POLLS_BEFORE_YIELD {
        std::thread::yield_now();
    }
}
