//! Chooses the device and the addresses for an id.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;

use rxe_core::ensure;
use urxe_net::{Link, Setting};

use crate::{Error, Result};
use urxe_runtime::os::os_error;

/// The network links of the devices that an id may use. Methods return a device as an index into `links`.
pub(super) struct Links {
    /// The link of a device that has been removed has no addresses.
    pub links: Vec<Arc<Link>>,
    /// The number of default (loopback) devices, including any that are removed or that the id may not use.
    pub default_devices: u8,
}

impl Links {
    /// Returns the device that has a local address, and the GID that the device uses for it.
    pub fn locate(&self, address: SocketAddr) -> Result<(usize, IpAddr)> {
        self.find(address).ok_or_else(|| {
            let ip = address.ip().to_canonical();
            let reason = match self.is_default_device_address(ip) {
                true => {
                    format!("the device with the address {ip} has been removed, or is not among the id's")
                }
                false => format!("no device has the address {ip}: give its interface to {}", Setting::Netdev),
            };
            Error::new(libc::ENODEV, reason)
        })
    }

    /// Returns true if there are several default devices and `ip` is the address of one. Such an address is
    /// never an alias of 127.0.0.1.
    pub fn is_default_device_address(&self, ip: IpAddr) -> bool {
        let all = Ipv4Addr::LOCALHOST..=Ipv4Addr::new(127, 0, 0, self.default_devices);
        self.default_devices > 1 && matches!(ip, IpAddr::V4(ip) if all.contains(&ip))
    }

    /// Returns the device, source address and destination address of packets for `destination`.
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
        let link = &self.links[device];
        let reaches = |ip: IpAddr| {
            let has = |link: &Arc<Link>| link.has(ip);
            // Default devices reach each other.
            let is_device_address = self.is_default_device_address(ip) || self.links.iter().any(has);
            has(link) || link.loopback_only && ip.is_loopback() && is_device_address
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
            let like = |&(_, own): &(usize, IpAddr)| {
                own.is_ipv4() == ip.is_ipv4() && is_link_local(own) == is_link_local(ip)
            };
            self.links.iter().enumerate().find_map(|(device, link)| Some((device, link.gids().find(like)?.1)))
        };
        let found = self.find(destination).map_or_else(routed, Ok);
        // These addresses imply no interface, so if routing fails, use the first device with a like address.
        let is_vague =
            means_this_host(ip) || ip.is_multicast() || (is_link_local(ip) && scope_of(destination) == 0);
        found.or_else(|error| first().filter(|_| is_vague).ok_or(error))
    }

    fn find(&self, address: SocketAddr) -> Option<(usize, IpAddr)> {
        let (ip, scope) = (address.ip().to_canonical(), scope_of(address));
        // VLANs share their link-local address, so its scope tells them apart.
        let in_scope =
            |link: &Link| !is_link_local(ip) || scope == 0 || link.ifindex == scope || link.loopback_only;
        let holder = |ip| Some((self.links.iter().position(|link| link.has(ip) && in_scope(link))?, ip));
        // All of 127/8 is this host, and Debian gives the host's name one of those.
        let is_alias = ip.is_ipv4() && ip.is_loopback() && !self.is_default_device_address(ip);
        holder(ip).or_else(|| holder(Ipv4Addr::LOCALHOST.into()).filter(|_| is_alias))
    }
}

/// Returns the source address that the kernel routes from. Connecting a UDP socket sends nothing.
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

#[cfg(test)]
mod tests {
    use super::*;

    fn link(ifindex: u32, addresses: &[&str]) -> Arc<Link> {
        let addresses = addresses.iter().map(|address| address.parse().unwrap()).collect();
        let (name, loopback_only) = (format!("eth{ifindex}"), ifindex == 1);
        Arc::new(Link {
            name,
            ifindex,
            mtu: 1500,
            up: true,
            mac: [0; 6],
            loopback_only,
            addresses,
            subnet: None,
        })
    }

    fn links(links: Vec<Arc<Link>>) -> Links {
        Links { links, default_devices: 1 }
    }

    fn route(links: &Links, source: Option<&str>, destination: &str) -> Result<String, i32> {
        let found = links.route(source.map(|source| source.parse().unwrap()), destination.parse().unwrap());
        found.map(|(device, from, to)| format!("{device}: {from} > {to}")).map_err(|error| error.errno())
    }

    #[test]
    fn the_default_device_reaches_the_hosts_addresses_and_no_others() {
        let links = links(vec![link(1, &["::1", "127.0.0.1", "192.0.2.1"])]);
        assert_eq!(route(&links, None, "192.0.2.1:1").unwrap(), "0: 192.0.2.1 > 192.0.2.1");
        assert_eq!(route(&links, None, "[::ffff:192.0.2.1]:1").unwrap(), "0: 192.0.2.1 > 192.0.2.1");
        assert_eq!(route(&links, None, "127.0.1.1:1").unwrap(), "0: 127.0.0.1 > 127.0.0.1");
        assert_eq!(route(&links, Some("192.0.2.1:0"), "192.0.2.2:1"), Err(libc::ENETUNREACH));
        assert_eq!(route(&links, Some("[::1]:0"), "192.0.2.1:1"), Err(libc::EINVAL));
    }

    #[test]
    fn a_network_device_answers_to_localhost_but_does_not_listen_as_it() {
        let links = links(vec![link(2, &["fe80::1", "192.0.2.1"])]);
        assert_eq!(route(&links, None, "127.0.0.1:1").unwrap(), "0: 192.0.2.1 > 192.0.2.1");
        assert_eq!(links.locate("127.0.0.1:1".parse().unwrap()).unwrap_err().errno(), libc::ENODEV);
    }

    #[test]
    fn the_address_of_a_removed_default_device_is_not_taken_for_anothers() {
        for (removed, left) in [("127.0.0.1", "127.0.0.2"), ("127.0.0.2", "127.0.0.1")] {
            let links = Links { links: vec![link(1, &[]), link(1, &[left])], default_devices: 2 };
            for source in [None, Some(&*format!("{left}:0"))] {
                assert_eq!(
                    route(&links, source, &format!("{removed}:1")).unwrap(),
                    format!("1: {left} > {removed}")
                );
            }
            assert_eq!(route(&links, Some(&format!("{removed}:0")), &format!("{left}:1")), Err(libc::ENODEV));
        }
    }

    #[test]
    fn an_empty_gid_index_is_no_address() {
        let links = links(vec![link(2, &["::", "192.0.2.1", "2001:db8::1"])]);
        assert_eq!(route(&links, None, "[::]:1").unwrap(), "0: 2001:db8::1 > 2001:db8::1");
    }

    #[test]
    fn a_scope_chooses_between_devices_with_one_link_local_address() {
        let links = links(vec![link(2, &["fe80::1"]), link(3, &["fe80::1"])]);
        assert_eq!(route(&links, Some("[fe80::1%3]:0"), "[fe80::2%3]:1").unwrap(), "1: fe80::1 > fe80::2");
    }
}
