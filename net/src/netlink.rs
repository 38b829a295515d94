//! Interfaces, addresses, routes and the neighbour table, from rtnetlink.
//! `getifaddrs` does not say which addresses are tentative.

use std::io;
use std::net::IpAddr;
use std::os::fd::{OwnedFd, RawFd};

use netlink_packet_core::{
    ErrorBuffer, NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NlasIterator, parse_ip, parse_u32,
};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::fork::descriptor::Private;

const MESSAGE_HEADER: usize = 16;
const LINK_HEADER: usize = 16;
const ADDRESS_HEADER: usize = 8;
const ROUTE_HEADER: usize = 12;
const NEIGHBOUR_HEADER: usize = 12;
/// A route's gateway of the other address family, after two bytes that name the family.
const RTA_VIA: u16 = 18;

#[derive(Clone, Debug, Default)]
pub(crate) struct Interface {
    pub name: String,
    pub index: u32,
    pub mtu: u32,
    pub mac: [u8; 6],
    /// The operational state is "down", which follows the carrier with a delay.
    is_marked_down: bool,
    flags: u32,
}

impl Interface {
    pub fn is_loopback(&self) -> bool {
        self.has(libc::IFF_LOOPBACK)
    }

    pub fn is_enabled(&self) -> bool {
        self.has(libc::IFF_UP)
    }

    /// Whether the interface can carry packets. `IFF_RUNNING` alone lags the carrier by up to a second.
    pub fn is_up(&self) -> bool {
        self.is_enabled() && self.has(libc::IFF_RUNNING | libc::IFF_LOWER_UP)
    }

    /// Whether the carrier has just come, so that IPv6 has yet to make the link-local address.
    pub fn is_coming_up(&self) -> bool {
        self.has(libc::IFF_LOWER_UP) && self.is_marked_down
    }

    fn has(&self, flags: i32) -> bool {
        self.flags & flags as u32 != 0
    }

    fn parse(body: &[u8]) -> Option<Interface> {
        let find = |kind| attribute(body, LINK_HEADER, kind);
        let is_down = |&state| [libc::IF_OPER_DOWN, libc::IF_OPER_LOWERLAYERDOWN].contains(&i32::from(state));
        Some(Interface {
            name: String::from_utf8_lossy(find(libc::IFLA_IFNAME)?).trim_end_matches('\0').to_owned(),
            index: word(body, 4)?,
            mtu: word(find(libc::IFLA_MTU)?, 0)?,
            mac: find(libc::IFLA_ADDRESS).and_then(|mac| mac.try_into().ok()).unwrap_or_default(),
            is_marked_down: find(libc::IFLA_OPERSTATE).and_then(<[u8]>::first).is_some_and(is_down),
            flags: word(body, 8)?,
        })
    }
}

/// An address of this host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Address {
    pub ip: IpAddr,
    pub interface: u32,
}

/// An address as the kernel lists it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Assigned {
    pub address: Address,
    /// The length of its subnet's prefix, in bits.
    pub prefix: u8,
    /// The address is still being checked for duplicates, and cannot be bound yet.
    pub is_tentative: bool,
}

impl Assigned {
    fn parse(body: &[u8]) -> Option<Assigned> {
        let flags = u32::from(*body.get(2)?);
        if flags & libc::IFA_F_DADFAILED != 0 || ![libc::AF_INET, libc::AF_INET6].contains(&body[0].into()) {
            return None;
        }
        let find = |kind| attribute(body, ADDRESS_HEADER, kind);
        // On a point-to-point link IFA_ADDRESS is the far end.
        let ip = parse_ip(find(libc::IFA_LOCAL).or_else(|| find(libc::IFA_ADDRESS))?).ok()?;
        (!ip.is_multicast()).then_some(Assigned {
            address: Address { ip, interface: word(body, 4)? },
            prefix: body[1],
            is_tentative: flags & libc::IFA_F_TENTATIVE != 0,
        })
    }
}

pub(crate) fn interfaces() -> io::Result<Vec<Interface>> {
    dump(libc::RTM_GETLINK, LINK_HEADER, Interface::parse)
}

pub(crate) fn addresses() -> io::Result<Vec<Assigned>> {
    dump(libc::RTM_GETADDR, ADDRESS_HEADER, Assigned::parse)
}

/// Returns the interface of the main table's default route: IPv4 before IPv6, then the lowest metric.
pub(crate) fn default_route() -> io::Result<Option<u32>> {
    fn parse(body: &[u8]) -> Option<(u8, u32, u32)> {
        let &[family, 0, _, _, libc::RT_TABLE_MAIN, _, _, libc::RTN_UNICAST] = body.first_chunk()? else {
            return None;
        };
        let find = |kind, at| word(attribute(body, ROUTE_HEADER, kind)?, at);
        let interface = find(libc::RTA_OIF, 0).or_else(|| find(libc::RTA_MULTIPATH, 4))?;
        Some((family, find(libc::RTA_PRIORITY, 0).unwrap_or(0), interface))
    }
    Ok(dump(libc::RTM_GETROUTE, ROUTE_HEADER, parse)?.into_iter().min().map(|(.., interface)| interface))
}

/// An entry of the kernel's table for ARP and IPv6 neighbour discovery.
pub(crate) struct NeighbourEntry {
    pub ip: IpAddr,
    /// A set of `NUD_*` bits.
    state: u16,
}

impl NeighbourEntry {
    /// Whether the kernel is asking for the host's MAC address, and queues packets for it meanwhile.
    pub fn is_incomplete(&self) -> bool {
        self.state & libc::NUD_INCOMPLETE != 0
    }

    /// Whether the kernel has asked for the host's MAC address, with no answer so far.
    pub fn is_unanswered(&self) -> bool {
        self.state & (libc::NUD_INCOMPLETE | libc::NUD_FAILED) != 0
    }
}

/// A socket for questions to the kernel.
pub(crate) struct Client {
    socket: Private<OwnedFd>,
    buffer: Vec<u8>,
}

impl Client {
    pub fn open() -> io::Result<Client> {
        Ok(Client { socket: route_socket()?, buffer: vec![0; 32 << 10] })
    }

    /// Returns the neighbour table of an interface, for both address families.
    pub fn neighbour_table(&mut self, interface: u32) -> io::Result<Vec<NeighbourEntry>> {
        self.ask(libc::RTM_GETNEIGH, NLM_F_DUMP, &[0; NEIGHBOUR_HEADER], |body| {
            let state = u16::from_ne_bytes(*body.get(8..)?.first_chunk()?);
            let ip = parse_ip(attribute(body, NEIGHBOUR_HEADER, libc::NDA_DST)?).ok()?;
            (word(body, 4)? == interface).then_some(NeighbourEntry { ip, state })
        })
    }

    /// Returns the router through which `interface` reaches `destination`, if the route has one. With a `source`, rules
    /// that match the source address apply too.
    pub fn gateway(&mut self, destination: IpAddr, source: Option<IpAddr>, interface: u32) -> Option<IpAddr> {
        let (family, bits) = if destination.is_ipv4() { (libc::AF_INET, 32) } else { (libc::AF_INET6, 128) };
        let mut body = vec![0; ROUTE_HEADER];
        body[..3].copy_from_slice(&[family as u8, bits, source.map_or(0, |_| bits)]);
        let attributes =
            [(libc::RTA_DST, octets(destination)), (libc::RTA_OIF, interface.to_ne_bytes().into())];
        for (kind, value) in attributes.into_iter().chain(source.map(|ip| (libc::RTA_SRC, octets(ip)))) {
            body.extend([4 + value.len() as u16, kind].map(u16::to_ne_bytes).as_flattened());
            body.extend(value);
        }
        let parse = |body: &[u8]| {
            let find = |kind| attribute(body, ROUTE_HEADER, kind);
            parse_ip(find(libc::RTA_GATEWAY).or_else(|| find(RTA_VIA)?.get(2..))?).ok()
        };
        self.ask(libc::RTM_GETROUTE, NLM_F_ACK, &body, parse).ok()?.pop()
    }

    /// Sends a request, and returns the answers that `parse` takes. `flags` must ask for a dump or an acknowledgement,
    /// since only those mark the end of the answers.
    fn ask<T>(
        &mut self,
        kind: u16,
        flags: u16,
        body: &[u8],
        parse: impl Fn(&[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let (socket, buffer) = (&self.socket, &mut self.buffer);
        let mut request = [&[0; MESSAGE_HEADER], body].concat();
        request[..4].copy_from_slice(&((MESSAGE_HEADER + body.len()) as u32).to_ne_bytes());
        let mut request = NetlinkBuffer::new(request).map_err(io::Error::other)?;
        request.set_message_type(kind);
        request.set_flags(NLM_F_REQUEST | flags);
        net::send(socket, request.inner(), SendFlags::empty())?;

        let mut found = Vec::new();
        loop {
            let (len, _) = retry_on_intr(|| net::recv(socket, &mut buffer[..], RecvFlags::empty()))?;
            let mut rest = &buffer[..len];
            while let Ok(message) = NetlinkBuffer::new(rest) {
                match i32::from(message.message_type()) {
                    libc::NLMSG_DONE => return Ok(found),
                    libc::NLMSG_ERROR => {
                        let error =
                            ErrorBuffer::new(message.payload(), message.flags()).map_err(io::Error::other)?;
                        return match error.code() {
                            0 => Ok(found),
                            code => Err(io::Error::from_raw_os_error(code.wrapping_neg())),
                        };
                    }
                    _ => found.extend(parse(message.payload())),
                }
                rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

/// Becomes readable when any interface or address changes.
#[derive(Debug)]
pub(crate) struct Monitor(Private<OwnedFd>);

impl Monitor {
    pub fn open() -> io::Result<Monitor> {
        let socket = route_socket()?;
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        if let Err(error) = net::bind(&socket, &SocketAddrNetlink::new(0, groups as u32)) {
            tracing::info!(%error, "changes of link and address will go unnoticed");
        }
        Ok(Monitor(socket))
    }

    pub fn raw(&self) -> RawFd {
        self.0.raw()
    }

    /// Discards the messages: asking afresh is simpler, and also right after an overrun.
    pub fn clear(&self) {
        while let Ok(_) | Err(Errno::NOBUFS) = net::recv(&self.0, &mut [0; 1], RecvFlags::DONTWAIT) {}
    }
}

fn route_socket() -> io::Result<Private<OwnedFd>> {
    Private::open(|| net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None))
}

fn dump<T>(kind: u16, header: usize, parse: fn(&[u8]) -> Option<T>) -> io::Result<Vec<T>> {
    Client::open()?.ask(kind, NLM_F_DUMP, &vec![0; header], parse)
}

/// Returns the value of one of the attributes that follow the `header` bytes of a message's body.
fn attribute(body: &[u8], header: usize, kind: u16) -> Option<&[u8]> {
    Some(NlasIterator::new(body.get(header..)?).ok()?.find(|it| it.kind_bare() == kind)?.value())
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    parse_u32(bytes.get(at..at + 4)?).ok()
}
