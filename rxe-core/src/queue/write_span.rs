//! Decides which RDMA WRITEs may be split into one WRITE Only message for each packet.
//!
//! A First packet is longer than the rest and so ends a GSO send, while WRITE Only packets all have one size.
//! But the peer then checks bounds packet by packet, and a WRITE that it refuses must place no byte. So a
//! WRITE is split only if it lies within the span of earlier unfinished WRITEs with the same key. A region
//! has no holes, so if it were out of bounds, one of those would fail the QP first. A finished WRITE proves
//! nothing: the peer may have changed the key's bounds since.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::ops::Range;

use crate::{RemoteAddress, Rkey};

/// In a longer WRITE, one more GSO send costs less than a RETH in every packet.
const LONGEST: u32 = 256 << 10;

#[derive(Default)]
pub(super) struct WriteSpan {
    rkey: Rkey,
    lowest_start: SlidingMax<Reverse<u64>>,
    highest_end: SlidingMax<u64>,
}

impl WriteSpan {
    /// Adds a WRITE after the unfinished `requests`, and returns true if it may be split.
    #[inline]
    pub fn add(
        &mut self,
        RemoteAddress { addr, rkey }: RemoteAddress,
        length: u32,
        requests: Range<u64>,
    ) -> bool {
        let Some(end) = addr.checked_add(length.into()) else { return false };
        let first =
            if std::mem::replace(&mut self.rkey, rkey) == rkey { requests.start } else { requests.end };
        let starts_within = self.lowest_start.add(Reverse(addr), first..requests.end);
        let ends_within = self.highest_end.add(end, first..requests.end);
        // At an unaligned address, an aligned word could be split between two of the messages.
        starts_within && ends_within && length <= LONGEST && addr.is_multiple_of(8)
    }
}

/// A sliding-window maximum over requests. It keeps each value that no later one equals or exceeds, with its
/// request's number.
#[derive(Default)]
struct SlidingMax<T>(VecDeque<(u64, T)>);

impl<T: Ord> SlidingMax<T> {
    /// Adds the value of the request that follows `requests`. Returns true if one of their values is at least
    /// as great.
    #[inline]
    fn add(&mut self, value: T, requests: Range<u64>) -> bool {
        while self.0.pop_front_if(|(number, _)| *number < requests.start).is_some() {}
        let is_within = self.0.front().is_some_and(|(_, greatest)| value <= *greatest);
        while self.0.pop_back_if(|(_, other)| *other <= value).is_some() {}
        self.0.push_back((requests.end, value));
        is_within
    }
}

#[test]
fn only_unfinished_writes_with_the_same_key_vouch_for_bounds() {
    let mut span = WriteSpan::default();
    let mut add =
        |addr, length, key, requests| span.add(RemoteAddress { addr, rkey: Rkey(key) }, length, requests);
    assert!(!add(0, 3000, 1, 0..0));
    assert!(add(0, 2048, 1, 0..1));
    assert!(!add(0, 3000, 1, 1..2), "the first has finished");
    assert!(add(8, 2992, 1, 1..3));
    assert!(!add(0, 2048, 1, 3..4), "only the one from 8 on is unfinished");
    assert!(!add(8, 2000, 2, 3..5));
}
