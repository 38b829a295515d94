//! Tracks, for strict mode, how many READs and atomics a program has in flight on one QP.
//!
//! A software responder answers each at once, so it cannot observe that number. The requester announces it in
//! a [`Ping`](crate::Ping) whenever it reaches a new maximum.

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
    /// Records a post. The program has seen no completion for the `unpolled` requests before `wr`, so on a
    /// card they could all be in flight, however soon they finish here.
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

    /// Returns the depth if it is a new maximum. A depth of 1 is not announced, since a responder that allows
    /// none refuses the first request anyway.
    pub fn take_news(&mut self) -> Option<u8> {
        (self.highest > self.announced.max(1)).then(|| {
            self.announced = self.highest;
            self.highest
        })
    }
}
