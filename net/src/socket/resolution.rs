//! Which destinations wait for address resolution: ARP, or IPv6's neighbour discovery.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NlasIterator, parse_ip};
use rustix::io::retry_on_intr;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::fork::descriptor::Private;
use crate::netlink::Address;

const MESSAGE_HEADER: usize = 16;
/// The size of both `ndmsg` and `rtmsg`.
const HEADER: usize = 12;
/// A gateway of the other family, after two bytes that name the family.
const RTA_VIA: u16 = 18;

/// The neighbours on one interface that the kernel is asking for, and queues packets for meanwhile.
pub(super) struct Unresolved {
    socket: Private<OwnedFd>,
    buffer: Vec<u8>,
    source: Address,
    neighbours: BTreeSet<IpAddr>,
}

impl Unresolved {
    pub fn on_interface_of(source: Address) -> io::Result<Unresolved> {
        let open = || net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None);
        let (socket, buffer) = (Private::open(open)?, vec![0; 32 << 10]);
        let mut this = Unresolved { socket, buffer, source, neighbours: BTreeSet::new() };
        let parse = |body: &[u8]| {
            let header = body.first_chunk::<HEADER>()?;
            let is_here = header[4..8] == source.interface.to_ne_bytes();
            let is_incomplete = u16::from_ne_bytes([header[8], header[9]]) & libc::NUD_INCOMPLETE != 0;
            parse_ip(attribute(body, libc::NDA_DST).filter(|_| is_here && is_incomplete)?).ok()
        };
        this.neighbours =
            this.ask(libc::RTM_GETNEIGH, NLM_F_DUMP, &[0; HEADER], parse)?.into_iter().collect();
        Ok(this)
    }

    /// Whether packets for `destination` wait, for that host itself or for its gateway.
    pub fn holds_up(&mut self, destination: IpAddr) -> bool {
        self.neighbours.contains(&destination)
            || !self.neighbours.is_empty()
                && self.gateway(destination).is_some_and(|gateway| self.neighbours.contains(&gateway))
    }

    fn gateway(&mut self, destination: IpAddr) -> Option<IpAddr> {
        let (family, bits) = if destination.is_ipv4() { (libc::AF_INET, 32) } else { (libc::AF_INET6, 128) };
        let mut body = vec![0; HEADER];
        body[..3].copy_from_slice(&[family as u8, bits, bits]);
        let attributes = [
            (libc::RTA_DST, octets(destination)),
            (libc::RTA_SRC, octets(self.source.ip)),
            (libc::RTA_OIF, self.source.interface.to_ne_bytes().into()),
        ];
        for (kind, value) in attributes {
            body.extend([4 + value.len() as u16, kind].map(u16::to_ne_bytes).as_flattened());
            body.extend(value);
        }
        let parse = |body: &[u8]| {
            parse_ip(attribute(body, libc::RTA_GATEWAY).or_else(|| attribute(body, RTA_VIA)?.get(2..))?).ok()
        };
        self.ask(libc::RTM_GETROUTE, 0, &body, parse).ok()?.pop()
    }

    fn ask<T>(
        &mut self,
        kind: u16,
        flags: u16,
        body: &[u8],
        parse: impl Fn(&[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let len = ((MESSAGE_HEADER + body.len()) as u32).to_ne_bytes();
        let request = [&len[..], &kind.to_ne_bytes(), &(NLM_F_REQUEST | flags).to_ne_bytes(), &[0; 8], body];
        net::send(&self.socket, &request.concat(), SendFlags::empty())?;
        let mut found = Vec::new();
        loop {
            let (len, _) =
                retry_on_intr(|| net::recv(&self.socket, &mut self.buffer[..], RecvFlags::DONTWAIT))?;
            let mut rest = &self.buffer[..len];
            while let Ok(message) = NetlinkBuffer::new(rest) {
                if matches!(i32::from(message.message_type()), libc::NLMSG_DONE | libc::NLMSG_ERROR) {
                    return Ok(found);
                }
                found.extend(parse(message.payload()));
                rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
            }
            if flags & NLM_F_DUMP == 0 {
                return Ok(found);
            }
        }
    }
}

fn attribute(body: &[u8], kind: u16) -> Option<&[u8]> {
    Some(NlasIterator::new(body.get(HEADER..)?).ok()?.find(|it| it.kind_bare() == kind)?.value())
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}
