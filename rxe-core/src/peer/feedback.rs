//! What a batch of answers reveals about the path. A QP collects this, and passes it to the peer under one
//! lock.

use super::{FlightId, Load, Size};
use crate::Interval;

#[derive(Clone, Copy)]
pub(crate) struct Sample {
    pub load: Load,
    pub round_trip: Interval,
    /// The part of the round trip that the request waited in the peer's socket, if the peer reported it.
    pub peer_wait: Interval,
    /// The part that the answer waited in our own socket.
    pub own_wait: Interval,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cause {
    /// The receiver's socket buffer was full, which says nothing about congestion on the path.
    Overflow,
    /// One packet is missing between others that arrived.
    LonePacket,
    /// Several packets are missing, or an unknown number.
    Packets,
}

#[derive(Clone, Copy)]
pub(crate) struct Loss {
    /// The latest flight that has lost a packet.
    pub flight: FlightId,
    pub cause: Cause,
}

/// The feedback from one batch. Each array has an entry for each [`Load`].
#[derive(Default)]
pub(crate) struct Feedback {
    /// How much has arrived, and the latest flight that any of it belongs to.
    pub delivered: [Option<(Size, FlightId)>; 2],
    pub losses: [Option<Loss>; 2],
    /// The peer has read this flight, and so all before it.
    pub read: Option<FlightId>,
    /// Flights that no longer need room in the window. Unlike `read`, this implies nothing about earlier
    /// ones.
    pub released: Vec<FlightId>,
    pub sample: Option<Sample>,
    /// A bound on the round trip when there is no sample: see [`RoundTrip::estimate`](super::RoundTrip).
    pub estimate: Option<Interval>,
    /// True if a probe was answered so promptly that the original packet or its answer must have been lost.
    pub needed_probe: bool,
    /// True if an answer carried an ECN mark.
    pub is_marked: bool,
}

impl Feedback {
    #[inline]
    pub fn deliver(&mut self, load: Load, size: Size, flight: FlightId) {
        let (total, latest) = self.delivered[load].get_or_insert((Size::ZERO, flight));
        (*total, *latest) = (*total + size, flight.max(*latest));
    }

    pub fn lose(&mut self, load: Load, loss: Loss) {
        let merge = |other: Loss| Loss {
            flight: other.flight.max(loss.flight),
            cause: if other.cause.max(loss.cause) == Cause::Overflow {
                Cause::Overflow
            } else {
                Cause::Packets
            },
        };
        self.losses[load] = Some(self.losses[load].map_or(loss, merge));
    }
}
