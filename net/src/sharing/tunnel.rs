//! A packet inside another datagram, with the IP and UDP headers that its ICRC covers. It never leaves the host.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use crate::Datagrams;

/// A BTH for QP 0, which RoCE does not have, with an opcode that is left to manufacturers.
const MARK: [u8; 8] = [0xfe, 0, 0, 0, 0, 0, 0, 0];

pub(crate) fn wrap(packet: &Datagrams<'_>) -> Vec<u8> {
    let Datagrams { source, destination, destination_port, traffic_class, hop_limit, bytes, .. } = *packet;
    let ports = [source.port(), destination_port].map(u16::to_be_bytes);
    let addresses = [source.ip(), destination].map(|ip| as_ipv6(ip).octets());
    [&MARK, addresses.as_flattened(), ports.as_flattened(), &[traffic_class, hop_limit], bytes].concat()
}

pub(super) fn unwrap(bytes: &[u8]) -> Option<Datagrams<'_>> {
    let (&source, rest) = bytes.strip_prefix(&MARK)?.split_first_chunk::<16>()?;
    let (&destination, rest) = rest.split_first_chunk::<16>()?;
    let (&[a, b, c, d, traffic_class, hop_limit], bytes) = rest.split_first_chunk()?;
    let [source, destination] = [source, destination].map(|ip| IpAddr::from(ip).to_canonical());
    (!bytes.is_empty() && source.is_ipv4() == destination.is_ipv4()).then_some(Datagrams {
        source: SocketAddr::new(source, u16::from_be_bytes([a, b])),
        destination,
        destination_port: u16::from_be_bytes([c, d]),
        traffic_class,
        hop_limit,
        segment_size: bytes.len(),
        bytes,
        waited: Duration::ZERO,
        follows_overflow: false,
    })
}

/// Returns the IPv4 group through which an IPv6 group's packets are tunnelled, since loopback has no route for them.
pub(crate) fn outer_group_of(group: IpAddr) -> IpAddr {
    let [.., b, c, d] = as_ipv6(group).octets();
    Ipv4Addr::new(239, b, c, d).into()
}

pub(super) fn as_ipv6(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}
