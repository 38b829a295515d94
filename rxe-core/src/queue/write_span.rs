//! Which RDMA WRITEs may go as one WRITE Only for each packet.
//!
//! A First packet is longer than the rest and so ends a GSO send, while WRITE Only packets are all
//! alike. But the peer then checks bounds packet by packet, and a WRITE that it refuses must place no
//! byte. So a WRITE is split only within the span of unfinished WRITEs ahead of it that have the same
//! key. A region has no holes, so if it were out of bounds, one of those would fail the QP first.

use std::ops::Range;

use crate::{RemoteAddress, Rkey};

/// In a longer WRITE, one more GSO send costs less than a RETH in every packet.
const LONGEST: u32 = 256 << 10;

#[derive(Default)]
pub(super) struct WriteSpan {
    rkey: Rkey,
    span: Range<u64>,
    /// The number of the request behind the latest of those WRITEs.
    end: u64,
}

impl WriteSpan {
    /// Adds a WRITE behind the unfinished `requests`, and gives whether it may be split.
    #[inline]
    pub fn add(
        &mut self,
        RemoteAddress { addr, rkey }: RemoteAddress,
        length: u32,
        requests: Range<u64>,
    ) -> bool {
        let Some(end) = addr.checked_add(length.into()) else { return false };
        // Once they have all finished, the peer may give the key other bounds.
        let continues = rkey == self.rkey && requests.start < self.end;
        let is_within = continues && self.span.start <= addr && end <= self.span.end;
        let span = if continues { self.span.start.min(addr)..self.span.end.max(end) } else { addr..end };
        *self = Self { rkey, span, end: requests.end + 1 };
        // At any other address, an aligned word could lie across two of the parts.
        is_within && length <= LONGEST && addr.is_multiple_of(8)
    }
}
