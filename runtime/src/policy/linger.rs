//! Speeds up programs that wait for an RDMA WRITE by spinning on memory.
//!
//! Such a thread posts, polls for its completion, and then calls nothing until the peer's RDMA WRITE has
//! landed. The background thread would have to preempt it for each write. So once a thread has shown that
//! pattern, the poll that finds its completion lingers to receive the write. That takes `ib_write_lat` from
//! 49 µs to 14.

use rxe_core::{Instant, Interval};

use super::CqId;

/// A poll lingers until this many round trips after the post, within the bounds below.
const ROUND_TRIPS: u32 = 8;
const SHORTEST: Interval = Interval::from_micros(250);
const LONGEST: Interval = Interval::from_micros(4000);
/// How many consecutive polls may linger without seeing a write, before lingering stops.
const MISSES: u8 = 2;

#[derive(Clone, Copy)]
pub struct Linger {
    /// The send CQ of the thread's last post. `is_pending` is true until a poll of it finds a completion.
    cq: CqId,
    is_pending: bool,
    posted_at: Instant,
    completed_at: Instant,
    /// The smoothed time from a post to its completion.
    round_trip: Interval,
    /// How many more polls may linger without seeing a write.
    credit: u8,
}

impl Linger {
    pub const NEW: Self = Self {
        cq: 0,
        is_pending: false,
        posted_at: Instant::from_nanos(0),
        completed_at: Instant::from_nanos(0),
        round_trip: Interval::ZERO,
        credit: 0,
    };

    fn limit(&self) -> Interval {
        (self.round_trip * ROUND_TRIPS).clamp(SHORTEST, LONGEST)
    }

    /// Records a post, and detects the pattern: the last post's completion, then a write, then promptly this
    /// post. `written_at` is when the background thread last placed a write.
    #[inline]
    pub fn post(&mut self, cq: CqId, written_at: Instant, now: Instant) {
        if cq != self.cq {
            self.credit = 0;
        } else if !self.is_pending && self.completed_at < written_at && now.since(written_at) < self.limit() {
            self.credit = MISSES;
        }
        (self.cq, self.is_pending, self.posted_at) = (cq, true, now);
    }

    #[inline]
    pub fn is_pending(&self) -> bool {
        self.is_pending
    }

    /// Records a poll that found completions. If it should linger, returns the range from the post to the end
    /// of the lingering.
    #[inline]
    pub fn complete(&mut self, cq: CqId, now: Instant) -> Option<std::ops::Range<Instant>> {
        if !self.is_pending || cq != self.cq {
            return None;
        }
        self.round_trip = (self.round_trip * 7 + now.since(self.posted_at).min(LONGEST)) / 8;
        (self.is_pending, self.completed_at) = (false, now);
        (self.credit > 0).then(|| self.posted_at..self.posted_at + self.limit())
    }

    pub fn end_stay(&mut self, has_write: bool) {
        self.credit = if has_write { MISSES } else { self.credit.saturating_sub(1) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(micros: u64) -> Instant {
        Instant::from_nanos(micros * 1000)
    }

    /// Returns how long after its post each of 100 polls would linger, if a write arrives just after each
    /// completion and the next post follows `pause` µs later.
    fn stays(round_trip: u64, pause: u64, cq: impl Fn(u64) -> CqId) -> Vec<Option<u128>> {
        let (mut linger, period) = (Linger::NEW, round_trip + 1 + pause);
        let stay = |round: u64| {
            let posted = round * period;
            linger.post(cq(round), at(posted - pause), at(posted));
            linger
                .complete(cq(round), at(posted + round_trip))
                .map(|stay| (stay.end - stay.start).as_micros())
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
    fn no_poll_stays_for_a_thread_that_is_slow_to_react_or_goes_from_cq_to_cq() {
        assert_eq!(stays(10, 1000, |_| 1), [None; 100]);
        assert_eq!(stays(10, 1, |round| 1 + round as CqId % 2), [None; 100]);
    }
}
