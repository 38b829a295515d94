//! UDP sockets as RoCEv2 needs them.

use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::fd::RawFd;
use std::sync::OnceLock;

use libc::{SOL_IP, SOL_IPV6, SOL_UDP};
use socket2::{Domain, InterfaceIndexOrAddress, Socket, Type};

use crate::bpf::Program;
use crate::descriptor::Private;
use crate::link::is_link_local;
use crate::netlink::Address;
use crate::sys::{self, Envelope, set_option};
use crate::{Link, Route};

/// The kernel grants no more than `rmem_max` and `wmem_max`.
const BUFFER: usize = 8 << 20;

/// A socket bound to one address of the device, or to a multicast group.
#[derive(Debug)]
pub(crate) struct UdpSocket {
    socket: Private<Socket>,
    /// With the scope of a link-local address.
    pub local: SocketAddr,
    /// The scope of link-local destinations.
    pub ifindex: u32,
    /// That of its first unicast send, which it keeps: a control message would slow each one.
    hop_limit: OnceLock<u8>,
}

impl UdpSocket {
    /// Joins the `SO_REUSEPORT` group of `address`. The socket stays unconnected and sets DF, which
    /// is what makes the IPv4 identification predictable.
    pub fn unicast(link: &Link, address: Address, port: u16) -> io::Result<UdpSocket> {
        let this = UdpSocket::new(link, address, port)?;
        let socket = &*this.socket;
        let (class, hops) = (Route::DEFAULT_TRAFFIC_CLASS.into(), Route::DEFAULT_HOP_LIMIT.into());
        socket.set_reuse_port(true)?;
        socket.set_send_buffer_size(BUFFER)?;
        optional("UDP_GRO", set_option(socket, SOL_UDP, libc::UDP_GRO, 1));
        if address.ip.is_ipv4() {
            socket.set_tos_v4(class)?;
            socket.set_ttl_v4(hops)?;
            socket.set_multicast_ttl_v4(hops)?;
            optional("DF", set_option(socket, SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO));
            sys::set_multicast_interface_v4(socket, link.ifindex)?;
        } else {
            socket.set_tclass_v6(class)?;
            socket.set_unicast_hops_v6(hops)?;
            optional("multicast hops", socket.set_multicast_hops_v6(hops));
            optional("DF", set_option(socket, SOL_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO));
            optional("multicast interface", socket.set_multicast_if_v6(address.interface));
        }
        socket.bind(&this.local.into())?;
        Ok(this)
    }

    /// Every such socket on the host gets its own copy of each datagram.
    pub fn multicast(link: &Link, group: IpAddr, port: u16) -> io::Result<UdpSocket> {
        let this = UdpSocket::new(link, Address { ip: group, interface: link.ifindex }, port)?;
        let socket = &*this.socket;
        socket.set_reuse_address(true)?;
        match group {
            IpAddr::V4(group) => {
                optional("IP_MULTICAST_ALL", socket.set_multicast_all_v4(false));
                socket.join_multicast_v4_n(&group, &InterfaceIndexOrAddress::Index(link.ifindex))?;
            }
            IpAddr::V6(group) => {
                // IPv6 does not match a membership's interface by itself.
                optional("SO_BINDTODEVICE", socket.bind_device(Some(link.name.as_bytes())));
                socket.join_multicast_v6(&group, link.ifindex)?;
            }
        }
        socket.bind(&this.local.into())?;
        Ok(this)
    }

    fn new(link: &Link, address: Address, port: u16) -> io::Result<UdpSocket> {
        let local = match address.ip {
            IpAddr::V6(ip) if is_link_local(address.ip) || ip.is_multicast() => {
                SocketAddrV6::new(ip, port, 0, address.interface).into()
            }
            ip => SocketAddr::new(ip, port),
        };
        let private = Private::open(|| Socket::new(Domain::for_address(local), Type::DGRAM, None))?;
        let socket = &*private;
        socket.set_recv_buffer_size(BUFFER)?;
        if local.is_ipv4() {
            optional("IP_RECVTOS", socket.set_recv_tos_v4(true));
            optional("IP_RECVTTL", set_option(socket, SOL_IP, libc::IP_RECVTTL, 1));
        } else {
            optional("IPV6_RECVTCLASS", socket.set_recv_tclass_v6(true));
            optional("IPV6_RECVHOPLIMIT", socket.set_recv_hoplimit_v6(true));
            // Kernel rxe and hardware send no UDP checksum.
            optional("UDP_NO_CHECK6_RX", set_option(socket, SOL_UDP, libc::UDP_NO_CHECK6_RX, 1));
        }
        if link.loopback_only {
            let filter = Program::default().when_local(Program::default().answer(u32::MAX)).answer(0);
            let attached = sys::attach(socket, libc::SO_ATTACH_FILTER, filter.instructions());
            // Routing already keeps outsiders from these, unless `route_localnet` is set.
            if address.ip.is_loopback() { optional("the loopback filter", attached) } else { attached? }
        }
        Ok(UdpSocket { socket: private, local, ifindex: address.interface, hop_limit: OnceLock::new() })
    }

    #[inline]
    pub fn raw(&self) -> RawFd {
        self.socket.raw()
    }

    #[inline]
    pub fn envelope(&self, route: &Route, segment_size: Option<u16>) -> Envelope {
        let own_hop_limit = match route.destination.is_multicast() {
            true => Route::DEFAULT_HOP_LIMIT,
            false => *self.hop_limit.get_or_init(|| self.adopt(route.hop_limit)),
        };
        Envelope::new(route, self.local.port(), self.ifindex, own_hop_limit, segment_size)
    }

    /// Gives the hop limit that it has afterwards.
    #[cold]
    fn adopt(&self, hop_limit: u8) -> u8 {
        let set = if self.local.is_ipv4() { Socket::set_ttl_v4 } else { Socket::set_unicast_hops_v6 };
        let adopted = set(&self.socket, hop_limit.max(1).into());
        adopted.map_or(Route::DEFAULT_HOP_LIMIT, |()| hop_limit)
    }

    /// Ends the membership of a multicast socket ahead of its closing.
    pub fn leave(&self) {
        let left = match self.local.ip() {
            IpAddr::V4(group) => {
                self.socket.leave_multicast_v4_n(&group, &InterfaceIndexOrAddress::Index(self.ifindex))
            }
            IpAddr::V6(group) => self.socket.leave_multicast_v6(&group, self.ifindex),
        };
        optional("leaving the group", left);
    }

    pub fn receive_buffer(&self) -> io::Result<usize> {
        self.socket.recv_buffer_size()
    }

    pub fn has_gso(&self) -> bool {
        set_option(&*self.socket, SOL_UDP, libc::UDP_SEGMENT, 0).is_ok()
    }

    /// Replaces the program that chooses among the sockets of this one's `SO_REUSEPORT` group.
    pub fn steer(&self, program: &Program) -> io::Result<()> {
        sys::attach(&*self.socket, libc::SO_ATTACH_REUSEPORT_CBPF, program.instructions())
    }
}

/// Sandboxes lack some options, and traffic flows without them.
fn optional(option: &str, result: io::Result<()>) {
    if let Err(error) = result {
        tracing::debug!(%error, "going on without {option}");
    }
}
