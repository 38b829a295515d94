//! Pacing the responses to another stack's READs.
//!
//! Kernel rxe and cards request a whole READ at once, and nothing acknowledges a response. The only signs of
//! congestion are a repeated READ request and a CNP. From the first such sign on, responses are paced at one
//! CUBIC window for each round trip, and count as delivered unless another sign follows.

use super::cubic::{BETA, Cubic};
use super::pacer::Pacer;
use super::size::GSO_PAYLOAD;
use super::{RoundTrip, Size};
use crate::{Instant, Interval};

/// Stands in for the round trip until a ping has measured it.
const ASSUMED_ROUND_TRIP: Interval = Interval::from_millis(1);
/// The window, in segments, below which it is not cut. A requester that waits too long for its responses asks
/// again, which must not slow them further.
const LEAST_WINDOW: u64 = 4;

pub(super) struct ResponsePacer {
    segment: u64,
    cubic: Cubic,
    pacer: Pacer,
    /// Until this time, signs of congestion belong to the latest event.
    recovery_end: Instant,
}

impl ResponsePacer {
    pub fn new(segment: u64, now: Instant) -> Self {
        Self {
            segment,
            cubic: Cubic::new(segment),
            pacer: Pacer::default(),
            recovery_end: now + ASSUMED_ROUND_TRIP,
        }
    }

    pub fn congested(&mut self, round_trip: &RoundTrip, now: Instant) {
        if now >= self.recovery_end && self.cubic.window() > LEAST_WINDOW * self.segment {
            self.cubic.cut(BETA, u64::MAX);
            self.recovery_end = now + round_trip.smoothed();
        }
    }

    /// Books a burst of at most `most` responses of the size `packet`. Returns their number, and when they
    /// may be sent unless that is `now`. QPs get their bursts in the order in which they book.
    pub fn book(
        &mut self,
        packet: Size,
        most: u32,
        round_trip: &RoundTrip,
        now: Instant,
    ) -> (u32, Option<Instant>) {
        let round_trip = if round_trip.is_known() { round_trip.smoothed() } else { ASSUMED_ROUND_TRIP };
        self.pacer.set_rate(self.cubic.window(), round_trip, round_trip);
        let count = self
            .pacer
            .burst(GSO_PAYLOAD)
            .min(self.cubic.window())
            .div_ceil(packet.wire)
            .clamp(1, most.into());
        let delay = self.pacer.delay(0, now);
        self.pacer.sent(count * packet.wire, now);
        // The window grows only while it is what holds the responses back.
        if delay.is_some() && now >= self.recovery_end {
            self.cubic.grow(count * packet.wire, round_trip, now);
        }
        (count as u32, delay)
    }
}
