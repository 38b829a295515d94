//! Tracks the data that is in flight to or from a peer, or still unread in a socket.
//!
//! A *flight* is the packets of one turn. A socket is read in order, so the answer to a flight shows that all
//! earlier ones have left the socket too, whichever QPs they were for. That is how packets that will never be
//! answered leave the window.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use super::Size;

/// Later flights have higher numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FlightId(pub u64);

/// Which direction of the path a flight loads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Load {
    /// SENDs and WRITEs, which go to the peer.
    #[default]
    Requests,
    /// The responses to READs and atomics, which come to our own socket.
    Responses,
}

impl Load {
    pub const ALL: [Self; 2] = [Self::Requests, Self::Responses];
}

impl<T> Index<Load> for [T; 2] {
    type Output = T;

    #[inline]
    fn index(&self, load: Load) -> &T {
        &self[load as usize]
    }
}

impl<T> IndexMut<Load> for [T; 2] {
    #[inline]
    fn index_mut(&mut self, load: Load) -> &mut T {
        &mut self[load as usize]
    }
}

struct Flight {
    id: FlightId,
    size: Size,
    load: Load,
    /// True while a QP awaits the flight's answer.
    is_awaited: bool,
}

#[derive(Default)]
pub(super) struct Flights {
    flights: VecDeque<Flight>,
    next: FlightId,
    sizes: [Size; 2],
    awaited: [u32; 2],
}

impl Flights {
    #[inline]
    pub fn size(&self, load: Load) -> Size {
        self.sizes[load]
    }

    #[inline]
    pub fn is_awaited(&self, load: Load) -> bool {
        self.awaited[load] > 0
    }

    pub fn contains(&self, id: FlightId) -> bool {
        self.find(id).is_some()
    }

    /// The number that the next flight will have.
    #[inline]
    pub fn next(&self) -> FlightId {
        self.next
    }

    #[inline]
    pub fn add(&mut self, size: Size, load: Load) -> FlightId {
        let id = self.next;
        self.next.0 += 1;
        self.sizes[load] += size;
        self.awaited[load] += 1;
        self.flights.push_back(Flight { id, size, load, is_awaited: true });
        id
    }

    /// Changes a flight's size, and returns its load and its previous size.
    pub fn resize(&mut self, id: FlightId, size: Size) -> Option<(Load, Size)> {
        let flight = self.find(id).map(|place| &mut self.flights[place])?;
        let old = std::mem::replace(&mut flight.size, size);
        self.sizes[flight.load] = self.sizes[flight.load] + size - old;
        Some((flight.load, old))
    }

    /// Records that no QP awaits the flight's answer. It keeps its room in the window, since its packets may
    /// still be in a socket.
    pub fn disown(&mut self, id: FlightId) {
        if let Some(flight) = self.find(id).map(|place| &mut self.flights[place]) {
            self.awaited[flight.load] -= u32::from(std::mem::take(&mut flight.is_awaited));
        }
    }

    /// Removes just this flight.
    pub fn remove(&mut self, id: FlightId) {
        if let Some(flight) = self.find(id).and_then(|place| self.flights.remove(place)) {
            self.forget(flight);
        }
    }

    /// Removes a flight and all earlier ones, and returns how many there were.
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
        self.sizes[flight.load] -= flight.size;
        self.awaited[flight.load] -= u32::from(flight.is_awaited);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_frees_the_room_of_all_earlier_flights() {
        let mut flights = Flights::default();
        let ids = [1, 2, 4, 8].map(|bytes| flights.add(Size::both(bytes), Load::Requests));
        flights.remove(ids[1]);
        assert_eq!(flights.size(Load::Requests), Size::both(13));
        assert_eq!((flights.remove_through(ids[2]), flights.size(Load::Requests)), (2, Size::both(8)));
        assert_eq!(flights.resize(ids[0], Size::both(100)), None);
    }

    #[test]
    fn a_flight_keeps_its_room_when_its_qp_stops() {
        let mut flights = Flights::default();
        let id = flights.add(Size::both(5), Load::Responses);
        flights.disown(id);
        assert_eq!(
            (flights.size(Load::Responses), flights.is_awaited(Load::Responses)),
            (Size::both(5), false)
        );
    }
}
