//! Shared receive queues and XRC domains.

use std::sync::Arc;

use super::{Context, Cq, Pd, Qpn, RecvWr, SrqAttr};
use crate::Result;
use rxe_core::history::CqId;
use rxe_core::inspect::Queue;
use urxe_runtime::driver::Ticket;
use urxe_runtime::observe::recorder::{note_receive, note_refusal};
use urxe_runtime::os::SourceId;

/// A receive queue that several QPs take from.
#[derive(Clone)]
pub struct Srq(Arc<Inner>);

struct Inner {
    core: Arc<rxe_core::Srq>,
    pd: Pd,
    /// For an XRC SRQ: its domain, its number there, and its CQ.
    xrc: Option<(Xrcd, u32, Cq)>,
    source: SourceId,
    /// The id that `urxe stat` shows.
    id: u32,
    _ticket: Ticket,
}

/// An XRC domain: its receiving QPs deliver to any of its SRQs. It belongs to one process.
#[derive(Clone)]
pub struct Xrcd {
    pub(super) core: Arc<rxe_core::Xrcd>,
    pub(super) context: Context,
}

impl Context {
    /// Makes an XRC domain.
    pub fn create_xrcd(&self) -> Result<Xrcd> {
        Ok(Xrcd { core: self.engine()?.adapter.create_xrcd(), context: self.clone() })
    }
}

impl Pd {
    /// Makes an SRQ, with its limit off. `tag` comes back in its events.
    pub fn create_srq(&self, attr: SrqAttr, tag: u64) -> Result<Srq> {
        self.new_srq(attr, None, tag)
    }

    /// Makes an SRQ in an XRC domain, whose receives complete on `cq`.
    pub fn create_xrc_srq(&self, attr: SrqAttr, xrcd: &Xrcd, cq: &Cq, tag: u64) -> Result<Srq> {
        self.context().ensure_same(&xrcd.context, "XRC domain")?;
        self.new_srq(attr, Some((xrcd, cq)), tag)
    }

    fn new_srq(&self, attr: SrqAttr, xrc: Option<(&Xrcd, &Cq)>, tag: u64) -> Result<Srq> {
        let (context, source) = (self.context(), SourceId::unique());
        let ticket = context.present()?.quotas.srqs.take(1)?;
        let cq = xrc.map(|(_, cq)| cq.core_for(context)).transpose()?;
        let core = context.engine()?.adapter.create_srq(
            self.id(),
            attr,
            cq,
            context.recording_event_handler(source, tag, CqId::default()),
        )?;
        let id = context.engine()?.census.srqs.add(&core) as u32;
        let xrc = xrc.map(|(xrcd, cq)| (xrcd.clone(), xrcd.core.add(&core), cq.clone()));
        Ok(Srq(Arc::new(Inner { core, pd: self.clone(), xrc, source, id, _ticket: ticket })))
    }
}

impl Srq {
    /// Adds a receive.
    #[inline]
    pub fn post(&self, wr: RecvWr<'_>) -> Result<()> {
        let core = self.core()?;
        note_receive(Qpn::default(), self.0.id, wr);
        core.post(wr).inspect_err(|error| note_refusal(Qpn::default(), wr.wr_id, Queue::Recv, error))
    }

    /// Returns the SRQ's size and limit.
    pub fn query(&self) -> Result<SrqAttr> {
        Ok(self.core()?.attr())
    }

    /// Resizes the SRQ, sets its limit, or both. On an error nothing has changed.
    pub fn modify(&self, max_wr: Option<u32>, limit: Option<u32>) -> Result<()> {
        self.core()?.modify(max_wr, limit, self.0.pd.context().limits())
    }

    /// Returns the number by which senders name the SRQ, if it is in an XRC domain.
    pub fn number(&self) -> Option<u32> {
        self.0.xrc.as_ref().map(|&(_, number, _)| number)
    }

    fn core(&self) -> Result<&rxe_core::Srq> {
        self.0.pd.context().engine().map(|_| &*self.0.core)
    }

    /// Returns the core SRQ for use by a QP of `context`. Fails if that is on another device.
    pub(super) fn core_for(&self, context: &Context) -> Result<Arc<rxe_core::Srq>> {
        context.ensure_same(self.0.pd.context(), "SRQ").map(|()| self.0.core.clone())
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if let Ok(engine) = self.pd.context().engine() {
            engine.adapter.destroy_srq(&self.core);
            if let Some((xrcd, number, _)) = &self.xrc {
                xrcd.core.remove(*number);
            }
            self.pd.context().withdraw_events(self.source);
        }
    }
}
