//! A snapshot of a port's link and sockets, which is replaced whenever either changes.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use crate::socket::{Role, UdpSocket};
use crate::{Link, Route};

/// The link and its sockets at one moment. Each sender and the receiver keep one, so the packet path takes no lock.
pub(crate) struct View {
    pub version: u64,
    pub link: Arc<Link>,
    /// The addresses that lead to this host, sorted.
    pub host: Arc<[IpAddr]>,
    /// The sockets of the link's addresses and of multicast groups, sorted by address.
    pub sockets: Vec<Arc<UdpSocket>>,
}

impl View {
    pub fn new(version: u64, link: Arc<Link>, host: Arc<[IpAddr]>, mut sockets: Vec<Arc<UdpSocket>>) -> View {
        sockets.sort_by_key(|socket| socket.local.ip());
        View { version, link, host, sockets }
    }

    #[inline]
    pub fn socket_for(&self, route: &Route, source_port: u16) -> io::Result<&UdpSocket> {
        if !self.reaches(route.destination) {
            return Err(io::Error::from_raw_os_error(libc::ENETUNREACH));
        }
        self.socket_at(route.source, source_port)
            .ok_or_else(|| io::Error::from_raw_os_error(libc::EADDRNOTAVAIL))
    }

    #[inline]
    pub fn socket_at(&self, address: IpAddr, port: u16) -> Option<&UdpSocket> {
        self.sockets_of(address).find_map(|socket| socket.at_port(port))
    }

    #[inline]
    pub fn shared_socket(&self, address: IpAddr) -> Option<&UdpSocket> {
        self.sockets_of(address).find(|socket| socket.role == Role::Shared)
    }

    #[inline]
    fn sockets_of(&self, address: IpAddr) -> impl Iterator<Item = &UdpSocket> {
        let first = self.sockets.partition_point(|socket| socket.local.ip() < address);
        self.sockets[first..].iter().map(Arc::as_ref).take_while(move |socket| socket.local.ip() == address)
    }

    #[inline]
    pub fn is_local(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.host.binary_search(&address).is_ok()
    }

    /// Whether packets for `destination` travel in a tunnel.
    #[inline]
    pub fn needs_tunnel(&self, destination: IpAddr) -> bool {
        self.link.loopback_only && destination.is_ipv6() && destination.is_multicast()
    }

    /// Whether a socket may send to `destination`. A device on loopback must send nothing off the host.
    #[inline]
    pub fn reaches(&self, destination: IpAddr) -> bool {
        !self.link.loopback_only
            || destination.is_loopback()
            || (destination.is_ipv4() && destination.is_multicast())
            || self.link.has(destination)
    }
}
