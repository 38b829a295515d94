//! The receive queue, of one QP or of an SRQ.

use std::collections::VecDeque;
use std::sync::Arc;

use super::fifo::{Fifo, Span};
use super::{RecvLoans, Slots};
use crate::allocation::MakeRoom;
use crate::memory::Loan;
use crate::operands::total_length;
use crate::{Error, RecvWr, Result, Sge, ensure};

/// A receive that a responder has taken. Its buffers are in the responder's [`Taken`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct RecvWqe {
    pub wr_id: u64,
    pub capacity: u32,
}

/// The buffers of the receive that a responder has taken.
#[derive(Default)]
pub(crate) struct Taken {
    pub sges: Vec<Sge>,
    pub loan: Option<Loan>,
}

/// The receives that no message has taken yet, oldest first.
pub(crate) struct RecvQueue {
    wqes: VecDeque<(u64, Span)>,
    sges: Fifo<Sge>,
    pub slots: Arc<Slots>,
    pub max_wr: u32,
    pub max_sge: u32,
    loans: Option<Box<RecvLoans>>,
}

impl RecvQueue {
    pub fn new(max_wr: u32, max_sge: u32, loans: Option<Box<RecvLoans>>) -> Self {
        Self { wqes: VecDeque::new(), sges: Fifo::default(), slots: Arc::default(), max_wr, max_sge, loans }
    }

    pub fn len(&self) -> u32 {
        self.wqes.len() as u32
    }

    pub fn push(&mut self, wr: RecvWr<'_>) -> Result<()> {
        let (count, most) = (wr.sges.len(), self.max_sge);
        ensure!(
            count <= most as usize,
            EINVAL,
            "receive {} has {count} SGEs, and max_recv_sge is {most}",
            wr.wr_id
        );
        if self.slots.used() >= self.max_wr {
            return Err(Error::queue_full("the receive queue is full; poll its CQ"));
        }
        self.wqes.make_room(1)?;
        self.sges.make_room(count)?;
        if let Some(loans) = &mut self.loans {
            loans.posted(wr);
        }
        self.slots.take();
        self.wqes.push_back((wr.wr_id, self.sges.store(wr.sges)));
        Ok(())
    }

    /// Returns the `wr_id` of the oldest receive whose scatter list `matches`.
    pub fn find(&self, matches: impl Fn(&[Sge]) -> bool) -> Option<u64> {
        self.wqes.iter().find(|&&(_, span)| matches(self.sges.get(span))).map(|&(wr_id, _)| wr_id)
    }

    /// Removes the oldest receive, which keeps its slot, and puts its buffers in `taken`.
    pub fn pop(&mut self, taken: &mut Taken) -> Option<RecvWqe> {
        let (wr_id, span) = self.wqes.pop_front()?;
        if let Some(loans) = &mut self.loans {
            taken.loan = loans.take_oldest();
        }
        let sges = &mut taken.sges;
        sges.clear();
        match self.sges.get(span) {
            [one] => sges.push(*one),
            several => sges.extend(several),
        }
        self.sges.free(span);
        Some(RecvWqe { wr_id, capacity: total_length(sges).try_into().unwrap_or(u32::MAX) })
    }
}
