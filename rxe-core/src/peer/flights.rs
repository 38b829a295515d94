//! What has been sent to a peer and may still be on its way, or unread in its socket.
//!
//! A *flight* is the packets of one turn. A socket is read in order, so the answer to a flight shows
//! that all earlier ones are out of it too, whichever QPs they were for. That is how packets that will
//! never be answered leave the window.

use std::collections::VecDeque;

/// Later flights have higher numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FlightId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Load {
    /// Its cost is that of packets to the peer.
    Requests,
    /// Its cost is that of the responses, which come to our own socket.
    Responses,
    /// No QP awaits its answer.
    Unclaimed,
}

struct Flight {
    id: FlightId,
    cost: u32,
    load: Load,
}

#[derive(Default)]
pub(super) struct Flights {
    flights: VecDeque<Flight>,
    next: u64,
    cost: u64,
    /// How many there are of each [`Load`].
    counts: [u32; 3],
}

impl Flights {
    #[inline]
    pub fn cost(&self) -> u64 {
        self.cost
    }

    #[inline]
    pub fn has(&self, load: Load) -> bool {
        self.counts[load as usize] > 0
    }

    #[inline]
    pub fn add(&mut self, cost: u32, load: Load) -> FlightId {
        let id = FlightId(self.next);
        self.next += 1;
        self.cost += u64::from(cost);
        self.counts[load as usize] += 1;
        self.flights.push_back(Flight { id, cost, load });
        id
    }

    pub fn set_cost(&mut self, id: FlightId, cost: u32) {
        if let Some(place) = self.find(id) {
            self.cost += u64::from(cost);
            self.cost -= u64::from(std::mem::replace(&mut self.flights[place].cost, cost));
        }
    }

    /// Its QP has stopped. It keeps its room, since its packets are no less in the peer's socket.
    pub fn disown(&mut self, id: FlightId) {
        if let Some(place) = self.find(id) {
            self.counts[std::mem::replace(&mut self.flights[place].load, Load::Unclaimed) as usize] -= 1;
            self.counts[Load::Unclaimed as usize] += 1;
        }
    }

    /// Takes out one flight alone.
    pub fn remove(&mut self, id: FlightId) {
        let removed = self.find(id).and_then(|place| self.flights.remove(place));
        removed.into_iter().for_each(|flight| self.forget(flight));
    }

    /// Takes out a flight and all before it, and counts them.
    #[inline]
    pub fn remove_through(&mut self, id: FlightId) -> u32 {
        let mut count = 0;
        while let Some(flight) = self.flights.pop_front_if(|flight| flight.id <= id) {
            self.forget(flight);
            count += 1;
        }
        count
    }

    fn find(&self, id: FlightId) -> Option<usize> {
        self.flights.binary_search_by_key(&id, |flight| flight.id).ok()
    }

    #[inline]
    fn forget(&mut self, flight: Flight) {
        self.cost -= u64::from(flight.cost);
        self.counts[flight.load as usize] -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_frees_the_room_of_all_earlier_flights() {
        let mut flights = Flights::default();
        let ids = [1, 2, 4, 8].map(|cost| flights.add(cost, Load::Requests));
        flights.remove(ids[1]);
        assert_eq!(flights.cost(), 13);
        assert_eq!((flights.remove_through(ids[2]), flights.cost()), (2, 8));
        flights.set_cost(ids[0], 100);
        assert_eq!((flights.remove_through(ids[0]), flights.cost()), (0, 8));
    }

    #[test]
    fn a_flight_keeps_its_room_when_its_qp_stops() {
        let mut flights = Flights::default();
        let id = flights.add(5, Load::Responses);
        flights.disown(id);
        assert_eq!((flights.cost(), flights.has(Load::Responses)), (5, false));
    }
}
