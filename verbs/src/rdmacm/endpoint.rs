//! Endpoints: synchronous ids that come ready with their addresses and QP.

use std::ffi::c_int;
use std::ptr;

use super::channel::{ChannelPointer, rdma_get_cm_event};
use super::id::{CmId, IdPointer, rdma_destroy_id};
use super::queues::{rdma_create_qp, rdma_destroy_qp, rdma_destroy_srq};
use super::resolve::{rdma_bind_addr, rdma_resolve_addr, rdma_resolve_route};
use super::succeeded;
use super::sys::*;
use crate::boundary::{MinusOne, Required, Result, call, ensure};
use crate::handle::Public;
use crate::sys::*;

/// Resolving never waits, so its timeout means nothing.
const NO_TIMEOUT: c_int = 0;

fn prepare(
    id: &CmId,
    info: &rdma_addrinfo,
    pd: *mut ibv_pd,
    mut qp: Option<&mut ibv_qp_init_attr>,
) -> Result<()> {
    if let Some(qp) = &mut qp {
        qp.qp_type = info.ai_qp_type;
    }
    if info.ai_flags & RAI_PASSIVE != 0 {
        succeeded(rdma_bind_addr(id.as_c(), info.ai_src_addr).0)?;
        if !pd.is_null() {
            member!(id.public, id.pd = pd);
        }
        id.state().qp_template = qp.map(|qp| Public::new(*qp));
        return Ok(());
    }
    succeeded(rdma_resolve_addr(id.as_c(), info.ai_src_addr, info.ai_dst_addr, NO_TIMEOUT).0)?;
    succeeded(rdma_resolve_route(id.as_c(), NO_TIMEOUT).0)?;
    qp.map_or(Ok(()), |qp| succeeded(rdma_create_qp(id.as_c(), pd, Some(qp)).0))
}

/// Creates the QP of a request's new id, and moves the event to that id. Any other kind of event stays with
/// the listener.
fn take_request(listener: &CmId, event: *mut rdma_cm_event) -> Result<IdPointer> {
    member!(listener.public, id.event = event);
    // SAFETY: the event lives until it is acknowledged.
    let (kind, id) = unsafe { ((*event).event, IdPointer((*event).id)) };
    ensure(kind == RDMA_CM_EVENT_CONNECT_REQUEST, "the listener's next event is no request")?;
    // SAFETY: the cell is live, and no reference into it is ever made.
    let template = listener.state().qp_template.as_ref().map(|template| unsafe { *template.as_ptr() });
    if let Some(mut template) = template {
        succeeded(rdma_create_qp(id, member!(listener.public, id.pd), Some(&mut template)).0)
            .inspect_err(|_| _ = rdma_destroy_id(id))?;
    }
    member!(listener.public, id.event = ptr::null_mut());
    member!(id.get()?.public, id.event = event);
    Ok(id)
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn rdma_get_request(listener: IdPointer, id: *mut IdPointer) -> MinusOne {
    let channel = call("rdma_get_request", || {
        let listener = listener.get()?;
        ensure(
            listener.is_synchronous() && !id.is_null(),
            "it needs a synchronous listener, and a place for the id",
        )?;
        listener.drop_event();
        Ok(member!(listener.public, id.channel))
    });
    let (channel, mut event) = (ChannelPointer(channel), ptr::null_mut());
    if channel.is_null() || rdma_get_cm_event(channel, &mut event).0 != 0 {
        return MinusOne(-1);
    }
    // SAFETY: an argument that is not null is trusted to be valid.
    call("rdma_get_request", || take_request(listener.get()?, event).map(|taken| unsafe { id.write(taken) }))
}

exports! {
    fn rdma_create_ep(
        result: Option<&mut IdPointer>,
        info: Option<&rdma_addrinfo>,
        pd: *mut ibv_pd,
        qp: Option<&mut ibv_qp_init_attr>,
    ) -> MinusOne {
        let (result, info) = (result.required()?, info.required()?);
        let id = CmId::create(ChannelPointer(ptr::null_mut()), ptr::null_mut(), info.ai_port_space, info.ai_qp_type)?;
        prepare(id.get()?, info, pd, qp).inspect_err(|_| rdma_destroy_ep(id))?;
        *result = id;
        Ok(())
    }

    fn rdma_destroy_ep(id: IdPointer) -> () {
        let rdma_cm_id { qp, srq, .. } = member!(id.get()?.public, id);
        if !qp.is_null() {
            rdma_destroy_qp(id);
        }
        if !srq.is_null() {
            rdma_destroy_srq(id);
        }
        succeeded(rdma_destroy_id(id).0)
    }
}
