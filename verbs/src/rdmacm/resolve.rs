//! Binding, listening, and resolving names, addresses and routes.

use std::ffi::{c_char, c_int};

use libc::sockaddr;

use super::address::{self, AddressInfo};
use super::event::Local;
use super::id::{CmId, IdPointer};
use super::sys::*;
use crate::boundary::{Error, MinusOne, Required, ensure};

/// The selector that makes a path record's value exact.
const EXACTLY: u8 = 2;
/// `IBV_RATE_10_GBPS`.
const RATE: u8 = 3;

impl CmId {
    /// Copies the id's path into the public struct.
    pub fn publish_path(&self) {
        let Some(path) = self.id.path() else { return };
        let record = ibv_sa_path_rec {
            dgid: path.remote.ip().into(),
            sgid: path.local.ip().into(),
            dlid: self.id.lid_of(path.remote.ip()).to_be(),
            slid: self.id.lid_of(path.local.ip()).to_be(),
            flow_label: path.flow_label.to_be(),
            hop_limit: path.hop_limit,
            traffic_class: path.traffic_class,
            reversible: 1,
            numb_path: 1,
            pkey: u16::MAX,
            mtu_selector: EXACTLY,
            mtu: path.mtu as u8,
            rate_selector: EXACTLY,
            rate: RATE,
            packet_life_time_selector: EXACTLY,
            packet_life_time: path.ack_timeout.saturating_sub(1),
            ..Default::default()
        };
        // SAFETY: the cell is live, and no reference into it is ever made.
        unsafe { self.path.as_ptr().write(record) };
        member!(self.public, id.route.path_rec = self.path.as_ptr());
        member!(self.public, id.route.num_paths = 1);
    }
}

fn port_in(address: libc::sockaddr_storage) -> u16 {
    address::read(std::ptr::from_ref(&address).cast()).map_or(0, |address| address.port().to_be())
}

completing! {
    fn rdma_resolve_addr(id, source: *const sockaddr, destination: *const sockaddr, _timeout_ms: c_int) {
        let source = (!source.is_null()).then(|| address::read(source)).transpose()?;
        let (event, status) = match id.id.resolve(source, address::read(destination)?) {
            Ok(()) => (RDMA_CM_EVENT_ADDR_RESOLVED, 0),
            Err(error) if matches!(error.errno(), libc::EINVAL | libc::EADDRINUSE) => return Err(error.into()),
            Err(error) if error.errno() == libc::EADDRNOTAVAIL && source.is_some_and(|it| it.port() != 0) => {
                return Err(error.into());
            }
            Err(error) => {
                // The event carries only an errno, so log the message, which often names the option to set.
                tracing::warn!("{error}");
                (RDMA_CM_EVENT_ADDR_ERROR, -error.errno())
            }
        };
        id.publish_addresses()?;
        id.post(Local::Plain { event, status })
    }

    fn rdma_resolve_route(id, _timeout_ms: c_int) {
        ensure(id.id.path().is_some(), "the id's address is not resolved")?;
        id.publish_path();
        id.post(Local::Plain { event: RDMA_CM_EVENT_ROUTE_RESOLVED, status: 0 })
    }

    fn rdma_resolve_addrinfo(id, node: *const c_char, service: *const c_char, hints: Option<&rdma_addrinfo>) {
        if id.state().address_info.is_some() {
            return Err(Error::new(libc::EBUSY, "the last answer has not been fetched by rdma_query_addrinfo"));
        }
        let not_found = |code| Error::new(libc::ENOENT, format!("getaddrinfo gives {code}"));
        let found = AddressInfo::look_up(node, service, hints)?.map_err(not_found)?;
        id.state().address_info = Some(found);
        id.post(Local::Plain { event: RDMA_CM_EVENT_ADDRINFO_RESOLVED, status: 0 })
    }
}

exports! {
    fn rdma_query_addrinfo(id: IdPointer, result: Option<&mut *mut rdma_addrinfo>) -> MinusOne {
        let result = result.required()?;
        let found = id.get()?.state().address_info.take();
        *result = found.ok_or_else(|| Error::new(libc::ENOENT, "nothing has been resolved"))?.into_raw();
        Ok(())
    }

    fn rdma_bind_addr(id: IdPointer, address: *const sockaddr) -> MinusOne {
        let id = id.get()?;
        id.id.bind(address::read(address)?)?;
        id.publish_addresses()
    }

    fn rdma_listen(id: IdPointer, backlog: c_int) -> MinusOne {
        let id = id.get()?;
        id.id.listen(backlog.try_into().unwrap_or(0))?;
        id.publish_addresses()
    }

    fn rdma_get_src_port(id: IdPointer) -> u16 {
        Ok(port_in(member!(id.get()?.public, id.route.src_storage)))
    }

    fn rdma_get_dst_port(id: IdPointer) -> u16 {
        Ok(port_in(member!(id.get()?.public, id.route.dst_storage)))
    }
}
