//! Splits a READ into pieces that are requested separately.
//!
//! Nothing acknowledges a response, so the requester keeps responses within its window and its pace by how it
//! requests them. A *piece* is the PSNs that one request packet asks for. An atomic is one piece.

use std::collections::VecDeque;
use std::ops::Range;

use super::QpContext;
use super::requester::{Progress, Turn};
use crate::queue::{SendQueue, SendWqe};

struct Piece {
    psns: Range<u64>,
    /// The number of the piece's work request. `ordinal` counts the READs and atomics before that.
    request: u64,
    ordinal: u64,
}

/// The pieces that await responses.
#[derive(Default)]
pub(super) struct ReadPieces {
    pieces: VecDeque<Piece>,
    executed: u64,
    /// True if the peer is urxe, which keeps no state for a READ. Pieces then use no responder slots, and any
    /// part of one can be requested again.
    is_selective: bool,
}

impl ReadPieces {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    #[inline]
    pub fn follow(&mut self, progress: &Progress) {
        (self.executed, self.is_selective) = (progress.executed, progress.is_selective);
        while self.pieces.pop_front_if(|piece| piece.psns.end <= progress.unacked).is_some() {}
    }

    /// Returns the first piece that contains or follows `psn`.
    #[inline]
    pub fn first_from(&self, psn: u64) -> Option<&Range<u64>> {
        let place = match self.pieces.front()? {
            first if first.psns.end > psn => 0,
            _ => self.pieces.partition_point(|piece| piece.psns.end <= psn),
        };
        self.pieces.get(place).map(|piece| &piece.psns)
    }

    /// Returns true if another piece of the request `number` may be requested now.
    #[inline]
    pub fn has_slot(&self, number: u64, qp: &QpContext, sq: &SendQueue) -> bool {
        if !self.is_selective {
            return self.pieces.len() < sq.read_slots(number, qp.attr.max_rd_atomic);
        }
        self.pieces
            .front()
            .is_none_or(|first| self.ordinal(number) - first.ordinal < qp.attr.max_rd_atomic.max(1).into())
    }

    fn ordinal(&self, number: u64) -> u64 {
        self.pieces.back().map_or(0, |last| last.ordinal + u64::from(last.request != number))
    }

    /// Adds the piece of a request that begins at `start`, and returns its end.
    pub fn add(
        &mut self,
        (number, wqe): (u64, &SendWqe),
        start: u64,
        turn: Turn,
        qp: &QpContext,
        sq: &SendQueue,
    ) -> u64 {
        let (rest, mut most) = (wqe.psns.end - start, turn.size.in_packets(wqe.packet));
        // With few responder slots, only larger pieces can fill the window. A one-packet probe turn stays
        // small.
        if !self.is_selective && most > 1 {
            most = most.max(
                turn.window.in_packets(wqe.packet) / sq.read_slots(number, qp.attr.max_rd_atomic) as u64,
            );
        }
        let count = if rest > most * 3 / 2 { most } else { rest };
        self.pieces.push_back(Piece {
            psns: start..start + count,
            request: number,
            ordinal: self.ordinal(number),
        });
        start + count
    }

    /// Returns the responses to request again in order to get the first of `wanted`. The request stays within
    /// its piece, so that the responder sees it as wholly new or wholly a duplicate.
    pub fn again(&self, wanted: Range<u64>, unacked: u64) -> Range<u64> {
        let Some(piece) = self.first_from(wanted.start) else { return wanted };
        match self.is_selective {
            true if piece.start < wanted.start || piece.end <= self.executed => {
                wanted.start..wanted.end.min(piece.end)
            }
            // Start as early as may be needed: once kernel rxe has repeated a READ from some offset, it
            // ignores requests for an earlier one.
            _ => piece.start.max(unacked)..piece.end,
        }
    }
}
