//! Programs that wait by spinning on memory.
//!
//! Such a thread posts, polls for its completion, and then calls nothing until the peer's RDMA WRITE
//! has landed. Handing the sockets to the background thread for that write takes longer than the whole
//! round trip. So once a thread has shown that pattern on a CQ, its poll stays to receive the write.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};

use rxe_core::{Cq, Instant, Interval};

use super::ownership::Input;
use super::polling::this_thread;
use super::timing::{LINGER_MISSES, LINGER_ROUND_TRIPS, LONGEST_LINGER, SHORTEST_LINGER};
use super::{AtomicInstant, Engine};

/// When RDMA WRITEs that no completion tells of last landed.
#[derive(Default)]
pub(super) struct Writes {
    any: AtomicInstant,
    /// One that the background thread placed for a program which polls.
    while_away: AtomicInstant,
}

impl Writes {
    #[inline]
    pub fn note(&self, now: Instant) {
        self.any.store(now, Relaxed);
    }

    pub fn last(&self) -> Instant {
        self.any.load(Relaxed)
    }

    /// The last of them came while the program made no call.
    pub fn note_absence(&self) {
        self.while_away.store(self.last(), Relaxed);
    }
}

/// What the thread that last posted for one CQ has done since.
#[derive(Default)]
pub(crate) struct Linger {
    thread: AtomicU64,
    posted_at: AtomicInstant,
    /// Until a poll has given completions.
    is_pending: AtomicBool,
    completed_at: AtomicInstant,
    /// From a post to its completion, smoothed, in nanoseconds.
    round_trip: AtomicU64,
    /// How many more polls may stay in vain.
    credit: AtomicU8,
}

impl Linger {
    fn limit(&self) -> Interval {
        let round_trip = Interval::from_nanos(self.round_trip.load(Relaxed));
        (round_trip * LINGER_ROUND_TRIPS).clamp(SHORTEST_LINGER, LONGEST_LINGER)
    }

    /// The pattern is a post that promptly follows a write, which came after the last post's completion.
    #[inline]
    fn note_post(&self, thread: u64, now: Instant, written_at: Instant) {
        if self.thread.load(Relaxed) != thread {
            self.thread.store(thread, Relaxed);
            self.credit.store(0, Relaxed);
        } else if !self.is_pending.load(Relaxed)
            && self.completed_at.load(Relaxed) < written_at
            && now.since(written_at) < self.limit()
        {
            self.credit.store(LINGER_MISSES, Relaxed);
        }
        self.posted_at.store(now, Relaxed);
        self.is_pending.store(true, Relaxed);
    }

    /// Gives until when the poll that has found the completion should stay, if at all.
    fn note_completion(&self, now: Instant) -> Option<Instant> {
        let sample = now.since(self.posted_at.load(Relaxed)).min(LONGEST_LINGER).as_nanos();
        self.round_trip.store((7 * self.round_trip.load(Relaxed) + sample) / 8, Relaxed);
        self.is_pending.store(false, Relaxed);
        self.completed_at.store(now, Relaxed);
        (self.credit.load(Relaxed) > 0).then(|| self.posted_at.load(Relaxed) + self.limit())
    }
}

impl Engine {
    /// Requests that complete on the CQ of `linger` leave now.
    #[inline]
    pub fn note_post(&self, linger: &Linger, now: Instant) {
        linger.note_post(this_thread().get(), now, self.writes.while_away.load(Relaxed));
    }

    /// To be called by a poll that is about to return completions.
    #[inline]
    pub fn linger(&self, linger: &Linger, cq: &Cq) {
        if linger.is_pending.load(Relaxed)
            && linger.thread.load(Relaxed) == this_thread().get()
            && let Some(until) = linger.note_completion(self.now())
        {
            self.await_write(linger, cq, until);
        }
    }

    fn await_write(&self, linger: &Linger, cq: &Cq, until: Instant) {
        let posted_at = linger.posted_at.load(Relaxed);
        while self.writes.last() < posted_at {
            if self.now() >= until {
                linger.credit.store(linger.credit.load(Relaxed).saturating_sub(1), Relaxed);
                return self.apply(Input::Release);
            }
            self.poll(cq);
        }
        linger.credit.store(LINGER_MISSES, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(micros: u64) -> Instant {
        Instant::from_nanos(micros * 1000)
    }

    /// How long after its post each of 100 polls would stay, if a write comes as its completion is polled
    /// and the next post `pause` µs later.
    fn stays(round_trip: u64, pause: u64, thread: impl Fn(u64) -> u64) -> Vec<Option<u128>> {
        let (linger, period) = (Linger::default(), round_trip + 1 + pause);
        let stay = |round: u64| {
            let posted = round * period;
            linger.note_post(thread(round), at(posted), at(posted - pause));
            let until = linger.note_completion(at(posted + round_trip));
            until.map(|until| (until - at(posted)).as_micros())
        };
        (1..=100).map(stay).collect()
    }

    #[test]
    fn the_stay_follows_the_round_trip() {
        let last = |round_trip| stays(round_trip, 1, |_| 1)[99].unwrap();
        assert_eq!((stays(10, 1, |_| 1)[0], last(10), last(3000)), (None, 250, 4000));
        assert!((1500..=1600).contains(&last(200)));
    }

    #[test]
    fn no_poll_stays_for_a_thread_that_is_slow_to_react_or_takes_turns_with_another() {
        assert_eq!(stays(10, 1000, |_| 1), [None; 100]);
        assert_eq!(stays(10, 1, |round| 1 + round % 2), [None; 100]);
    }
}
