//! What the members of a port know of each other.

use std::net::{IpAddr, SocketAddr};

/// A claim on the connection requests for a CM service.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Service {
    pub id: u32,
    /// `None` is every address, and an unspecified one every address of its family.
    pub address: Option<IpAddr>,
}

impl Service {
    pub fn covers(&self, address: IpAddr) -> bool {
        self.address
            .is_none_or(|own| own == address || (own.is_unspecified() && own.is_ipv4() == address.is_ipv4()))
    }

    pub fn is_wildcard(&self) -> bool {
        self.address.is_none_or(|address| address.is_unspecified())
    }

    pub fn conflicts_with(&self, other: &Service) -> bool {
        let includes = |a: &Service, b: &Service| b.address.is_none_or(|address| a.covers(address));
        self.id == other.id && (includes(self, other) || includes(other, self))
    }
}

/// A member's socket in the `SO_REUSEPORT` group of one address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct GroupSocket {
    pub address: SocketAddr,
    /// The socket's place in the group, once a probe has found it.
    pub index: Option<u16>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Profile {
    pub loopback_only: bool,
    /// QP numbers divided by `QP_RANGE`. The first names the member.
    pub ranges: Vec<u16>,
    pub sockets: Vec<GroupSocket>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Member {
    pub profile: Profile,
    /// Oldest first.
    pub services: Vec<Service>,
}

impl Member {
    pub fn name(&self) -> Option<u16> {
        self.profile.ranges.first().copied()
    }

    pub fn socket(&self, address: SocketAddr) -> Option<&GroupSocket> {
        self.profile.sockets.iter().find(|socket| socket.address == address)
    }

    pub fn index(&self, address: SocketAddr) -> Option<u16> {
        self.socket(address)?.index
    }

    /// `None` if a request for `service` at `address` is not for this member, and otherwise whether
    /// its claim is for that very address.
    pub fn claims(&self, service: u32, address: SocketAddr) -> Option<bool> {
        self.socket(address)?;
        self.services.iter().filter(|claim| claim.id == service).map(|claim| claim.covers(address.ip())).max()
    }
}
