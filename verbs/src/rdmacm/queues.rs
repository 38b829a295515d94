//! The QP and SRQ of an id, and the CQs that are created for them if the program supplies none.

use std::ptr;

use urxe::verbs::{self, QpChange, QpState, QpType};

use super::id::{CmId, IdPointer};
use super::{created, devices, succeeded};
use crate::boundary::{MinusOne, Required, Result, ensure, has};
use crate::cq::{ibv_create_comp_channel, ibv_create_cq, ibv_destroy_comp_channel, ibv_destroy_cq};
use crate::handle::Handle;
use crate::qp::Qp;
use crate::qp_create::{ibv_create_qp_ex, ibv_destroy_qp};
use crate::srq::{ibv_create_srq_ex, ibv_destroy_srq};
use crate::sys::*;

/// The first of the two that is not null.
fn either<T>(first: *mut T, second: *mut T) -> *mut T {
    if first.is_null() { second } else { first }
}

/// Returns `member` if its bit is set in `comp_mask`, and null otherwise.
fn given<T>(comp_mask: u32, bit: u32, member: *mut T) -> *mut T {
    if has(comp_mask)(bit) { member } else { ptr::null_mut() }
}

impl CmId {
    /// Calls `work` with the QP in `id->qp`, which the program may have set or destroyed by itself.
    pub fn with_qp<T>(&self, work: impl FnOnce(Option<&verbs::Qp>) -> Result<T>) -> Result<T> {
        let qp = Handle::<Qp>::from_c(member!(self.public, id.qp)).share().ok();
        let outcome = work(qp.as_ref().map(|qp| &*qp.qp));
        if let Some(qp) = qp {
            member!(qp.public, qp_base.state = qp.qp.query()?.state as u32);
        }
        outcome
    }

    pub fn fail_qp(&self) {
        // This fails only for a QP in the reset state, which has nothing to flush.
        let _ = self.with_qp(|qp| Ok(qp.map(|qp| qp.modify(&QpChange::to(QpState::Error)))));
    }

    fn is_xrc_receiver(&self) -> bool {
        member!(self.public, id.qp_type) == QpType::XrcRecv as u32
    }

    fn xrcd(&self, given: *mut ibv_xrcd) -> Result<*mut ibv_xrcd> {
        if given.is_null() { devices::xrcd(self.id.context().required()?) } else { Ok(given) }
    }

    /// Returns the id's CQ and channel for one direction, creating both if they are needed and missing.
    fn own_cq(
        &self,
        entries: u32,
        own: (*mut ibv_cq, *mut ibv_comp_channel),
    ) -> Result<(*mut ibv_cq, *mut ibv_comp_channel)> {
        if entries == 0 || !own.0.is_null() {
            return Ok(own);
        }
        let context = Handle::from_c(member!(self.public, id.verbs));
        let channel = created(ibv_create_comp_channel(context))?;
        let cq = created(ibv_create_cq(context, entries, self.as_c().0.cast(), channel, 0));
        Ok((cq.inspect_err(|_| _ = ibv_destroy_comp_channel(Handle::from_c(channel)))?, channel))
    }

    fn create_cqs(&self, send_entries: u32, recv_entries: u32) -> Result<()> {
        let public = member!(self.public, id);
        let (cq, channel) = self.own_cq(recv_entries, (public.recv_cq, public.recv_cq_channel))?;
        member!(self.public, id.recv_cq = cq);
        member!(self.public, id.recv_cq_channel = channel);
        let (cq, channel) = self.own_cq(send_entries, (public.send_cq, public.send_cq_channel))?;
        member!(self.public, id.send_cq = cq);
        member!(self.public, id.send_cq_channel = channel);
        Ok(())
    }

    /// Destroys the id's CQs and channels. rsockets store one CQ and channel in both directions' fields, and
    /// rely on this to destroy each once.
    fn destroy_cqs(&self) {
        let public = member!(self.public, id);
        if self.is_xrc_receiver() && !public.srq.is_null() {
            return;
        }
        for cq in distinct(public.recv_cq, public.send_cq) {
            ibv_destroy_cq(Handle::from_c(cq));
        }
        for channel in distinct(public.recv_cq_channel, public.send_cq_channel) {
            ibv_destroy_comp_channel(Handle::from_c(channel));
        }
        member!(self.public, id.recv_cq = ptr::null_mut());
        member!(self.public, id.send_cq = ptr::null_mut());
        member!(self.public, id.recv_cq_channel = ptr::null_mut());
        member!(self.public, id.send_cq_channel = ptr::null_mut());
    }

    fn create_qp(&self, init: &mut ibv_qp_init_attr_ex) -> Result<()> {
        let wanted = |cq: *mut ibv_cq, entries| if cq.is_null() { entries } else { 0 };
        let ibv_qp_init_attr_ex { send_cq, recv_cq, srq, cap, .. } = *init;
        self.create_cqs(wanted(send_cq, cap.max_send_wr), wanted(recv_cq, cap.max_recv_wr))?;
        let public = member!(self.public, id);
        (init.send_cq, init.recv_cq) = (either(send_cq, public.send_cq), either(recv_cq, public.recv_cq));
        init.srq = either(srq, public.srq);
        init.pd = either(given(init.comp_mask, IBV_QP_INIT_ATTR_PD, init.pd), public.pd);
        init.comp_mask |= IBV_QP_INIT_ATTR_PD;
        if self.is_xrc_receiver() {
            init.xrcd = self.xrcd(given(init.comp_mask, IBV_QP_INIT_ATTR_XRCD, init.xrcd))?;
            init.comp_mask |= IBV_QP_INIT_ATTR_XRCD;
        }
        let qp = created(ibv_create_qp_ex(Handle::from_c(public.verbs), Some(init)))?;
        member!(self.public, id.qp = qp);
        self.with_qp(|qp| Ok(self.id.init_qp(qp.required()?)?))?;
        member!(self.public, id.pd = init.pd);
        Ok(())
    }

    fn create_srq(&self, init: &mut ibv_srq_init_attr_ex) -> Result<()> {
        let public = member!(self.public, id);
        init.pd = either(given(init.comp_mask, IBV_SRQ_INIT_ATTR_PD, init.pd), public.pd);
        init.comp_mask |= IBV_SRQ_INIT_ATTR_PD;
        if init.srq_type == IBV_SRQT_XRC {
            init.xrcd = self.xrcd(given(init.comp_mask, IBV_SRQ_INIT_ATTR_XRCD, init.xrcd))?;
            if given(init.comp_mask, IBV_SRQ_INIT_ATTR_CQ, init.cq).is_null() {
                self.create_cqs(0, init.attr.max_wr)?;
                init.cq = member!(self.public, id.recv_cq);
            }
            init.comp_mask |= IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
        }
        member!(self.public, id.srq = created(ibv_create_srq_ex(Handle::from_c(public.verbs), Some(init)))?);
        Ok(())
    }
}

fn distinct<T>(first: *mut T, second: *mut T) -> impl Iterator<Item = *mut T> {
    [first].into_iter().chain((second != first).then_some(second)).filter(|pointer| !pointer.is_null())
}

exports! {
    fn rdma_create_qp_ex(id: IdPointer, init: Option<&mut ibv_qp_init_attr_ex>) -> MinusOne {
        let public = member!(id.get()?.public, id);
        ensure(!public.verbs.is_null(), "the id has no device yet: bind or resolve an address first")?;
        ensure(public.qp.is_null(), "the id has a QP already")?;
        id.get()?.create_qp(init.required()?).inspect_err(|_| rdma_destroy_qp(id))
    }

    fn rdma_create_qp(id: IdPointer, pd: *mut ibv_pd, init: Option<&mut ibv_qp_init_attr>) -> MinusOne {
        let init = init.required()?;
        let mut extended = ibv_qp_init_attr_ex { comp_mask: IBV_QP_INIT_ATTR_PD, pd, ..Default::default() };
        (extended.qp_context, extended.qp_type, extended.sq_sig_all) = (init.qp_context, init.qp_type, init.sq_sig_all);
        (extended.send_cq, extended.recv_cq, extended.srq, extended.cap) = (init.send_cq, init.recv_cq, init.srq, init.cap);
        succeeded(rdma_create_qp_ex(id, Some(&mut extended)).0)?;
        (init.send_cq, init.recv_cq, init.srq, init.cap) = (extended.send_cq, extended.recv_cq, extended.srq, extended.cap);
        Ok(())
    }

    fn rdma_destroy_qp(id: IdPointer) -> () {
        let id = id.get()?;
        let qp = member!(id.public, id.qp);
        member!(id.public, id.qp = ptr::null_mut());
        if !qp.is_null() {
            ibv_destroy_qp(Handle::from_c(qp));
        }
        id.destroy_cqs();
        Ok(())
    }

    fn rdma_create_srq_ex(id: IdPointer, init: Option<&mut ibv_srq_init_attr_ex>) -> MinusOne {
        let (id, init) = (id.get()?, init.required()?);
        ensure(has(init.comp_mask)(IBV_SRQ_INIT_ATTR_TYPE), "comp_mask must give the type")?;
        id.create_srq(init).inspect_err(|_| id.destroy_cqs())
    }

    fn rdma_create_srq(id: IdPointer, pd: *mut ibv_pd, init: Option<&ibv_srq_init_attr>) -> MinusOne {
        let &ibv_srq_init_attr { srq_context, attr } = init.required()?;
        let srq_type = if id.get()?.is_xrc_receiver() { IBV_SRQT_XRC } else { IBV_SRQT_BASIC };
        let comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD;
        let mut extended = ibv_srq_init_attr_ex { srq_context, attr, comp_mask, srq_type, pd, ..Default::default() };
        succeeded(rdma_create_srq_ex(id, Some(&mut extended)).0)
    }

    fn rdma_destroy_srq(id: IdPointer) -> () {
        let id = id.get()?;
        ibv_destroy_srq(Handle::from_c(member!(id.public, id.srq)));
        member!(id.public, id.srq = ptr::null_mut());
        id.destroy_cqs();
        Ok(())
    }
}
