//! Chooses the device and the addresses for an id.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;

use rxe_core::ensure;
use urxe_net::{Link, Setting};

use crate::engine::os_error;
use crate::{Error, Result};

/// The links of the devices that an id may use. Answers name a device by its place here.
pub(super) struct Links(pub Vec<Arc<Link>>);

impl Links {
    /// The device that has a local address, and its own name for that address.
    pub fn locate(&self, address: SocketAddr) -> Result<(usize, IpAddr)> {
        self.find(address).ok_or_else(|| {
            let reason = format!(
                "no device has the address {}: give its interface to {}",
                address.ip(),
                Setting::Netdev
            );
            Error::new(libc::ENODEV, reason)
        })
    }

    /// The device, source and destination of packets for `destination`.
    pub fn route(
        &self,
        source: Option<SocketAddr>,
        destination: SocketAddr,
    ) -> Result<(usize, IpAddr, IpAddr)> {
        let ip = destination.ip().to_canonical();
        let (device, source) = match source {
            Some(source) => self.locate(source)?,
            None => self.source_for(destination)?,
        };
        ensure!(
            source.is_ipv4() == ip.is_ipv4(),
            EINVAL,
            "{source} cannot reach {ip}: use one address family"
        );
        let link = &self.0[device];
        let reaches = |ip: IpAddr| {
            let has = |link: &Arc<Link>| link.addresses.contains(&ip);
            // Default devices reach each other.
            has(link) || link.loopback_only && ip.is_loopback() && self.0.iter().any(has)
        };
        let ip = if means_this_host(ip) && !reaches(ip) { source } else { ip };
        ensure!(link.up, ENETDOWN, "interface {} is down", link.name);
        ensure!(
            !link.loopback_only || reaches(ip) || (ip.is_ipv4() && ip.is_multicast()),
            ENETUNREACH,
            "{ip} is not on this host, and the device does not leave it: choose an interface with {}",
            Setting::Netdev
        );
        Ok((device, source, ip))
    }

    fn source_for(&self, destination: SocketAddr) -> Result<(usize, IpAddr)> {
        let ip = destination.ip().to_canonical();
        let routed =
            || self.locate(routed_source(destination).map_err(|error| os_error("find a route", error))?);
        let first = || {
            let like =
                |own: &IpAddr| own.is_ipv4() == ip.is_ipv4() && is_link_local(*own) == is_link_local(ip);
            self.0
                .iter()
                .enumerate()
                .find_map(|(device, link)| Some((device, link.addresses.iter().copied().find(like)?)))
        };
        let found = self.find(destination).map_or_else(routed, Ok);
        // These name no interface, so where the routing table does not help, the first device serves.
        let is_vague =
            means_this_host(ip) || ip.is_multicast() || (is_link_local(ip) && scope_of(destination) == 0);
        found.or_else(|error| first().filter(|_| is_vague).ok_or(error))
    }

    fn find(&self, address: SocketAddr) -> Option<(usize, IpAddr)> {
        let (ip, scope) = (address.ip().to_canonical(), scope_of(address));
        // VLANs share their link-local address, so its scope tells them apart.
        let in_scope =
            |link: &Link| !is_link_local(ip) || scope == 0 || link.ifindex == scope || link.loopback_only;
        let holder =
            |ip| Some((self.0.iter().position(|link| link.addresses.contains(&ip) && in_scope(link))?, ip));
        // All of 127/8 is this host, and Debian gives the host's name one of those.
        holder(ip).or_else(|| holder(Ipv4Addr::LOCALHOST.into()).filter(|_| ip.is_ipv4() && ip.is_loopback()))
    }
}

/// Asks the routing table. Connecting a UDP socket sends nothing.
fn routed_source(mut destination: SocketAddr) -> io::Result<SocketAddr> {
    destination.set_ip(destination.ip().to_canonical());
    let any: IpAddr =
        if destination.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(destination)?;
    socket.local_addr()
}

fn means_this_host(ip: IpAddr) -> bool {
    ip.is_loopback() || ip.is_unspecified()
}

fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

fn scope_of(address: SocketAddr) -> u32 {
    match address {
        SocketAddr::V4(_) => 0,
        SocketAddr::V6(address) => address.scope_id(),
    }
}

/// Gives a link-local address the scope that sockets want with it.
pub(super) fn scoped(mut address: SocketAddr, link: &Link) -> SocketAddr {
    if let SocketAddr::V6(address) = &mut address
        && address.ip().is_unicast_link_local()
    {
        address.set_scope_id(link.ifindex);
    }
    address
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link(ifindex: u32, addresses: &[&str]) -> Arc<Link> {
        let addresses = addresses.iter().map(|address| address.parse().unwrap()).collect();
        let (name, loopback_only) = (format!("eth{ifindex}"), ifindex == 1);
        Arc::new(Link { name, ifindex, mtu: 1500, up: true, mac: [0; 6], loopback_only, addresses })
    }

    fn route(links: &Links, source: Option<&str>, destination: &str) -> Result<String, i32> {
        let found = links.route(source.map(|source| source.parse().unwrap()), destination.parse().unwrap());
        found.map(|(device, from, to)| format!("{device}: {from} > {to}")).map_err(|error| error.errno())
    }

    #[test]
    fn the_default_device_reaches_the_hosts_addresses_and_no_others() {
        let links = Links(vec![link(1, &["::1", "127.0.0.1", "192.0.2.1"])]);
        assert_eq!(route(&links, None, "192.0.2.1:1").unwrap(), "0: 192.0.2.1 > 192.0.2.1");
        assert_eq!(route(&links, None, "[::ffff:192.0.2.1]:1").unwrap(), "0: 192.0.2.1 > 192.0.2.1");
        assert_eq!(route(&links, None, "127.0.1.1:1").unwrap(), "0: 127.0.0.1 > 127.0.0.1");
        assert_eq!(route(&links, Some("192.0.2.1:0"), "192.0.2.2:1"), Err(libc::ENETUNREACH));
        assert_eq!(route(&links, Some("[::1]:0"), "192.0.2.1:1"), Err(libc::EINVAL));
    }

    #[test]
    fn a_network_device_answers_to_localhost_but_does_not_listen_as_it() {
        let links = Links(vec![link(2, &["fe80::1", "192.0.2.1"])]);
        assert_eq!(route(&links, None, "127.0.0.1:1").unwrap(), "0: 192.0.2.1 > 192.0.2.1");
        assert_eq!(links.locate("127.0.0.1:1".parse().unwrap()).unwrap_err().errno(), libc::ENODEV);
    }

    #[test]
    fn a_scope_chooses_between_devices_with_one_link_local_address() {
        let links = Links(vec![link(2, &["fe80::1"]), link(3, &["fe80::1"])]);
        assert_eq!(route(&links, Some("[fe80::1%3]:0"), "[fe80::2%3]:1").unwrap(), "1: fe80::1 > fe80::2");
    }
}
