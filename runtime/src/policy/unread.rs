//! Predicts whether a thread that has read a completion event will read more before it sleeps.
//!
//! If so, its posts are replies with more to follow, and wait to share a GSO send. That serves the loops whose waits
//! we do not see, such as those in tokio or on several threads, and gains them 40 to 50% with 50 clients. A program need
//! not read all its events, so only those count that are above the fewest that have lately been unread.

use rxe_core::{Instant, Interval};

/// The minimum is taken over one to two periods of this length.
const PERIOD: Interval = Interval::from_millis(20);

#[derive(Clone, Copy)]
pub(super) struct Unread {
    /// The minimum of unread events in the last period and in this one.
    fewest: [usize; 2],
    period_end: Instant,
}

impl Unread {
    pub const NEW: Self = Self { fewest: [0; 2], period_end: Instant::from_nanos(0) };

    pub fn note(&mut self, unread: usize, now: Instant) {
        if now >= self.period_end {
            *self = Self { fewest: [self.fewest[1], unread], period_end: now + PERIOD };
        }
        self.fewest[1] = self.fewest[1].min(unread);
    }

    #[inline]
    pub fn has_any(&self, unread: usize) -> bool {
        unread > self.fewest[0].min(self.fewest[1])
    }
}

#[test]
fn events_that_are_never_read_stop_counting() {
    let mut unread = Unread::NEW;
    let mut has_any = |count, millis: u64| {
        unread.note(count, Instant::from_nanos(millis * 1_000_000));
        unread.has_any(count)
    };
    assert_eq!([has_any(2, 0), has_any(1, 1), has_any(1, 21), has_any(3, 22)], [true, true, false, true]);
}
