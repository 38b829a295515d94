//! What a batch of answers tells of a peer. A QP collects it, and hands it over under one lock.

use super::{FlightId, Load, Size};
use crate::Interval;

#[derive(Clone, Copy)]
pub(crate) struct Sample {
    pub load: Load,
    pub round_trip: Interval,
    /// How much of it the request lay in the peer's socket, as far as the peer has said.
    pub peer_wait: Interval,
    /// How much of it the answer lay in our own.
    pub own_wait: Interval,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cause {
    /// The receiver's socket buffer was full, which is no fault of the path's.
    Overflow,
    /// One packet is missing between others that arrived.
    LonePacket,
    /// More are missing, or it is not known how many.
    Packets,
}

#[derive(Clone, Copy)]
pub(crate) struct Loss {
    /// The latest flight that has lost a packet.
    pub flight: FlightId,
    pub cause: Cause,
}

/// Each pair has one for each [`Load`].
#[derive(Default)]
pub(crate) struct Feedback {
    /// What has arrived, and the latest flight that has a part in it.
    pub delivered: [Option<(Size, FlightId)>; 2],
    pub losses: [Option<Loss>; 2],
    /// The peer has read this flight, and so all before it.
    pub read: Option<FlightId>,
    /// These flights need their room no longer, which says nothing of others.
    pub released: Vec<FlightId>,
    pub sample: Option<Sample>,
    /// In place of a sample: see [`RoundTrip::estimate`](super::RoundTrip).
    pub estimate: Option<Interval>,
    /// A probe was answered so soon that a packet or its answer must have been lost.
    pub needed_probe: bool,
    /// A switch has marked an answer.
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
