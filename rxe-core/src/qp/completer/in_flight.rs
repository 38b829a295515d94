//! The flights of one QP that await their answers, and what those answers tell the peer's window.

use std::collections::VecDeque;

use crate::Instant;
use crate::peer::{FlightId, Peer};

pub(super) struct Flight {
    pub id: FlightId,
    /// It is answered once all PSNs before this are.
    pub end: u64,
    pub cost: u32,
    /// If its answer gives the round trip.
    pub sent_at: Option<Instant>,
    /// Whether an answer could be that of an earlier copy.
    pub is_ambiguous: bool,
}

#[derive(Default)]
pub(super) struct InFlight(VecDeque<Flight>);

impl InFlight {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn push(&mut self, flight: Flight) {
        self.0.push_back(flight);
    }

    /// Frees the room of the flights before `unacked`.
    #[inline]
    pub fn acknowledge(&mut self, unacked: u64, now: Instant, peer: &mut Peer) {
        let (mut cost, mut sent_at) = (0, None);
        while let Some(flight) = self.0.pop_front_if(|flight| flight.end <= unacked) {
            if flight.is_ambiguous {
                peer.release(flight.id)
            } else {
                peer.has_read(flight.id)
            }
            cost += u64::from(flight.cost);
            sent_at = flight.sent_at;
        }
        peer.acknowledged(cost, sent_at.map(|sent_at| now.since(sent_at)));
    }

    /// The answer has waited for a probe or for a gap to be reported, so the age of these flights is not
    /// their round trip.
    pub fn forget_times(&mut self) {
        self.0.iter_mut().for_each(|flight| flight.sent_at = None);
    }

    /// The peer has refused the oldest flight or found a gap in it, and will drop the later ones.
    pub fn abandon(&mut self, peer: &mut Peer) {
        self.0.front().filter(|flight| !flight.is_ambiguous).inspect(|flight| peer.has_read(flight.id));
        self.0.drain(..).for_each(|flight| peer.release(flight.id));
    }

    pub fn disown(&mut self, peer: &mut Peer) {
        self.0.drain(..).for_each(|flight| peer.disown(flight.id));
    }
}
