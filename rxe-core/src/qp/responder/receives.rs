//! Where a responder's receives come from, and the one that a message is filling.

use std::sync::Arc;

use crate::memory::PdId;
use crate::queue::{Finished, WorkQueue};
use crate::queue::{Receipt, RecvQueue, RecvWqe, Returned, Taken, begin_filling};
use crate::{Completion, CompletionKind, Instant, Qpn, Sge, Srq, Status, Xrcd};

pub(in crate::qp) enum ReceiveSource {
    None,
    Own(RecvQueue),
    Shared(Arc<Srq>),
    Xrc(Arc<Xrcd>),
}

pub(in crate::qp) struct Receives {
    pub source: ReceiveSource,
    /// The receive in use, with its SRQ on XRC. Its buffers are in `taken`.
    current: Option<(RecvWqe, Option<Arc<Srq>>)>,
    taken: Taken,
}

impl Receives {
    pub fn new(source: ReceiveSource) -> Self {
        Self { source, current: None, taken: Taken::default() }
    }

    pub fn is_shared(&self) -> bool {
        matches!(self.source, ReceiveSource::Shared(_) | ReceiveSource::Xrc(_))
    }

    /// Returns the receive in use, or else takes the next one, with the PD of its SRQ if it has one.
    #[inline]
    pub(super) fn take(&mut self, xrc_srq: Option<Arc<Srq>>) -> Option<(RecvWqe, Option<PdId>)> {
        if self.current.is_none() {
            let wqe = match &mut self.source {
                ReceiveSource::Own(queue) => queue.pop(&mut self.taken),
                ReceiveSource::Shared(srq) => srq.pop(&mut self.taken),
                ReceiveSource::Xrc(_) | ReceiveSource::None => xrc_srq.as_ref()?.pop(&mut self.taken),
            };
            self.current = Some((wqe?, xrc_srq));
        }
        let (wqe, xrc_srq) = self.current.as_ref()?;
        Some((*wqe, self.srq().or(xrc_srq.as_ref()).map(|srq| srq.pd)))
    }

    #[inline]
    pub fn srq(&self) -> Option<&Arc<Srq>> {
        if let ReceiveSource::Shared(srq) = &self.source { Some(srq) } else { None }
    }

    /// Returns the scatter list of the receive in use.
    #[inline]
    pub(super) fn sges(&self) -> &[Sge] {
        &self.taken.sges
    }

    /// A SEND is about to fill the receive in use.
    #[inline]
    pub(super) fn begin_filling(&self, qpn: Qpn) {
        if let (Some(loan), Some((wqe, _))) = (&self.taken.loan, &self.current) {
            begin_filling(loan, qpn, wqe.wr_id);
        }
    }

    /// Ends the receive in use, with the completion that `describe` returns for its `wr_id`.
    #[inline]
    pub(super) fn finish(
        &mut self,
        solicited: bool,
        describe: impl FnOnce(u64) -> Completion,
    ) -> Option<Finished> {
        let (wqe, xrc_srq) = self.current.take()?;
        let queue = xrc_srq.map_or(WorkQueue::Receive, WorkQueue::Xrc);
        let completion = describe(wqe.wr_id);
        let receipt =
            self.taken.loan.take().map(|loan| Receipt::of(Returned::receive(loan, completion.status)));
        Some(Finished { completion, solicited, queue, receipt })
    }

    pub fn fail_current(&mut self, status: Status, qpn: Qpn, now: Instant) -> Option<Finished> {
        self.finish(false, |wr_id| Completion::new(wr_id, status, CompletionKind::Receive, qpn, now))
    }

    /// Flushes the receive in use, or else the next of the QP's own queue. An SRQ keeps the rest of its own.
    pub fn flush_next(&mut self, qpn: Qpn, now: Instant) -> Option<Finished> {
        if !self.is_shared() {
            self.take(None);
        }
        self.fail_current(Status::Flushed, qpn, now)
    }

    /// Returns the `wr_id` of one of the QP's unfinished receives whose scatter list `matches`.
    pub fn find(&self, matches: impl Fn(&[Sge]) -> bool) -> Option<u64> {
        let filling = self.current.as_ref().filter(|_| matches(self.sges())).map(|(wqe, _)| wqe.wr_id);
        filling
            .or_else(|| if let ReceiveSource::Own(queue) = &self.source { queue.find(matches) } else { None })
    }
}
