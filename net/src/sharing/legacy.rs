//! Keeps urxe 0.1 and this version off each other's UDP port. 0.1 has every process of a host in one
//! `SO_REUSEPORT` group, whose program it would replace.

use std::io;
use std::net::{IpAddr, SocketAddr};

use socket2::{Domain, Socket, Type};

use super::names::Listing;
use crate::descriptor::Private;

pub(super) fn is_running(listing: &Listing) -> bool {
    !listing.after("qp/").is_empty()
}

/// A socket that makes 0.1 fail to bind `address`, which this process has just bound. It gets no packets.
///
/// The kernel decides a bind by the newest IPv4 socket that overlaps with it. This one has no `SO_REUSEPORT`, and
/// only a bind with `SO_REUSEADDR`, which 0.1 does not set, looks past it.
pub(crate) fn fence(address: SocketAddr) -> io::Result<Private<Socket>> {
    let socket = Private::open(|| Socket::new(Domain::IPV4, Type::DGRAM, None))?;
    socket.bind_device(Some(b"lo"))?;
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(true)?;
    socket.bind(&address.into())?;
    socket.set_reuse_port(false)?;
    Ok(socket)
}

/// Whether sockets of two users have `address`. `SO_REUSEADDR` looks past another user's too, which could then
/// take the packets.
pub(crate) fn has_two_users(address: SocketAddr) -> bool {
    let IpAddr::V4(ip) = address.ip() else { return false };
    // An IPv6 socket that has it shows it at the end of a mapped address.
    let local = format!("{:08X}:{:04X}", u32::from_ne_bytes(ip.octets()), address.port());
    let tables = super::read_table("udp") + &super::read_table("udp6");
    let rows = tables.lines().filter(|row| row.contains(&local)).map(str::split_ascii_whitespace);
    let mut users =
        rows.filter_map(|mut row| row.nth(1).filter(|field| field.ends_with(&local)).and(row.nth(5)));
    let first = users.next();
    users.any(|user| Some(user) != first)
}
