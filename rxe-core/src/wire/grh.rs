//! The global route header that starts a received datagram's buffer. On RoCEv2 it is the packet's
//! IPv6 header, or twenty zeros and its IPv4 header.

use std::net::IpAddr;

use crate::Route;

pub const GRH_LEN: usize = 40;
const UDP: u8 = libc::IPPROTO_UDP as u8;

pub(super) fn gid(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

/// Builds the GRH for a packet of `len` bytes that arrived by `route`.
pub fn grh(route: &Route, identification: u16, len: usize) -> [u8; GRH_LEN] {
    let mut grh = [0; GRH_LEN];
    let udp_len = (8 + len) as u16;
    if let (IpAddr::V4(source), IpAddr::V4(destination)) = (route.source, route.destination) {
        let ip = &mut grh[20..];
        ip[..2].copy_from_slice(&[0x45, route.traffic_class]);
        ip[2..4].copy_from_slice(&udp_len.wrapping_add(20).to_be_bytes());
        ip[4..6].copy_from_slice(&identification.to_be_bytes());
        ip[6..10].copy_from_slice(&[0x40, 0, route.hop_limit, UDP]);
        ip[12..16].copy_from_slice(&source.octets());
        ip[16..].copy_from_slice(&destination.octets());
        let checksum = checksum(ip);
        ip[10..12].copy_from_slice(&checksum.to_be_bytes());
    } else {
        grh[..4].copy_from_slice(&(6 << 28 | u32::from(route.traffic_class) << 20).to_be_bytes());
        grh[4..6].copy_from_slice(&udp_len.to_be_bytes());
        grh[6..8].copy_from_slice(&[UDP, route.hop_limit]);
        grh[8..24].copy_from_slice(&gid(route.source));
        grh[24..].copy_from_slice(&gid(route.destination));
    }
    grh
}

/// Returns the route that `grh` describes, or `None` if it is not an IP header.
pub fn route_of_grh(grh: &[u8; GRH_LEN]) -> Option<Route> {
    fn address<const N: usize>(bytes: &[u8]) -> Option<IpAddr>
    where
        IpAddr: From<[u8; N]>,
    {
        bytes.first_chunk().map(|&octets| octets.into())
    }
    if grh[0] >> 4 == 6 {
        let (source, destination) = (address::<16>(&grh[8..])?, address::<16>(&grh[24..])?);
        return Some(Route {
            source,
            destination,
            traffic_class: grh[0] << 4 | grh[1] >> 4,
            hop_limit: grh[7],
            flow_label: 0,
        });
    }
    let ip = &grh[20..];
    let (source, destination) = (address::<4>(&ip[12..])?, address::<4>(&ip[16..])?);
    (ip[0] == 0x45).then_some(Route {
        source,
        destination,
        traffic_class: ip[1],
        hop_limit: ip[8],
        flow_label: 0,
    })
}

fn checksum(header: &[u8]) -> u16 {
    let sum: u32 = header.as_chunks().0.iter().map(|&pair| u32::from(u16::from_be_bytes(pair))).sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    !(folded + (folded >> 16)) as u16
}
