//! One direction of the path to a peer: how much may be in flight there, and how fast it may leave.
//!
//! Requests load the direction to the peer. The responses to our READs load the direction back, and since we
//! request them piece by piece, we control that direction too.

use std::ops::Range;

use fastrand::Rng;

use super::cubic::{BETA, Cubic};
use super::feedback::{Cause, Loss};
use super::flow::{Delivery, FlowWindow};
use super::pacer::Pacer;
use super::rounds::{RecentRoundTrip, Round};
use super::slow_start::SlowStart;
use super::{FlightId, RoundTrip, Size};
use crate::inspect::{DirectionSnapshot, Limit};
use crate::{Instant, Interval};

/// The gentler cut for a single lost packet when the path has no queue. As TCP Veno reasons, such a loss is
/// more likely a link error than congestion.
const BETA_WITHOUT_QUEUE: f64 = 0.875;
/// A window has room for at least this many bursts, so that ACKs keep coming while it is refilled.
const BURSTS_IN_A_WINDOW: u64 = 3;
/// A snapshot reports the last limit for this long, plus two round trips.
const LIMIT_MEMORY: Interval = Interval::from_millis(100);

/// The latest congestion event. Signs of congestion within one round trip count as one.
#[derive(Clone, Copy, Default)]
struct Recovery {
    /// The first flight that was sent after the event. Its arrival ends the recovery.
    first_flight: FlightId,
    is_under_way: bool,
    is_mild: bool,
}

pub(super) struct Direction {
    cubic: Cubic,
    slow_start: SlowStart,
    recovery: Recovery,
    pub flow: FlowWindow,
    /// The first flight that was sent after the latest overflow. Losses in earlier flights belong to that
    /// overflow.
    after_overflow: FlightId,
    pub pacer: Pacer,
    round: Round,
    last_round: Round,
    recent: RecentRoundTrip,
    /// What last held a QP back, and when.
    limit: (Limit, Instant),
    resent: u64,
    congestion_events: u64,
    overflows: u64,
}

/// Sending.
impl Direction {
    pub fn new(segment: u64, buffer: u64) -> Self {
        Self {
            cubic: Cubic::new(segment),
            slow_start: SlowStart::default(),
            recovery: Recovery::default(),
            flow: FlowWindow::new(buffer),
            after_overflow: FlightId::default(),
            pacer: Pacer::default(),
            round: Round::default(),
            last_round: Round::default(),
            recent: RecentRoundTrip::default(),
            limit: (Limit::Program, Instant::default()),
            resent: 0,
            congestion_events: 0,
            overflows: 0,
        }
    }

    /// Returns the congestion window and the flow window, while `sharers` windows fill the receiver's buffer.
    ///
    /// A small congestion window is doubled here, so that the pacer alone enforces it. A packet that an ACK
    /// triggers takes the slot in a full queue that the acknowledged one has just left. So senders with a
    /// slot would keep it, and all others' probes would be dropped until their QPs fail.
    #[inline]
    pub fn window(&self, sharers: u32) -> Size {
        Size { wire: self.cubic.window() << u8::from(self.cubic.is_small()), buffer: self.flow.size(sharers) }
    }

    /// Returns how much a QP may send in one turn, if a GSO send of its packets has the size `gso_send`.
    #[inline]
    pub fn turn(&self, sharers: u32, gso_send: Size) -> Size {
        let burst = self.pacer.burst(gso_send.wire).min(self.cubic.window() / BURSTS_IN_A_WINDOW).max(1);
        let wire = if burst > gso_send.wire { burst - burst % gso_send.wire } else { burst };
        Size { wire, buffer: self.flow.turn(sharers, gso_send.buffer) }
    }

    #[inline]
    pub fn is_flow_limited(&self) -> bool {
        self.limit.0 == Limit::Receiver
    }

    pub fn note_limit(&mut self, limit: Limit, now: Instant) {
        (self.round.was_limited, self.limit) = (true, (limit, now));
    }

    /// Records a new flight of `size`, with `in_flight` already outstanding.
    #[inline]
    pub fn sent(&mut self, size: Size, in_flight: Size, now: Instant) {
        // Idle time is no part of a round.
        if in_flight == Size::ZERO && self.round.delivered == Size::ZERO {
            self.round.start = now;
        }
        self.round.peak = self.round.peak.max(in_flight + size);
        // With a small window, add jitter: evenly paced packets would also synchronise with a full queue.
        let jitter = |bytes: u64| Rng::with_seed(now.as_nanos()).u64(bytes - bytes / 4..=bytes + bytes / 4);
        self.pacer.sent(if self.cubic.is_small() { jitter(size.wire) } else { size.wire }, now);
    }

    /// Corrects the latest flight from its `counted` size to its `actual` one, and counts its `resent`
    /// packets.
    pub fn correct(&mut self, counted: Size, actual: Size, in_flight: Size, resent: u64) {
        self.round.peak = self.round.peak.max(in_flight);
        self.pacer.correct(counted.wire, actual.wire);
        self.resent += resent;
    }
}

/// Answers.
impl Direction {
    /// Records a sample. `path` is the round trip less its waits in sockets, and `wait` is the wait at this
    /// direction's receiver.
    #[inline]
    pub fn sample(&mut self, path: Interval, wait: Interval) {
        self.recent.sample(path);
        self.round.least_wait = Some(self.round.least_wait.map_or(wait, |least| least.min(wait)));
        if self.cubic.is_slow_start() {
            self.slow_start.sample(path);
        }
    }

    /// Records that `size` has arrived, the latest of it from `flight`. Returns true if that ends a round.
    #[inline]
    pub fn delivered(&mut self, size: Size, flight: FlightId, round_trip: &RoundTrip, now: Instant) -> bool {
        self.round.delivered += size;
        self.recovery.is_under_way &= flight < self.recovery.first_flight;
        // RFC 7661: a window grows only while at least half of it is in use.
        if !self.recovery.is_under_way && self.cubic.window() < 2 * self.flight_size() {
            let acked =
                if self.cubic.is_slow_start() { self.slow_start.growth(size.wire) } else { size.wire };
            self.cubic.grow(acked, round_trip.smoothed(), now);
        }
        self.set_pace(round_trip);
        flight >= self.round.first_flight
    }

    /// `next` is the first flight of the next round. The flow window is to allow for a round trip within `bounds`.
    #[inline]
    pub fn end_round(&mut self, next: FlightId, bounds: Range<Interval>, now: Instant) {
        let Round { start, delivered, was_limited, least_wait, .. } = self.round;
        self.last_round =
            std::mem::replace(&mut self.round, Round { start: now, first_flight: next, ..Round::default() });
        if self.cubic.is_slow_start() && self.slow_start.end_round() {
            self.cubic.end_slow_start();
        }
        self.recent.end_round(now);
        let Some(path) = self.recent.get() else { return };
        let (duration, least_wait) = (now.since(start).max(path), least_wait.unwrap_or_default());
        self.flow.end_round(
            Delivery { bytes: delivered.buffer, duration, was_limited, least_wait },
            path,
            bounds,
        );
    }

    /// Reacts to a loss. `next` is the next flight to be sent.
    pub fn lost(&mut self, Loss { flight, cause }: Loss, next: FlightId, round_trip: &RoundTrip) {
        if cause == Cause::Overflow {
            if flight >= self.after_overflow {
                (self.after_overflow, self.overflows) = (next, self.overflows + 1);
                self.flow.overflowed();
            }
        } else if flight >= self.recovery.first_flight {
            let has_queue = self.recent.get().is_none_or(|recent| recent > round_trip.least() * 5 / 4);
            let stays_in_slow_start = self.cubic.is_slow_start()
                && self.cubic.is_past_initial_window()
                && self.slow_start.survives_loss(self.cubic.window());
            self.cut(cause == Cause::LonePacket && !has_queue && !stays_in_slow_start, next);
            if stays_in_slow_start {
                self.cubic.resume_slow_start();
            }
        } else if std::mem::take(&mut self.recovery.is_mild) && self.recovery.is_under_way {
            self.cubic.cut_again(BETA);
        }
        self.set_pace(round_trip);
    }

    /// Reacts to an ECN mark (RFC 3168).
    pub fn marked(&mut self, next: FlightId, round_trip: &RoundTrip) {
        if !self.recovery.is_under_way {
            self.cut(false, next);
            self.set_pace(round_trip);
        }
    }

    fn cut(&mut self, is_mild: bool, next: FlightId) {
        self.cubic.cut(if is_mild { BETA_WITHOUT_QUEUE } else { BETA }, self.flight_size());
        self.recovery = Recovery { first_flight: next, is_under_way: true, is_mild };
        self.congestion_events += 1;
    }

    /// Returns the most bytes that were in flight in this round or the last.
    #[inline]
    fn flight_size(&self) -> u64 {
        self.round.peak.wire.max(self.last_round.peak.wire)
    }

    /// Sets the pacing rate above the window's: by a quarter as in RFC 9002, or in slow start by the window's
    /// growth.
    #[inline]
    fn set_pace(&mut self, round_trip: &RoundTrip) {
        if let Some(recent) = self.recent.get() {
            let window = self.cubic.window();
            let ahead = if self.cubic.is_slow_start() { self.slow_start.growth(window) } else { window / 4 };
            let bytes = if self.cubic.is_small() { window } else { window + ahead };
            self.pacer.set_rate(bytes, recent, round_trip.least());
        }
    }

    pub fn inspect(
        &self,
        in_flight: Size,
        sharers: u32,
        round_trip: &RoundTrip,
        now: Instant,
    ) -> DirectionSnapshot {
        let is_recent = |at: Instant| now.since(at) <= LIMIT_MEMORY + round_trip.smoothed() * 2;
        let (Round { start, delivered, .. }, end) = (self.last_round, self.round.start);
        let rate = delivered.wire as f64 / end.since(start).max(round_trip.least()).as_seconds();
        // The flow window counts socket memory. Convert it to bytes on the link.
        let scale = if delivered.buffer > 0 { delivered.wire as f64 / delivered.buffer as f64 } else { 1.0 };
        DirectionSnapshot {
            congestion_window: self.cubic.window(),
            slow_start: self.cubic.is_slow_start(),
            flow_window: (self.flow.size(sharers) as f64 * scale) as u64,
            in_flight: in_flight.wire,
            delivery_rate: if is_recent(end) && rate.is_finite() { rate as u64 } else { 0 },
            pacing_rate: self.pacer.rate(),
            resent_pkts: self.resent,
            congestion_events: self.congestion_events,
            overflows: self.overflows,
            limit: if is_recent(self.limit.1) { self.limit.0 } else { Limit::Program },
        }
    }
}
