//! Making, refusing and ending connections.

use urxe::cm::{Ece, Offer, Reason};
use urxe::verbs::{EventKind, Qpn};

use super::channel::complete;
use super::id::{CmId, IdPointer};
use super::sys::*;
use crate::boundary::{MinusOne, Required, Result, array, call, ensure};
use crate::qp_attr;
use crate::sys::*;

/// The connection parameters for a program that passes null.
fn defaults() -> rdma_conn_param {
    let (responder_resources, initiator_depth) = (RDMA_MAX_RESP_RES, RDMA_MAX_INIT_DEPTH);
    rdma_conn_param {
        responder_resources,
        initiator_depth,
        retry_count: 7,
        rnr_retry_count: 7,
        ..Default::default()
    }
}

fn private_data<'a>(data: *const u8, length: u8) -> Result<&'a [u8]> {
    // SAFETY: the data comes with its length.
    unsafe { array(data, if data.is_null() { 0 } else { length }) }
}

fn offer(id: &CmId, param: Option<&rdma_conn_param>) -> Result<Offer> {
    let has_qp = !member!(id.public, id.qp).is_null();
    ensure(has_qp || param.is_some() || id.is_datagram(), "an id with no QP needs parameters")?;
    let param = param.copied().unwrap_or_else(defaults);
    let mut offer = Offer::default();
    offer.qpn = Qpn::new(param.qp_num);
    offer.responder_resources = param.responder_resources;
    offer.initiator_depth = param.initiator_depth;
    offer.flow_control = param.flow_control != 0;
    offer.retry_count = param.retry_count;
    offer.rnr_retry_count = param.rnr_retry_count;
    offer.srq = param.srq != 0;
    offer.ece = id.state().local_ece;
    offer.private_data = private_data(param.private_data, param.private_data_len)?.to_vec();
    Ok(offer)
}

completing! {
    fn rdma_connect(id, param: Option<&rdma_conn_param>) {
        let offer = offer(id, param)?;
        id.with_qp(|qp| Ok(id.id.connect(qp, offer)?))
    }

    fn rdma_disconnect(id) {
        id.with_qp(|qp| Ok(id.id.disconnect(qp)?))
    }
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn rdma_accept(id: IdPointer, param: Option<&rdma_conn_param>) -> MinusOne {
    let mut is_answered = false;
    let outcome = call("rdma_accept", || {
        let id = id.get()?;
        let mut offer = offer(id, param)?;
        offer.ece.vendor_id = id.state().remote_ece.vendor_id;
        id.with_qp(|qp| Ok(id.id.accept(qp, offer)?))?;
        is_answered = !id.is_datagram();
        if id.is_datagram() {
            id.drop_event();
        }
        Ok(())
    });
    if is_answered { complete(id) } else { outcome }
}

exports! {
    fn rdma_establish(id: IdPointer) -> MinusOne {
        let id = id.get()?;
        ensure(member!(id.public, id.qp).is_null(), "an id with a QP of its own establishes by itself")?;
        Ok(id.id.confirm(None)?)
    }

    fn rdma_reject(id: IdPointer, data: *const u8, length: u8) -> MinusOne {
        Ok(id.get()?.id.reject(Reason::CONSUMER, private_data(data, length)?)?)
    }

    fn rdma_reject_ece(id: IdPointer, data: *const u8, length: u8) -> MinusOne {
        Ok(id.get()?.id.reject(Reason::VENDOR_OPTION, private_data(data, length)?)?)
    }

    fn rdma_notify(id: IdPointer, event: u32) -> MinusOne {
        ensure(event == EventKind::CommunicationEstablished as u32, "only IBV_EVENT_COMM_EST concerns the connection manager")?;
        Ok(id.get()?.id.notify_established()?)
    }

    fn rdma_init_qp_attr(id: IdPointer, attributes: Option<&mut ibv_qp_attr>, mask: Option<&mut u32>) -> MinusOne {
        let (attributes, mask) = (attributes.required()?, mask.required()?);
        let change = id.get()?.id.qp_change(qp_attr::state(attributes.qp_state)?)?;
        (*attributes, *mask) = qp_attr::attr_and_mask(&change);
        Ok(())
    }

    fn rdma_set_local_ece(id: IdPointer, ece: Option<&ibv_ece>) -> MinusOne {
        let (id, ece) = (id.get()?, ece.required()?);
        ensure(member!(id.public, id.qp).is_null(), "an id with a QP of its own takes the options from it")?;
        ensure(ece.vendor_id != 0 && ece.comp_mask == 0, "the options need a vendor, and no comp_mask")?;
        id.state().local_ece = Ece { vendor_id: ece.vendor_id, options: ece.options };
        Ok(())
    }

    fn rdma_get_remote_ece(id: IdPointer, ece: Option<&mut ibv_ece>) -> MinusOne {
        let id = id.get()?;
        ensure(member!(id.public, id.qp).is_null(), "an id with a QP of its own gives the options to it")?;
        let Ece { vendor_id, options } = id.state().remote_ece;
        *ece.required()? = ibv_ece { vendor_id, options, comp_mask: 0 };
        Ok(())
    }
}
