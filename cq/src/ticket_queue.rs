//! A FIFO queue from which any entry can also be removed, in logarithmic time.

use std::collections::VecDeque;

/// Identifies an entry while it is in its queue. Later entries have higher tickets.
pub type Ticket = u64;

pub struct TicketQueue<T> {
    /// A removed entry leaves a hole. Holes are compacted once they outnumber the entries.
    places: VecDeque<(Ticket, Option<T>)>,
    len: usize,
}

impl<T> Default for TicketQueue<T> {
    fn default() -> Self {
        Self { places: VecDeque::new(), len: 0 }
    }
}

impl<T> TicketQueue<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns a lower bound on the tickets of all entries.
    pub fn front(&self) -> Option<Ticket> {
        self.places.front().map(|(ticket, _)| *ticket)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.places.iter().flat_map(|(_, entry)| entry)
    }

    pub fn push(&mut self, ticket: Ticket, entry: T) {
        self.places.push_back((ticket, Some(entry)));
        self.len += 1;
    }

    pub fn pop(&mut self) -> Option<(Ticket, T)> {
        loop {
            if let (ticket, Some(entry)) = self.places.pop_front()? {
                self.len -= 1;
                return Some((ticket, entry));
            }
        }
    }

    pub fn remove(&mut self, ticket: Ticket) -> Option<T> {
        let place = self.places.binary_search_by_key(&ticket, |(ticket, _)| *ticket).ok()?;
        let entry = self.places[place].1.take()?;
        self.len -= 1;
        if self.places.len() > 2 * self.len {
            self.places.retain(|(_, entry)| entry.is_some());
        }
        Some(entry)
    }

    pub fn shrink_to(&mut self, capacity: usize) {
        self.places.shrink_to(capacity);
    }
}
