//! How many READs and atomics a program has in flight on one QP.
//!
//! A responder in software answers each at once, so it cannot see that. The requester tells it, in a
//! [`Ping`](crate::Ping), whenever the number is higher than before.

use std::collections::VecDeque;

use crate::{SendFlags, SendWr};

#[derive(Default)]
pub(crate) struct ReadDepth {
    posted: u64,
    /// The numbers of the latest READs and atomics, counted over all requests.
    reads: VecDeque<u64>,
    highest: u8,
    announced: u8,
}

impl ReadDepth {
    /// The program has seen no completion for the latest `unpolled` requests before `wr`. On a card
    /// they may all be in flight, however soon they end here.
    pub fn posted(&mut self, wr: &SendWr<'_>, unpolled: u32, max_rd_atomic: u8) {
        let is_fenced = wr.flags.contains(SendFlags::FENCE);
        let oldest = self.posted.saturating_sub(if is_fenced { 0 } else { unpolled.into() });
        self.reads.extend(wr.operation.wants_response().then_some(self.posted));
        self.posted += 1;
        while self.reads.front().is_some_and(|&read| read < oldest) || self.reads.len() > max_rd_atomic.into()
        {
            self.reads.pop_front();
        }
        self.highest = self.highest.max(self.reads.len() as u8);
    }

    /// The depth, if the peer has yet to hear of it. A responder that allows none refuses the first.
    pub fn take_news(&mut self) -> Option<u8> {
        (self.highest > self.announced.max(1)).then(|| {
            self.announced = self.highest;
            self.highest
        })
    }
}
