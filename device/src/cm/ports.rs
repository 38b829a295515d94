//! Tracks which id holds each RDMA port of a device. A table covers this process, and a [`ServiceClaim`]
//! excludes other processes.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use rxe_core::cm::{Scope, Service};
use urxe_net::{Port, ServiceClaim};

use super::channel::EventSink;
use crate::{Error, Result};
use urxe_runtime::os::net_error;

/// Who else may hold a port that an id holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Sharing {
    /// No other id on the host.
    Exclusive,
    /// Other ids that reuse the address, for as long as none listens.
    Shared,
    /// Ids of other processes. This is an automatically chosen source port, to which no request is ever sent.
    /// It is not claimed host-wide, since a claim must be announced to every process on the host.
    Source,
}

struct Holder {
    sink: Arc<EventSink>,
    _claim: Option<ServiceClaim>,
}

/// The holders of one port, by token. They are grouped by scope and sharing mode, so that checking for a
/// conflict does not depend on how many ids share the port.
type Holders = HashMap<(Scope, Sharing), HashMap<u64, Holder>>;

#[derive(Default)]
pub(super) struct Ports(HashMap<Service, Holders>);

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
        for (&(their_scope, their_sharing), holders) in self.0.get(&service).into_iter().flatten() {
            let has_own = holders.contains_key(&sink.token);
            if has_own && their_sharing == sharing {
                return Ok(());
            }
            let is_shared = (their_sharing, sharing) == (Sharing::Shared, Sharing::Shared);
            if holders.len() > usize::from(has_own) && !is_shared && their_scope.overlaps(scope) {
                return Err(conflict(service, [scope, their_scope]));
            }
        }
        // A shared holder claims the port only to check that no other process has it, and then drops the
        // claim.
        let claim = (sharing != Sharing::Source).then(|| claim(port, service, scope)).transpose()?;
        let holder = Holder { sink: sink.clone(), _claim: claim.filter(|_| sharing == Sharing::Exclusive) };
        self.release(service, sink.token);
        self.0.entry(service).or_default().entry((scope, sharing)).or_default().insert(sink.token, holder);
        Ok(())
    }

    pub fn release(&mut self, service: Service, token: u64) {
        let Some(groups) = self.0.get_mut(&service) else { return };
        groups.retain(|_, holders| {
            holders.remove(&token);
            !holders.is_empty()
        });
        if groups.is_empty() {
            self.0.remove(&service);
        }
    }

    pub fn is_held(&self, service: Service) -> bool {
        self.0.contains_key(&service)
    }

    /// Returns each held port, with its address and its holder's token.
    pub fn holders(&self) -> impl Iterator<Item = (Service, IpAddr, u64)> {
        self.0.iter().flat_map(|(&service, groups)| {
            groups.iter().flat_map(move |(&(scope, _), holders)| {
                let address = address_of(scope).unwrap_or(Ipv6Addr::UNSPECIFIED.into());
                holders.keys().map(move |&token| (service, address, token))
            })
        })
    }

    /// The ids that are bound to an address, and not to a wildcard.
    pub fn bound_to_an_address(&self) -> impl Iterator<Item = &Arc<EventSink>> {
        let groups = self.0.values().flatten();
        let wanted = groups.filter(|((scope, _), _)| matches!(scope, Scope::Address(_)));
        wanted.flat_map(|(_, holders)| holders.values()).map(|holder| &holder.sink)
    }
}

/// Returns the error for a port in use. As on Linux, the errno differs if either address is a wildcard.
fn conflict(service: Service, scopes: [Scope; 2]) -> Error {
    let is_exact = scopes.iter().all(|scope| matches!(scope, Scope::Address(_)));
    let errno = if is_exact { libc::EADDRINUSE } else { libc::EADDRNOTAVAIL };
    Error::new(errno, format!("RDMA port {} is in use by another id of this process", service.port()))
}

fn address_of(scope: Scope) -> Option<IpAddr> {
    match scope {
        Scope::Any => None,
        Scope::AnyV4 => Some(Ipv4Addr::UNSPECIFIED.into()),
        Scope::AnyV6 => Some(Ipv6Addr::UNSPECIFIED.into()),
        Scope::Address(ip) => Some(ip),
    }
}

fn claim(port: &Port, service: Service, scope: Scope) -> Result<ServiceClaim> {
    port.claim_service(service.low_bits(), address_of(scope)).map_err(net_error)
}
