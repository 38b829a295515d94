//! Claims on CM services. A claim names its interface by index, so it is made again when that changes.

use std::net::IpAddr;
use std::sync::{Arc, Mutex, Weak};

use super::{Port, State};
use crate::sharing::{self, Service};
use crate::{Error, Private, lock};

/// A claim on a CM service. It ends when this is dropped, the port closes or the process dies.
#[derive(Debug)]
pub struct ServiceClaim {
    _claim: Arc<Mutex<Claim>>,
}

#[derive(Debug)]
struct Claim {
    service: Service,
    /// The name that holds the claim on the host. `None` until the interface exists.
    _held: Option<sharing::ServiceClaim>,
}

/// The claims of a port. Those that have ended stay in the list until it is full.
#[derive(Default)]
pub(super) struct Claims(Vec<Weak<Mutex<Claim>>>);

impl Claims {
    fn add(&mut self, claim: Claim) -> ServiceClaim {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|claim| claim.strong_count() > 0);
            // As many claims again fit before the next sweep.
            self.0.reserve(self.0.len());
        }
        let claim = Arc::new(Mutex::new(claim));
        self.0.push(Arc::downgrade(&claim));
        ServiceClaim { _claim: claim }
    }
}

impl Port {
    /// Claims the connection requests for `service`, the low 32 bits of a CM service id, on one
    /// address, on the device's addresses of one family (`0.0.0.0` or `::`), or on all of them.
    pub fn claim_service(&self, service: u32, address: Option<IpAddr>) -> Result<ServiceClaim, Error> {
        let mut state = lock(&self.state);
        let (address, covered) = match self.config.only_address() {
            // The first default device's wildcard seems to cover the others' addresses, and must not exclude
            // their claims. So each claims its address by name, which a request looks for first.
            Some(own) if address.is_some_and(|it| it.is_ipv6()) => {
                (Some(own.to_ipv6_mapped().into()), Vec::new())
            }
            Some(own) => (Some(own.into()), Vec::new()),
            None => (address, state.addresses()),
        };
        let service = Service { id: service, address, interface: self.claimed_interface(&state) };
        let held = (service.interface != Some(0)).then(|| self.member.claim_service(service, &covered));
        Ok(state.claims.add(Claim { service, _held: held.transpose()? }))
    }

    /// Fails if a connection request could not be handed to another process of this host, for want of descriptors.
    pub fn check_descriptors_for_request(&self) -> Result<(), Error> {
        // Handing over takes two: one to connect to the listener's process, and one to look for a rival claim.
        let spare = || Private::open(|| self.timer.fd().try_clone());
        spare().and_then(|_first| spare()).map(drop).map_err(Error::during("send a connection request"))
    }

    /// Moves the claims to the interface's current index. One that fails does not keep the others from moving.
    pub(super) fn renew_claims(&self, state: &State) -> Result<(), Error> {
        let (interface, addresses, mut outcome) = (self.claimed_interface(state), state.addresses(), Ok(()));
        for claim in state.claims.0.iter().filter_map(Weak::upgrade) {
            let mut claim = lock(&claim);
            let service = Service { interface, ..claim.service };
            if service != claim.service {
                let held = self.member.claim_service(service, &addresses);
                outcome = outcome.and(held.map(|held| *claim = Claim { service, _held: Some(held) }));
            }
        }
        outcome
    }

    fn claimed_interface(&self, state: &State) -> Option<u32> {
        self.config.netdev.as_ref().map(|_| state.view.link.ifindex)
    }
}
