//! What callers and the background thread tell each other, so that exactly one of them watches the sockets.

use std::cell::Cell;
use std::num::NonZero;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use rxe_core::Instant;

/// Fewer polls than this since a CQ was armed are the draining that comes before a sleep.
const POLLS_OF_A_POLLER: u64 = 32;
/// Empty polls in a row before the CPU is offered to others.
const POLLS_BEFORE_YIELD: u32 = 32;
/// How long polls that find completions waiting may go without a look at the sockets.
const LONGEST_WITHOUT_WORK: Duration = Duration::from_micros(200);
/// How long the background thread stays away on the word of steady pollers. They renew it halfway.
pub(super) const LEASE: Duration = Duration::from_millis(2);

#[derive(Default)]
pub(crate) struct Handover {
    /// Whether there has been a poll since the background thread last asked.
    has_polled: AtomicBool,
    /// The same of posts, while it stands back.
    has_posted: AtomicBool,
    /// Counts no further than it matters, so that steady polling writes nothing here.
    polls_since_arm: AtomicU64,
    standing_back: AtomicBool,
    /// When callers are to renew the lease, or zero if there is none.
    renew_at: AtomicU64,
    /// Until when the background thread sleeps, or zero if it is awake or about to be.
    asleep_until: AtomicU64,
    rounds: CachePadded<Rounds>,
}

/// The callers' rounds of work.
#[derive(Default)]
struct Rounds {
    under_way: AtomicU32,
    last_at: AtomicU64,
}

/// One that is under way. A panic ends it too, or the background thread would stay away for ever.
pub(super) struct Round<'a>(&'a Rounds);

impl Drop for Round<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.under_way.fetch_sub(1, SeqCst);
    }
}

/// The callers' side.
impl Handover {
    #[inline]
    pub(super) fn note_poll(&self) {
        if !self.has_polled.load(Relaxed) {
            self.has_polled.store(true, Relaxed);
        }
        if self.polls_since_arm.load(Relaxed) < POLLS_OF_A_POLLER {
            self.polls_since_arm.fetch_add(1, Relaxed);
        }
    }

    /// Gives [`Self::callers_poll`].
    #[inline]
    pub fn note_post(&self) -> bool {
        let callers_poll = self.callers_poll();
        if callers_poll && !self.has_posted.load(Relaxed) {
            self.has_posted.store(true, Relaxed);
        }
        callers_poll
    }

    #[inline]
    pub(super) fn begin_round(&self) -> Round<'_> {
        self.note_poll();
        self.rounds.under_way.fetch_add(1, Relaxed);
        Round(&self.rounds)
    }

    /// Gives whether the caller must renew the lease.
    #[inline]
    pub(super) fn end_round(&self, round: Round<'_>, now: Instant) -> bool {
        self.rounds.last_at.store(now.as_nanos(), Relaxed);
        drop(round);
        let renew = |at| (1..=now.as_nanos()).contains(&at).then(|| (now + LEASE / 2).as_nanos());
        self.renew_at.fetch_update(SeqCst, SeqCst, renew).is_ok()
    }

    #[inline]
    pub(super) fn is_work_overdue(&self, now: Instant) -> bool {
        self.callers_poll()
            && now - Instant::from_nanos(self.rounds.last_at.load(Relaxed)) > LONGEST_WITHOUT_WORK
    }

    /// Gives whether the background thread must be woken to take over.
    pub(super) fn note_arm(&self) -> bool {
        self.polls_since_arm.store(0, SeqCst);
        self.standing_back.swap(false, SeqCst)
    }

    /// Whether a poll is expected soon, and the background thread will step in if none comes.
    #[inline]
    pub(super) fn callers_poll(&self) -> bool {
        self.standing_back.load(SeqCst)
    }

    /// Whether it sleeps while the protocol's deadlines are its to keep.
    #[inline]
    pub(super) fn is_asleep_on_watch(&self) -> bool {
        self.asleep_until.load(SeqCst) != 0 && !self.callers_poll()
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
    /// Whether a caller has polled since the last time of asking, or is still at it: one round may
    /// send a whole window.
    pub(super) fn take_polls(&self) -> bool {
        self.has_polled.swap(false, Relaxed) || self.rounds.under_way.load(Relaxed) > 0
    }

    pub(super) fn take_posts(&self) -> bool {
        self.has_posted.swap(false, Relaxed)
    }

    /// Stands back unless a caller is about to sleep.
    pub(super) fn try_stand_back(&self) -> bool {
        self.standing_back.store(true, SeqCst);
        let is_poller = self.polls_since_arm.load(SeqCst) >= POLLS_OF_A_POLLER;
        if !is_poller {
            self.step_in();
        }
        is_poller
    }

    /// Has the next round of work that ends renew the lease, and gives whether one is under way.
    pub(super) fn ask_for_renewal(&self) -> bool {
        self.renew_at.store(1, SeqCst);
        self.rounds.under_way.load(SeqCst) > 0
    }

    pub(super) fn step_in(&self) {
        self.renew_at.store(0, SeqCst);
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

thread_local!(static IDLE_POLLS: Cell<u32> = const { Cell::new(0) });

/// A number that no other living thread has.
#[inline]
pub(super) fn this_thread() -> NonZero<u64> {
    NonZero::<u64>::MIN | IDLE_POLLS.with(|own| std::ptr::from_ref(own).addr() as u64)
}

/// With more pollers than CPUs, the one that has nothing to do may be in the way of its peer.
#[inline]
pub(super) fn share_cpu(found_work: bool) {
    let idle = if found_work { 0 } else { IDLE_POLLS.get() + 1 };
    IDLE_POLLS.set(idle % POLLS_BEFORE_YIELD);
    if idle == POLLS_BEFORE_YIELD {
        std::thread::yield_now();
    }
}
