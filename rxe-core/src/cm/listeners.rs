//! The table of listeners, with their addresses and backlogs.

use std::collections::HashMap;
use std::net::IpAddr;

use super::{Service, Transport};

/// The most requests that wait for one listener, as on Linux.
pub const MAX_BACKLOG: usize = 1024;

/// The caller's name for a listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ListenerId(pub u64);

/// The local addresses on which a port is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    Any,
    AnyV4,
    AnyV6,
    Address(IpAddr),
}

impl Scope {
    pub fn contains(self, ip: IpAddr) -> bool {
        match self {
            Self::Any => true,
            Self::AnyV4 => ip.is_ipv4(),
            Self::AnyV6 => ip.is_ipv6(),
            Self::Address(own) => own == ip,
        }
    }

    /// Returns true if some address lies in both scopes.
    pub fn overlaps(self, other: Self) -> bool {
        match (self, other) {
            (Self::Address(ip), scope) | (scope, Self::Address(ip)) => scope.contains(ip),
            _ => self == other || self == Self::Any || other == Self::Any,
        }
    }
}

pub(super) struct Listener {
    pub id: ListenerId,
    pub scope: Scope,
    pub transport: Transport,
    pub backlog: usize,
    /// Requests that the program has not yet taken.
    pub waiting: usize,
}

#[derive(Default)]
pub(super) struct Listeners(HashMap<Service, Vec<Listener>>);

impl Listeners {
    /// Adds a listener. If it exists already, only its backlog changes.
    pub fn insert(&mut self, service: Service, listener: Listener) {
        match self.get(service, listener.id) {
            Some(known) => known.backlog = listener.backlog,
            None => self.0.entry(service).or_default().push(listener),
        }
    }

    pub fn remove(&mut self, service: Service, id: ListenerId) {
        let Some(listeners) = self.0.get_mut(&service) else { return };
        listeners.retain(|listener| listener.id != id);
        if listeners.is_empty() {
            self.0.remove(&service);
        }
    }

    pub fn get(&mut self, service: Service, id: ListenerId) -> Option<&mut Listener> {
        self.0.get_mut(&service)?.iter_mut().find(|listener| listener.id == id)
    }

    pub fn serving(&self, service: Service, ip: IpAddr) -> Option<&Listener> {
        self.0.get(&service)?.iter().find(|listener| listener.scope.contains(ip))
    }
}
