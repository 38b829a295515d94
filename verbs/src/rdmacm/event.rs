//! Translates events into `rdma_cm_event`s, and applies each one's side effects to the id's QP.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;
use std::sync::Arc;

use urxe::cm::{EventKind, Offer};

use super::channel::ChannelPointer;
use super::id::CmId;
use super::multicast::Membership;
use super::sys::*;
use crate::boundary::Result;

/// An event that the library raises by itself.
pub enum Local {
    Plain { event: u32, status: c_int },
    Joined(Membership),
    User { status: c_int, argument: u64 },
}

/// An event that the program holds. Dropping this acknowledges the event.
#[repr(C)]
pub struct CmEvent {
    public: rdma_cm_event,
    /// The id that must wait for the acknowledgement. For a connection request, that is the listener.
    owner: Arc<CmId>,
    private_data: Vec<u8>,
}

impl CmEvent {
    pub fn held_against(owner: Arc<CmId>) -> Box<Self> {
        owner.state().unacknowledged += 1;
        let public = rdma_cm_event { id: owner.as_c().0, ..Default::default() };
        Box::new(Self { public, owner, private_data: Vec::new() })
    }

    pub fn fill_request(&mut self, requested: &CmId, offer: Offer) -> Result<()> {
        if self.owner.is_synchronous() {
            requested.migrate(ChannelPointer(ptr::null_mut()))?;
        }
        requested.publish_addresses()?;
        requested.publish_path();
        requested.state().remote_ece = offer.ece;
        self.public.event = RDMA_CM_EVENT_CONNECT_REQUEST;
        (self.public.listen_id, self.public.id) = (self.public.id, requested.as_c().0);
        match requested.is_datagram() {
            true => self.set_private_data(offer.private_data),
            false => self.set_offer(offer),
        }
        Ok(())
    }

    pub fn fill(&mut self, kind: EventKind) {
        let id = self.owner.clone();
        (self.public.event, self.public.status) = match kind {
            EventKind::Accepted(offer) => {
                id.state().remote_ece = offer.ece;
                self.set_offer(offer);
                id.publish_path();
                match id.with_qp(|qp| Ok(qp.map(|qp| id.id.confirm(Some(qp))).transpose()?)) {
                    Ok(Some(())) => (RDMA_CM_EVENT_ESTABLISHED, 0),
                    Ok(None) => (RDMA_CM_EVENT_CONNECT_RESPONSE, 0),
                    Err(error) => (RDMA_CM_EVENT_CONNECT_ERROR, -error.errno),
                }
            }
            EventKind::Established => (RDMA_CM_EVENT_ESTABLISHED, 0),
            EventKind::Rejected { reason, private_data } => {
                id.fail_qp();
                self.set_private_data(private_data);
                (RDMA_CM_EVENT_REJECTED, reason.0.into())
            }
            EventKind::Unreachable => (RDMA_CM_EVENT_UNREACHABLE, -libc::ETIMEDOUT),
            EventKind::Disconnected { timed_out: false } => (RDMA_CM_EVENT_DISCONNECTED, 0),
            EventKind::Disconnected { timed_out: true } => (RDMA_CM_EVENT_DISCONNECTED, -libc::ETIMEDOUT),
            EventKind::TimeWaitExit => (RDMA_CM_EVENT_TIMEWAIT_EXIT, 0),
            EventKind::Resolved(Offer { qpn, qkey, private_data, .. }) => match id.id.address_vector() {
                Ok(address) => {
                    let (ah_attr, qp_num) = (address.into(), qpn.get());
                    self.public.param.ud = rdma_ud_param { ah_attr, qp_num, qkey, ..Default::default() };
                    self.set_private_data(private_data);
                    (RDMA_CM_EVENT_ESTABLISHED, 0)
                }
                Err(error) => (RDMA_CM_EVENT_ADDR_ERROR, -error.errno()),
            },
            EventKind::Unresolved { status, private_data } => {
                self.set_private_data(private_data);
                (RDMA_CM_EVENT_UNREACHABLE, status.into())
            }
            EventKind::DeviceRemoved => (RDMA_CM_EVENT_DEVICE_REMOVAL, 0),
            EventKind::AddressLost => (RDMA_CM_EVENT_ADDR_CHANGE, 0),
            _ => {
                let local = id.state().local_events.pop_front();
                self.fill_local(local.expect("every other event is one that `CmId::post` queued"))
            }
        };
    }

    fn fill_local(&mut self, local: Local) -> (u32, c_int) {
        match local {
            Local::Plain { event, status } => (event, status),
            Local::Joined(membership) => {
                self.public.param.ud = membership.parameters();
                match membership.attach(&self.owner) {
                    Ok(()) => (RDMA_CM_EVENT_MULTICAST_JOIN, 0),
                    Err(error) => (RDMA_CM_EVENT_MULTICAST_ERROR, -error.errno),
                }
            }
            Local::User { status, argument } => {
                self.public.param.arg = argument;
                (RDMA_CM_EVENT_USER, status)
            }
        }
    }

    fn set_offer(&mut self, offer: Offer) {
        self.public.param.conn = rdma_conn_param {
            responder_resources: offer.responder_resources,
            initiator_depth: offer.initiator_depth,
            flow_control: offer.flow_control.into(),
            retry_count: offer.retry_count,
            rnr_retry_count: offer.rnr_retry_count,
            srq: offer.srq.into(),
            qp_num: offer.qpn.get(),
            ..Default::default()
        };
        self.set_private_data(offer.private_data);
    }

    /// Sets the private data, which is at the same offset in `param.conn` and `param.ud`.
    fn set_private_data(&mut self, data: Vec<u8>) {
        self.private_data = data;
        self.public.param.conn.private_data =
            if self.private_data.is_empty() { ptr::null() } else { self.private_data.as_ptr() };
        self.public.param.conn.private_data_len = self.private_data.len() as u8;
    }
}

impl Drop for CmEvent {
    fn drop(&mut self) {
        self.owner.acknowledge();
    }
}

const NAMES: [&CStr; 19] = [
    c"RDMA_CM_EVENT_ADDR_RESOLVED",
    c"RDMA_CM_EVENT_ADDR_ERROR",
    c"RDMA_CM_EVENT_ROUTE_RESOLVED",
    c"RDMA_CM_EVENT_ROUTE_ERROR",
    c"RDMA_CM_EVENT_CONNECT_REQUEST",
    c"RDMA_CM_EVENT_CONNECT_RESPONSE",
    c"RDMA_CM_EVENT_CONNECT_ERROR",
    c"RDMA_CM_EVENT_UNREACHABLE",
    c"RDMA_CM_EVENT_REJECTED",
    c"RDMA_CM_EVENT_ESTABLISHED",
    c"RDMA_CM_EVENT_DISCONNECTED",
    c"RDMA_CM_EVENT_DEVICE_REMOVAL",
    c"RDMA_CM_EVENT_MULTICAST_JOIN",
    c"RDMA_CM_EVENT_MULTICAST_ERROR",
    c"RDMA_CM_EVENT_ADDR_CHANGE",
    c"RDMA_CM_EVENT_TIMEWAIT_EXIT",
    c"RDMA_CM_EVENT_ADDRINFO_RESOLVED",
    c"RDMA_CM_EVENT_ADDRINFO_ERROR",
    c"RDMA_CM_EVENT_USER",
];

exports! {
    fn rdma_event_str(event: u32) -> *const c_char {
        Ok(NAMES.get(event as usize).unwrap_or(&c"UNKNOWN EVENT").as_ptr())
    }
}
