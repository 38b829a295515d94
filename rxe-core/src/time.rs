//! Time as the caller tells it.

use std::ops::{Add, Sub};
use std::time::Duration;

/// A point on the caller's monotonic clock, real or simulated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Instant(u64);

impl Instant {
    /// Later than any deadline.
    pub const NEVER: Self = Self(u64::MAX);

    pub const fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    pub const fn as_nanos(self) -> u64 {
        self.0
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    #[inline]
    fn add(self, delay: Duration) -> Self {
        Self(self.0.saturating_add(delay.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

impl Sub for Instant {
    type Output = Duration;

    /// Zero if `earlier` is later: threads read the clock before they take a lock.
    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// Decodes InfiniBand's five-bit timeouts: 4.096 µs × 2^`exponent`.
pub(crate) fn ib_timeout(exponent: u8) -> Duration {
    Duration::from_nanos(4096 << (exponent & 31))
}

/// Decodes the five-bit timer of an RNR NAK: 10 µs to 655.36 ms, with 0 the longest.
pub(crate) fn rnr_delay(code: u8) -> Duration {
    let tens_of_micros = match code & 31 {
        0 => 1 << 16,
        1 => 1,
        even if even % 2 == 0 => 1 << (even / 2),
        odd => 3 << (odd / 2 - 1),
    };
    Duration::from_micros(10 * tens_of_micros)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_codes_match_the_man_page() {
        let micros = [0, 1, 2, 3, 4, 5, 12, 13, 30, 31].map(|code| rnr_delay(code).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 40, 60, 640, 960, 327_680, 491_520]);
    }
}
