//! Time, which the caller passes in since this crate reads no clock.

use std::ops::{Add, Div, Mul, Sub};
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

    /// Returns zero if `earlier` is later, which happens because threads read the clock before they take a
    /// lock.
    #[inline]
    pub fn since(self, earlier: Self) -> Interval {
        Interval(self.0.saturating_sub(earlier.0))
    }

    #[inline]
    pub(crate) fn before(self, interval: Interval) -> Self {
        Self(self.0.saturating_sub(interval.0))
    }

    #[inline]
    pub(crate) fn round_down(self, tick: Interval) -> Self {
        Self(self.0 - self.0 % tick.0)
    }
}

/// A length of time for the packet path, where `Duration`'s two fields would cost divisions. Its arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Interval(u64);

impl Interval {
    pub const ZERO: Self = Self(0);
    pub const FOR_EVER: Self = Self(u64::MAX);

    pub const fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    pub const fn from_micros(micros: u64) -> Self {
        Self(micros * 1000)
    }

    pub const fn from_millis(millis: u64) -> Self {
        Self(millis * 1_000_000)
    }

    pub const fn as_nanos(self) -> u64 {
        self.0
    }

    #[inline]
    pub(crate) fn as_seconds(self) -> f64 {
        self.0 as f64 * 1e-9
    }
}

impl From<Interval> for Duration {
    fn from(interval: Interval) -> Self {
        Self::from_nanos(interval.0)
    }
}

macro_rules! saturating {
    ($($left:ident: $operator:ident<$right:ty>, $name:ident = $result:expr;)*) => {$(
        impl $operator<$right> for $left {
            type Output = Self;

            #[inline]
            fn $name(self, right: $right) -> Self {
                let result: fn(u64, $right) -> u64 = $result;
                Self(result(self.0, right))
            }
        }
    )*};
}

saturating! {
    Instant: Add<Duration>, add = |at, delay| at.saturating_add(delay.as_nanos().try_into().unwrap_or(u64::MAX));
    Instant: Add<Interval>, add = |at, delay| at.saturating_add(delay.0);
    Interval: Add<Interval>, add = |nanos, more| nanos.saturating_add(more.0);
    Interval: Sub<Interval>, sub = |nanos, less| nanos.saturating_sub(less.0);
    Interval: Mul<u32>, mul = |nanos, factor| nanos.saturating_mul(factor.into());
    Interval: Div<u32>, div = |nanos, divisor| nanos / u64::from(divisor);
}

impl Sub for Instant {
    type Output = Duration;

    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        self.since(earlier).into()
    }
}

/// Decodes InfiniBand's five-bit timeouts: 4.096 µs × 2^`exponent`.
#[inline]
pub(crate) fn ib_timeout(exponent: u8) -> Interval {
    Interval(4096 << (exponent & 31))
}

/// Decodes the five-bit timer of an RNR NAK: 10 µs to 655.36 ms, with 0 the longest.
pub(crate) fn rnr_delay(code: u8) -> Interval {
    let tens_of_micros = match code & 31 {
        0 => 1 << 16,
        1 => 1,
        even if even % 2 == 0 => 1 << (even / 2),
        odd => 3 << (odd / 2 - 1),
    };
    Interval::from_micros(10 * tens_of_micros)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_codes_match_the_man_page() {
        let micros = [0, 1, 2, 3, 4, 5, 12, 13, 30, 31].map(|code| rnr_delay(code).as_nanos() / 1000);
        assert_eq!(micros, [655_360, 10, 20, 30, 40, 60, 640, 960, 327_680, 491_520]);
    }
}
