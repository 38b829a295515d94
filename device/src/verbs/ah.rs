//! Address handles.

use std::net::IpAddr;

use rxe_core::wire::{GRH_LEN, route_of_grh};
use rxe_core::{Route, ensure};

use super::{AddressVector, Context, Destination, Pd, Qpn, Target};
use crate::{Error, Result};
use urxe_runtime::driver::Ticket;

/// The route to a port or a multicast group, for datagrams.
pub struct AddressHandle {
    route: Route,
    _pd: Pd,
    _ticket: Ticket,
}

impl Pd {
    /// Makes an address handle.
    pub fn create_address_handle(&self, address: &AddressVector) -> Result<AddressHandle> {
        let engine = self.context().present()?;
        super::advice::check(&engine.port, address);
        let route = engine.with_port(|port| address.resolve(port))?;
        Ok(AddressHandle { route, _pd: self.clone(), _ticket: engine.quotas.address_handles.take(1)? })
    }
}

impl AddressHandle {
    /// Returns the target for a datagram to the QP `qpn` at this address. A Q_Key with the top bit set stands
    /// for the sender's own.
    #[inline]
    pub fn target(&self, qpn: Qpn, qkey: u32) -> Target {
        Target::Datagram(Destination::new(self.route, qpn, qkey))
    }
}

impl Context {
    /// Returns the address of a datagram's sender, from the 40 bytes at the start of its receive buffer.
    pub fn reply_address(&self, grh: &[u8; GRH_LEN]) -> Result<AddressVector> {
        let route =
            route_of_grh(grh).ok_or_else(|| Error::new(libc::EINVAL, "the GRH holds no IP header"))?;
        let gids = self.port()?.gids;
        let to = route.destination;
        // Search from the end: where GID 0 only repeats the IPv4 address, programs expect index 1.
        let index = gids.iter().rposition(|&gid| gid == to);
        let reaches_group =
            |gid: &IpAddr| to.is_multicast() && !gid.is_unspecified() && gid.is_ipv4() == to.is_ipv4();
        let index = index.filter(|_| !to.is_unspecified()).or_else(|| gids.iter().position(reaches_group));
        ensure!(index.is_some(), ENOENT, "the datagram went to {to}, which is not in the GID table");
        let mut address = AddressVector::new(route.source, index.unwrap_or_default() as u8);
        (address.traffic_class, address.hop_limit) = (route.traffic_class, u8::MAX);
        Ok(address)
    }
}
