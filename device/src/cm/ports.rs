//! Which id holds which port of a device: in this process by a table, across processes by claims.

use std::collections::HashMap;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use rxe_core::cm::{Scope, Service};
use rxe_core::ensure;
use urxe_net::{Port, ServiceClaim};

use super::channel::EventSink;
use crate::Result;
use crate::engine::net_error;

/// Who else may hold a port that an id holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sharing {
    /// No other id on the host.
    Exclusive,
    /// Other ids that reuse the address, for as long as none listens.
    Shared,
    /// Ids of other processes. It is the port that we chose for an outgoing connection, and nothing
    /// is sent to it, so it is not claimed: every neighbour would have to be told.
    Source,
}

pub(super) struct Holder {
    pub sink: Arc<EventSink>,
    pub scope: Scope,
    sharing: Sharing,
    _claim: Option<ServiceClaim>,
}

#[derive(Default)]
pub(super) struct Ports(HashMap<Service, Vec<Holder>>);

impl Ports {
    /// Takes a port for an id, or changes how the id shares it.
    pub fn hold(
        &mut self,
        port: &Port,
        service: Service,
        scope: Scope,
        sharing: Sharing,
        sink: &Arc<EventSink>,
    ) -> Result<()> {
        let holders = self.0.get(&service).map_or(&[][..], Vec::as_slice);
        let is_own = |holder: &Holder| holder.sink.token == sink.token;
        let shares = |holder: &Holder| (holder.sharing, sharing) == (Sharing::Shared, Sharing::Shared);
        let is_free =
            holders.iter().all(|holder| is_own(holder) || shares(holder) || !holder.scope.overlaps(scope));
        ensure!(is_free, EADDRINUSE, "RDMA port {} is in use by another id of this process", service.port());
        if holders.iter().any(|holder| is_own(holder) && holder.sharing == sharing) {
            return Ok(());
        }
        // A shared holder's claim only shows that no other process has the port.
        let claim = (sharing != Sharing::Source).then(|| claim(port, service, scope)).transpose()?;
        let claim = claim.filter(|_| sharing == Sharing::Exclusive);
        self.release(service, sink.token);
        self.0.entry(service).or_default().push(Holder { sink: sink.clone(), scope, sharing, _claim: claim });
        Ok(())
    }

    pub fn release(&mut self, service: Service, token: u64) {
        let Some(holders) = self.0.get_mut(&service) else { return };
        holders.retain(|holder| holder.sink.token != token);
        if holders.is_empty() {
            self.0.remove(&service);
        }
    }

    pub fn holders(&self) -> impl Iterator<Item = &Holder> {
        self.0.values().flatten()
    }
}

fn claim(port: &Port, service: Service, scope: Scope) -> Result<ServiceClaim> {
    let address = match scope {
        Scope::Any => None,
        Scope::AnyV4 => Some(Ipv4Addr::UNSPECIFIED.into()),
        Scope::AnyV6 => Some(Ipv6Addr::UNSPECIFIED.into()),
        Scope::Address(ip) => Some(ip),
    };
    port.claim_service(service.low_bits(), address).map_err(net_error)
}
