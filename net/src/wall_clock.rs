//! How long ago the kernel stamped a datagram. The stamps are of the wall clock, which can be set at any time.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::sys::{self, Clock};

/// A shorter wait is believed without a look at the monotonic clock, which keeps the usual case to one reading.
const UNCHECKED_NANOS: u64 = 100_000;

/// Turns a datagram's timestamp into a waiting time, and notices steps of the clock. All times are in nanoseconds.
pub(crate) struct WallClock {
    monotonic: Clock,
    /// Bounds on how far the wall clock is ahead of the monotonic one. Only a step or a suspend changes that.
    lead: RangeInclusive<i64>,
    /// When the last step was noticed. An earlier stamp may be from before the step.
    trusted_since: u64,
}

impl WallClock {
    pub fn new() -> WallClock {
        let monotonic = Clock::start();
        WallClock { monotonic, lead: measure_lead(sys::wall_nanos(), monotonic), trusted_since: 0 }
    }

    /// Returns zero if the clock may have been set since `stamp`.
    #[inline]
    pub fn since(&mut self, stamp: u64) -> Duration {
        let (now, monotonic) = (sys::wall_nanos(), self.monotonic);
        self.between(stamp, now, || measure_lead(now, monotonic))
    }

    #[inline]
    fn between(&mut self, stamp: u64, now: u64, lead: impl FnOnce() -> RangeInclusive<i64>) -> Duration {
        let waited = now.saturating_sub(stamp);
        if waited > UNCHECKED_NANOS {
            let lead = lead();
            self.lead = *lead.start().max(self.lead.start())..=*lead.end().min(self.lead.end());
            if self.lead.is_empty() {
                (self.lead, self.trusted_since) = (lead, now);
            }
            if stamp < self.trusted_since {
                return Duration::ZERO;
            }
        }
        Duration::from_nanos(waited)
    }
}

/// Reads the monotonic clock between two readings of the wall clock, so that being preempted only widens the bounds.
fn measure_lead(wall_before: u64, monotonic: Clock) -> RangeInclusive<i64> {
    let middle = monotonic.nanos();
    wall_before.wrapping_sub(middle) as i64..=sys::wall_nanos().wrapping_sub(middle) as i64
}

#[test]
fn a_step_of_the_clock_is_not_taken_for_a_wait() {
    const MS: u64 = 1_000_000;
    let mut clock = WallClock { monotonic: Clock::start(), lead: 0..=0, trusted_since: 0 };
    let mut waited = |stamp, now, lead| clock.between(stamp * MS, now * MS, || lead).as_millis();
    let ahead = 5000 * MS as i64;
    assert_eq!(waited(10, 30, 0..=0), 20);
    assert_eq!(waited(40, 60, -ahead..=ahead), 20, "a slow reading is no step");
    assert_eq!([waited(70, 5080, ahead..=ahead), waited(71, 5081, ahead..=ahead)], [0, 0]);
    assert_eq!(waited(5090, 5100, ahead..=ahead), 10);
    assert_eq!([waited(5110, 120, 0..=0), waited(121, 130, 0..=0), waited(140, 150, 0..=0)], [0, 0, 10]);
}
