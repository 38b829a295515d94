//! What is measured over whole round trips in one direction of a path.

use super::{FlightId, Size};
use crate::{Instant, Interval};

/// The recent round trip is the minimum of at least this many samples, over at least this long. A thread that
/// is preempted between reading a packet and answering it spoils all samples in between.
const RECENT_SAMPLES: u32 = 8;
const RECENT_TIME: Interval = Interval::from_millis(1);

/// One round trip's measurements. A round ends when a flight that was sent after its start has arrived.
#[derive(Clone, Copy, Default)]
pub(super) struct Round {
    pub start: Instant,
    pub first_flight: FlightId,
    pub delivered: Size,
    /// The most that was in flight.
    pub peak: Size,
    /// True if a turn was refused during the round.
    pub was_limited: bool,
    /// The least time that a packet waited in the receiver's socket.
    pub least_wait: Option<Interval>,
}

/// The round trip as it is now: with the queues on the path, and without the waits in sockets.
#[derive(Default)]
pub(super) struct RecentRoundTrip {
    /// The smallest sample of the last period. `current` is that of this one.
    last: Option<Interval>,
    current: Option<Interval>,
    samples: u32,
    since: Instant,
}

impl RecentRoundTrip {
    #[inline]
    pub fn sample(&mut self, sample: Interval) {
        self.current = Some(self.current.map_or(sample, |least| least.min(sample)));
        self.samples = self.samples.saturating_add(1);
    }

    #[inline]
    pub fn end_round(&mut self, now: Instant) {
        if self.samples >= RECENT_SAMPLES && now.since(self.since) >= RECENT_TIME {
            *self = Self { last: self.current, current: None, samples: 0, since: now };
        }
    }

    #[inline]
    pub fn get(&self) -> Option<Interval> {
        self.last.into_iter().chain(self.current).min()
    }
}
