//! The pcap format, with Linux's "cooked" link header, which tells sent packets from received ones.

use std::net::IpAddr;
use std::time::Duration;

use rxe_core::fault::Direction;
use rxe_core::wire::{Envelope, GRH_LEN, grh};

/// Little-endian: the magic number of nanosecond times, version 2.4, two unused words, the longest
/// record (256 KiB) and the link type (113).
pub(super) const FILE_HEADER: [u8; 24] =
    [0x4d, 0x3c, 0xb2, 0xa1, 2, 0, 4, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 4, 0, 113, 0, 0, 0];

const RECORD_HEADER_LEN: usize = 16;
const LINK_HEADER_LEN: usize = 16;
const UDP_LEN: usize = 8;
const OUTGOING: u8 = 4;
/// The middle of the link header: no hardware type and an empty address, whose unused bytes mark our records.
const MARK: [u8; 12] = *b"\xff\xfe\0\0urxe\0\0\0\0";

pub(super) fn build(
    record: &mut Vec<u8>,
    time: Duration,
    direction: Direction,
    envelope: &Envelope,
    identification: u16,
    packet: &[u8],
) {
    let grh = grh(&envelope.route, identification, packet.len());
    let (protocol, ip) = match envelope.route.source {
        IpAddr::V4(_) => (libc::ETH_P_IP, &grh[GRH_LEN / 2..]),
        IpAddr::V6(_) => (libc::ETH_P_IPV6, &grh[..]),
    };
    let len = (LINK_HEADER_LEN + ip.len() + UDP_LEN + packet.len()) as u32;
    record.clear();
    record
        .extend([time.as_secs() as u32, time.subsec_nanos(), len, len].map(u32::to_le_bytes).as_flattened());
    record.extend([0, if direction == Direction::Out { OUTGOING } else { 0 }]);
    record.extend(MARK);
    record.extend((protocol as u16).to_be_bytes());
    record.extend(ip);
    let mut udp = [envelope.source_port, envelope.destination_port, (UDP_LEN + packet.len()) as u16, 0];
    // RoCEv2 leaves the checksum out, but IPv6 dissectors take that for an error.
    if envelope.route.source.is_ipv6() {
        udp[3] = checksum(&ip[8..], udp, packet);
    }
    record.extend(udp.map(u16::to_be_bytes).as_flattened());
    record.extend(packet);
}

fn checksum(addresses: &[u8], udp: [u16; 4], packet: &[u8]) -> u16 {
    let pairs = addresses.chunks(2).chain(packet.chunks(2));
    let words = pairs.map(|pair| u16::from_be_bytes([pair[0], pair.get(1).copied().unwrap_or(0)]));
    let sum: u64 = words.chain(udp).chain([libc::IPPROTO_UDP as u16, udp[2]]).map(u64::from).sum();
    0xffff - (sum % 0xffff) as u16
}

/// The result of parsing at some offset in a capture file.
pub(super) enum Found<'a> {
    /// A record of this length, with its packet if it is an outgoing one.
    Record(usize, Option<&'a [u8]>),
    /// The start of a record, or too little to tell.
    Part,
    Nothing,
}

pub(super) fn parse(bytes: &[u8]) -> Found<'_> {
    let Some((head, _)) = bytes.split_first_chunk::<{ RECORD_HEADER_LEN + LINK_HEADER_LEN }>() else {
        return Found::Part;
    };
    let link = &head[RECORD_HEADER_LEN..];
    let len = RECORD_HEADER_LEN + u32::from_le_bytes([head[8], head[9], head[10], head[11]]) as usize;
    let ip_len = if link[14..] == (libc::ETH_P_IP as u16).to_be_bytes() { GRH_LEN / 2 } else { GRH_LEN };
    let start = head.len() + ip_len + UDP_LEN;
    if link[2..14] != MARK || !(start..=start + usize::from(u16::MAX)).contains(&len) {
        return Found::Nothing;
    }
    bytes
        .get(start..len)
        .map_or(Found::Part, |packet| Found::Record(len, (link[1] == OUTGOING).then_some(packet)))
}
