//! Which id holds which port of a device: in this process by a table, across processes by claims.

use std::collections::HashMap;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use rxe_core::cm::{Scope, Service};
use rxe_core::ensure;
use urxe_net::{Port, ServiceClaim};

use super::channel::Inbox;
use crate::Result;
use crate::engine::net_error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tenure {
    /// Against every id on the host.
    Exclusive,
    /// Beside others that reuse the address, for as long as none listens.
    Shared,
    /// A port that we chose for an outgoing connection. Nothing is sent to it, so it is not worth
    /// a claim, of which every neighbour is told.
    Source,
}

pub(super) struct Holder {
    pub inbox: Arc<Inbox>,
    pub scope: Scope,
    tenure: Tenure,
    _claim: Option<ServiceClaim>,
}

#[derive(Default)]
pub(super) struct Ports(HashMap<Service, Vec<Holder>>);

impl Ports {
    /// Takes a port for an id, or changes the tenure on which the id holds it.
    pub fn hold(
        &mut self,
        port: &Port,
        service: Service,
        scope: Scope,
        tenure: Tenure,
        inbox: &Arc<Inbox>,
    ) -> Result<()> {
        let holders = self.0.get(&service).map_or(&[][..], Vec::as_slice);
        let is_own = |holder: &Holder| holder.inbox.token == inbox.token;
        let shares = |holder: &Holder| (holder.tenure, tenure) == (Tenure::Shared, Tenure::Shared);
        let is_free =
            holders.iter().all(|holder| is_own(holder) || shares(holder) || !holder.scope.overlaps(scope));
        ensure!(is_free, EADDRINUSE, "RDMA port {} is in use by another id of this process", service.port());
        if holders.iter().any(|holder| is_own(holder) && holder.tenure == tenure) {
            return Ok(());
        }
        // A shared holder's claim only shows that no other process has the port.
        let claim = (tenure != Tenure::Source).then(|| claim(port, service, scope)).transpose()?;
        let claim = claim.filter(|_| tenure == Tenure::Exclusive);
        self.release(service, inbox.token);
        self.0.entry(service).or_default().push(Holder {
            inbox: inbox.clone(),
            scope,
            tenure,
            _claim: claim,
        });
        Ok(())
    }

    pub fn release(&mut self, service: Service, token: u64) {
        let Some(holders) = self.0.get_mut(&service) else { return };
        holders.retain(|holder| holder.inbox.token != token);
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
