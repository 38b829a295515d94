//! Measures how long a peer has answered nothing at all, and decides when to try it again.
//!
//! Time counts only while a packet awaits its answer, and for no longer than that packet's timeout.
//! So a peer is not blamed for the time in which this process was stopped.

use crate::{Instant, Interval};

#[derive(Default)]
pub(super) struct Silence {
    /// The send time and timeout of the latest packet since the last answer.
    unanswered: Option<(Instant, Interval)>,
    /// The silence that had been counted when that packet was sent.
    counted: Interval,
    /// The start of the wait for the next probe.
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

    /// Returns when the next probe is due. Probes start `delay` apart and back off, but stay within one
    /// timeout of each other so that all the silence is counted.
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
