//! Remembers the CQ tickets of a work queue's completions, so that removing them needs no search.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use urxe_cq::Ticket;

use super::Cq;
use crate::WeakMap;

/// Ranges of tickets for each CQ.
#[derive(Default)]
pub(crate) struct Tickets(WeakMap<usize, Cq, VecDeque<Range<Ticket>>>);

impl Tickets {
    /// Adds `tickets`, and forgets those before `oldest`.
    #[inline]
    pub fn note(&mut self, cq: &Arc<Cq>, tickets: Range<Ticket>, oldest: Ticket) {
        if tickets.is_empty() {
            return;
        }
        let (_, runs) = self.0.get_or_insert(Arc::as_ptr(cq).addr(), || cq.clone());
        while runs.pop_front_if(|run| run.end <= oldest).is_some() {}
        runs.push_back(tickets);
    }

    /// Passes each CQ's tickets to `remove`, and returns the sum of its results.
    pub fn take_back(&mut self, remove: fn(&Cq, &mut dyn Iterator<Item = Ticket>) -> usize) -> u64 {
        let cqs = std::mem::take(&mut self.0);
        cqs.iter().map(|(_, cq, runs)| remove(&cq, &mut runs.iter().cloned().flatten()) as u64).sum()
    }
}
