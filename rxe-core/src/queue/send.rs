//! The send queue.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::Slots;
use super::fifo::{Fifo, Span};
use crate::{Operation, Payload, SendFlags, SendWr, Sge, Status, Target};

/// A posted send work request.
pub(crate) struct SendWqe {
    pub wr_id: u64,
    pub operation: Operation,
    pub flags: SendFlags,
    pub target: Target,
    pub length: u32,
    /// Its PSNs, extended to 64 bits so that they never wrap.
    pub psns: Range<u64>,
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
pub(crate) struct SendQueue {
    pub wqes: VecDeque<SendWqe>,
    pub slots: Arc<Slots>,
    sges: Fifo<Sge>,
    inline: Fifo<u8>,
}

impl SendQueue {
    #[inline]
    pub fn push(&mut self, wr: SendWr<'_>, length: u32, psns: Range<u64>) {
        let SendWr { wr_id, operation, payload, flags, target } = wr;
        let stored = match payload {
            Payload::Sges(sges) => Stored::Sges(self.sges.store(sges)),
            Payload::Inline(bytes) => Stored::Inline(self.inline.store(bytes)),
        };
        self.slots.take();
        self.wqes.push_back(SendWqe { wr_id, operation, flags, target, length, psns, error: None, stored });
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

    pub fn data(&self, wqe: &SendWqe) -> Payload<'_> {
        match wqe.stored {
            Stored::Sges(span) => Payload::Sges(self.sges.get(span)),
            Stored::Inline(span) => Payload::Inline(self.inline.get(span)),
        }
    }

    /// Its scatter/gather list, which is empty if it is inline.
    pub fn sges(&self, wqe: &SendWqe) -> &[Sge] {
        match self.data(wqe) {
            Payload::Sges(sges) => sges,
            Payload::Inline(_) => &[],
        }
    }
}
