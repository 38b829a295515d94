//! The send queue.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::Slots;
use super::fifo::{Fifo, Span};
use crate::{Operation, Payload, SendFlags, SendWr, Sge, Status, Target};

/// A posted send work request.
pub struct SendWqe {
    pub wr_id: u64,
    pub operation: Operation,
    pub flags: SendFlags,
    pub target: Target,
    pub length: u32,
    /// Its PSNs, extended to 64 bits so that they never wrap.
    pub psns: Range<u64>,
    /// What each of its packets takes of the window.
    pub packet_cost: u32,
    /// The sum of that for all packets of earlier requests.
    cost_before: u64,
    /// An error that is reported once all before it have completed.
    pub error: Option<Status>,
    stored: Stored,
}

#[derive(Clone, Copy)]
enum Stored {
    Sges(Span),
    Inline(Span),
}

/// The requests that have not finished, oldest first.
#[derive(Default)]
pub struct SendQueue {
    pub wqes: VecDeque<SendWqe>,
    pub slots: Arc<Slots>,
    total_cost: u64,
    sges: Fifo<Sge>,
    inline: Fifo<u8>,
}

impl SendQueue {
    #[inline]
    pub fn push(&mut self, wr: SendWr<'_>, length: u32, psns: Range<u64>, packet_cost: u32) {
        let SendWr { wr_id, operation, payload, flags, target } = wr;
        let stored = match payload {
            Payload::Sges(sges) => Stored::Sges(self.sges.store(sges)),
            Payload::Inline(bytes) => Stored::Inline(self.inline.store(bytes)),
        };
        self.slots.take();
        let cost_before = self.total_cost;
        self.total_cost += (psns.end - psns.start) * u64::from(packet_cost);
        self.wqes.push_back(SendWqe {
            wr_id,
            operation,
            flags,
            target,
            length,
            psns,
            packet_cost,
            cost_before,
            error: None,
            stored,
        });
    }

    /// The cost of all packets before `psn`, which is in the request at `index` or ends the queue.
    #[inline]
    pub fn cost_before(&self, index: usize, psn: u64) -> u64 {
        self.wqes.get(index).map_or(self.total_cost, |wqe| {
            wqe.cost_before + psn.saturating_sub(wqe.psns.start) * u64::from(wqe.packet_cost)
        })
    }

    /// Takes out the oldest request, which still has its slot.
    #[inline]
    pub fn pop(&mut self) -> Option<SendWqe> {
        let wqe = self.wqes.pop_front()?;
        match wqe.stored {
            Stored::Sges(span) => self.sges.free(span),
            Stored::Inline(span) => self.inline.free(span),
        }
        Some(wqe)
    }

    #[inline]
    pub fn data(&self, wqe: &SendWqe) -> Payload<'_> {
        match wqe.stored {
            Stored::Sges(span) => Payload::Sges(self.sges.get(span)),
            Stored::Inline(span) => Payload::Inline(self.inline.get(span)),
        }
    }

    /// Its scatter/gather list, which is empty if it is inline.
    #[inline]
    pub fn sges(&self, wqe: &SendWqe) -> &[Sge] {
        match self.data(wqe) {
            Payload::Sges(sges) => sges,
            Payload::Inline(_) => &[],
        }
    }
}
