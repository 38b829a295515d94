//! For how long a peer has answered nothing at all, and when to ask it again.
//!
//! Time counts only while a packet awaits its answer, and for no longer than that packet's timeout.
//! So a peer is not blamed for the time in which this process was stopped.

use crate::{Instant, Interval};

#[derive(Default)]
pub(super) struct Silence {
    /// The latest packet since the last answer: when it left, and its timeout.
    unanswered: Option<(Instant, Interval)>,
    /// What had been counted when that packet left.
    counted: Interval,
    /// From when the wait for the next probe counts.
    probe_from: Instant,
}

impl Silence {
    #[inline]
    pub fn length(&self, now: Instant) -> Interval {
        self.unanswered.map_or(Interval::ZERO, |(sent, timeout)| self.counted + timeout.min(now.since(sent)))
    }

    #[inline]
    pub fn sent(&mut self, now: Instant, timeout: Interval) {
        if self.unanswered.is_none() {
            self.probe_from = now;
        }
        (self.counted, self.unanswered) = (self.length(now), Some((now, timeout)));
    }

    pub fn probed(&mut self, now: Instant) {
        self.probe_from = now;
    }

    #[inline]
    pub fn answered(&mut self, now: Instant) {
        *self = Self { probe_from: now, ..Self::default() };
    }

    /// Probes start `delay` apart and back off, but stay close enough for all the time to count.
    pub fn next_probe(&self, delay: Interval, timeout: Interval) -> Instant {
        self.probe_from + delay.max((self.counted / 2).min(timeout / 2))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_time_within_a_packets_timeout_counts() {
        let at = |millis: u64| Instant::from_nanos(millis * 1_000_000);
        let (mut silence, timeout) = (Silence::default(), Interval::from_millis(10));
        assert_eq!(silence.length(at(500)), Interval::ZERO);
        [500, 504, 9000].into_iter().for_each(|millis| silence.sent(at(millis), timeout));
        assert_eq!(silence.length(at(9001)), Interval::from_millis(4 + 10 + 1));
        silence.answered(at(9002));
        assert_eq!(silence.length(at(9999)), Interval::ZERO);
    }
}
