//! Serving the sockets in a program's polls.

use std::cell::Cell;
use std::num::NonZero;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rxe_core::{Cq, Instant};

use super::ownership::{Input, Role};
use super::timing::{
    AFTER_ARRIVAL, LONGEST_WITHOUT_ROUND, POLLING_TO_CLAIM, POLLS_AFTER_ARRIVAL, POLLS_BEFORE_YIELD,
    POLLS_TO_CLAIM,
};
use super::{Arrivals, AtomicInstant, Engine};
use crate::hca::Poller;

/// The polls since a CQ was last armed.
#[derive(Default)]
pub(super) struct Polls {
    /// Counts no further than it matters, so that steady polling writes nothing here.
    count: AtomicU32,
    first_at: AtomicInstant,
}

impl Polls {
    pub fn reset(&self) {
        self.count.store(0, Relaxed);
        EMPTY_POLLS.set(0);
    }

    /// Whether the program is one that polls, rather than one that sleeps on events.
    #[inline]
    pub fn are_many(&self) -> bool {
        self.count.load(Relaxed) >= POLLS_TO_CLAIM
    }
}

impl Engine {
    /// For a poll that has found its CQ empty.
    #[inline]
    pub fn poll(&self, cq: &Cq) {
        if self.claim_as_poller() {
            if !self.has_just_received() {
                share_cpu(self.round(cq));
            }
            return;
        }
        // The background thread would send what has been gathered, but may be waiting for this very CPU.
        if self.hca.deadline() == Instant::default() && !self.waits.unread.any() {
            self.hca.progress(self.now());
            self.wake_if_due();
        }
        share_cpu(false);
    }

    /// For a poll that has found completions. A program that always does must not starve the rest.
    #[inline]
    pub fn poll_if_overdue(&self, cq: &Cq) {
        if self.claim_as_poller() {
            let now = self.now();
            if self.since_last_round(now) > LONGEST_WITHOUT_ROUND {
                _ = self.round(cq)
            } else {
                _ = self.renew_lease(now)
            }
        }
    }

    /// A program polls its other CQs, or this one again, before it acts on a completion. A look at the
    /// sockets for each of those polls would only delay its reply.
    #[inline]
    fn has_just_received(&self) -> bool {
        let left = POLLS_WITHOUT_LOOK.get();
        left > 0 && {
            POLLS_WITHOUT_LOOK.set(left - 1);
            self.is_waiter() || {
                let now = self.now();
                self.since_last_round(now) < AFTER_ARRIVAL && now < self.hca.deadline()
            }
        }
    }

    /// Counts a poll, and gives whether callers own the sockets.
    #[inline]
    fn claim_as_poller(&self) -> bool {
        if self.ownership.owner().is_callers() {
            return true;
        }
        let Polls { count, first_at } = &*self.polls;
        if !self.polls.are_many() {
            if count.fetch_add(1, Relaxed) == 0 {
                first_at.store(self.now(), Relaxed);
            }
        } else if self.now().since(first_at.load(Relaxed)) >= POLLING_TO_CLAIM {
            self.apply(Input::Claim(Role::Poller));
        }
        false
    }

    /// Receives, acts on timers and sends. Gives whether anything came.
    #[inline]
    fn round(&self, cq: &Cq) -> bool {
        self.counting_events(|| self.round_for(Poller::new(this_thread(), cq)))
    }

    #[inline]
    fn round_for(&self, poller: Poller) -> bool {
        let mut arrivals = Arrivals::for_poller(self, poller);
        let received = self.ownership.try_read().map_or(0, |mut receiver| receiver.poll(&mut arrivals));
        let now = arrivals.finish();
        self.catch_up(now, || self.ownership.try_read());
        if self.hca.progress_for(poller, now) {
            self.writes.note(now);
        }
        self.end_round(now);
        POLLS_WITHOUT_LOOK.set(if received > 0 { POLLS_AFTER_ARRIVAL } else { 0 });
        received > 0
    }

    /// Gives when the next must end, for callers to keep the sockets.
    #[inline]
    pub(super) fn end_round(&self, now: Instant) -> Instant {
        self.note_round(now);
        self.wake_if_due();
        self.renew_lease(now)
    }
}

thread_local! {
    static EMPTY_POLLS: Cell<u32> = const { Cell::new(0) };
    static POLLS_WITHOUT_LOOK: Cell<u32> = const { Cell::new(0) };
}

/// For a thread that serves the sockets in its waits, and is about to empty a CQ.
pub(super) fn skip_next_looks() {
    POLLS_WITHOUT_LOOK.set(POLLS_AFTER_ARRIVAL);
}

/// A number that no other living thread has.
#[inline]
pub(super) fn this_thread() -> NonZero<u64> {
    NonZero::<u64>::MIN | EMPTY_POLLS.with(|own| std::ptr::from_ref(own).addr() as u64)
}

/// With more pollers than CPUs, the one that has nothing to do may be in the way of its peer.
#[inline]
fn share_cpu(has_received: bool) {
    let empty = if has_received { 0 } else { EMPTY_POLLS.get() + 1 };
    EMPTY_POLLS.set(empty % POLLS_BEFORE_YIELD);
    if empty == POLLS_BEFORE_YIELD {
        std::thread::yield_now();
    }
}
