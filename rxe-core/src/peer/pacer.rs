//! Spreading a window over its round trip (RFC 9002, section 7.7), in bursts that are sized to the rate.

use crate::{Instant, Interval};

/// A burst may be sent this much early, since setting a timer for less costs more than it gains.
const SLACK: Interval = Interval::from_micros(100);
/// How much of a timer's lateness the next bursts make up for.
const MOST_CATCH_UP: Interval = Interval::from_millis(1);
/// A burst lasts an eighth of the path's round trip, within these bounds. TCP's bursts last 1 ms, which
/// overflows a queue that was sized for a short path. Below the lower bound, system calls would use up a
/// core.
const SHORTEST_BURST: Interval = Interval::from_micros(250);
const LONGEST_BURST: Interval = Interval::from_millis(1);

#[derive(Default)]
pub(super) struct Pacer {
    /// Zero while the round trip is unknown, and then nothing is delayed.
    nanos_per_byte: f64,
    burst: u64,
    /// When the next burst is due.
    next: Instant,
    /// True if only the pacer has been holding the sender back, so that any time since `next` was lost to a
    /// late timer.
    is_limiting: bool,
}

impl Pacer {
    /// Sets the rate to `bytes` in each `round_trip`, on a path whose own delay is `least_round_trip`.
    #[inline]
    pub fn set_rate(&mut self, bytes: u64, round_trip: Interval, least_round_trip: Interval) {
        self.nanos_per_byte = round_trip.as_nanos().max(1) as f64 / bytes.max(1) as f64;
        self.burst = self.bytes_in((least_round_trip / 8).clamp(SHORTEST_BURST, LONGEST_BURST));
    }

    /// Returns the rate in bytes a second.
    pub fn rate(&self) -> Option<u64> {
        (self.nanos_per_byte > 0.0).then(|| self.bytes_in(Interval::from_millis(1000)))
    }

    /// Returns the size of a burst. It exceeds one GSO send of `gso_send` bytes only at rates where several
    /// would be sent within [`SHORTEST_BURST`] anyway.
    #[inline]
    pub fn burst(&self, gso_send: u64) -> u64 {
        match self.burst {
            _ if self.nanos_per_byte == 0.0 => gso_send,
            burst if burst <= gso_send => burst,
            _ => self.bytes_in(SHORTEST_BURST).max(gso_send),
        }
    }

    /// Returns when a burst may be sent that has `ahead` bytes queued before it, or `None` if it may be sent
    /// `now`.
    #[inline]
    pub fn delay(&mut self, ahead: u64, now: Instant) -> Option<Instant> {
        let at = self.next + self.time_for(ahead);
        let is_early = at > now + SLACK;
        self.is_limiting |= is_early;
        is_early.then_some(at)
    }

    #[inline]
    pub fn sent(&mut self, bytes: u64, now: Instant) {
        let catch_up = if self.is_limiting { MOST_CATCH_UP } else { Interval::ZERO };
        self.next = self.next.max(now.before(catch_up)) + self.time_for(bytes);
    }

    /// Corrects the latest burst from `counted` bytes to `actual`.
    pub fn correct(&mut self, counted: u64, actual: u64) {
        self.next = (self.next + self.time_for(actual)).before(self.time_for(counted));
    }

    /// Called when the sender runs out of data or window. It may not catch up for the time until its next
    /// burst.
    #[inline]
    pub fn pause(&mut self) {
        self.is_limiting = false;
    }

    #[inline]
    fn time_for(&self, bytes: u64) -> Interval {
        Interval::from_nanos((bytes as f64 * self.nanos_per_byte) as u64)
    }

    #[inline]
    fn bytes_in(&self, time: Interval) -> u64 {
        (time.as_nanos() as f64 / self.nanos_per_byte) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(micros: u64) -> Instant {
        Instant::from_nanos(1000 * micros)
    }

    fn pacer(bytes_per_micro: u64, round_trip: u64) -> Pacer {
        let (mut pacer, time) = (Pacer::default(), Interval::from_micros(round_trip));
        pacer.set_rate(bytes_per_micro * round_trip, time, time);
        pacer
    }

    #[test]
    fn a_burst_grows_with_the_rate_and_the_round_trip() {
        let bursts = [(1, 1000), (100, 1000), (50, 20_000), (100, 20_000), (500, 1000), (10_000, 1000)];
        let bursts = bursts.map(|(rate, round_trip)| pacer(rate, round_trip).burst(60_000));
        assert_eq!(bursts, [250, 25_000, 50_000, 60_000, 125_000, 2_500_000]);
    }

    #[test]
    fn a_late_timer_is_made_up_for_and_idle_time_is_not() {
        for (pauses, next) in [(false, 2000), (true, 2600)] {
            let mut pacer = pacer(1, 1000);
            pacer.sent(1000, at(0));
            assert_eq!(pacer.delay(0, at(500)), Some(at(1000)));
            if pauses {
                pacer.pause();
            }
            pacer.sent(1000, at(1600));
            assert_eq!(pacer.delay(0, at(1600)), Some(at(next)));
        }
    }
}
