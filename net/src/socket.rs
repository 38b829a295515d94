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
/// How many ports an address sends from, towards other hosts.
pub(crate) const SOURCE_PORTS: usize = 8;
/// Cards and kernel rxe send from this port up.
const FIRST_SOURCE_PORT: u16 = 0xc000;
const BIND_ATTEMPTS: usize = 32;

/// A socket bound to one address of the device, or to a multicast group.
#[derive(Debug)]
pub(crate) struct UdpSocket {
    socket: Private<Socket>,
    /// With the scope of a link-local address.
    pub local: SocketAddr,
    /// The scope of link-local destinations.
    pub ifindex: u32,
    /// Where its datagrams go. It differs from the local port on a socket that only sends.
    destination_port: u16,
    /// Sockets on the same address that only send, each opened when first needed. `None` if that failed.
    senders: [OnceLock<Option<Box<UdpSocket>>>; SOURCE_PORTS],
    /// That of its first unicast send, which it keeps: a control message would slow each one.
    hop_limit: OnceLock<u8>,
}

impl UdpSocket {
    /// Joins the `SO_REUSEPORT` group of `address`.
    pub fn unicast(link: &Link, address: Address, port: u16) -> io::Result<UdpSocket> {
        let this = UdpSocket::receiving(link, address, port)?;
        let socket = &*this.socket;
        this.prepare_to_send()?;
        socket.set_reuse_port(true)?;
        optional("UDP_GRO", set_option(socket, SOL_UDP, libc::UDP_GRO, 1));
        let hops = Route::DEFAULT_HOP_LIMIT.into();
        if address.ip.is_ipv4() {
            socket.set_multicast_ttl_v4(hops)?;
            sys::set_multicast_interface_v4(socket, link.ifindex)?;
        } else {
            optional("multicast hops", socket.set_multicast_hops_v6(hops));
            optional("multicast interface", socket.set_multicast_if_v6(address.interface));
        }
        socket.bind(&this.local.into())?;
        Ok(this)
    }

    /// Every such socket on the host gets its own copy of each datagram.
    pub fn multicast(link: &Link, group: IpAddr, port: u16) -> io::Result<UdpSocket> {
        let this = UdpSocket::receiving(link, Address { ip: group, interface: link.ifindex }, port)?;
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

    fn receiving(link: &Link, address: Address, port: u16) -> io::Result<UdpSocket> {
        let local = match address.ip {
            IpAddr::V6(ip) if is_link_local(address.ip) || ip.is_multicast() => {
                SocketAddrV6::new(ip, port, 0, address.interface).into()
            }
            ip => SocketAddr::new(ip, port),
        };
        let this = UdpSocket::unbound(local, address.interface)?;
        let socket = &*this.socket;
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
        Ok(this)
    }

    fn unbound(local: SocketAddr, ifindex: u32) -> io::Result<UdpSocket> {
        Ok(UdpSocket {
            socket: Private::open(|| Socket::new(Domain::for_address(local), Type::DGRAM, None))?,
            local,
            ifindex,
            destination_port: local.port(),
            senders: Default::default(),
            hop_limit: OnceLock::new(),
        })
    }

    /// The socket stays unconnected and sets DF, which is what makes the IPv4 identification predictable.
    fn prepare_to_send(&self) -> io::Result<()> {
        let socket = &*self.socket;
        let (class, hops) = (Route::DEFAULT_TRAFFIC_CLASS.into(), Route::DEFAULT_HOP_LIMIT.into());
        if self.local.is_ipv4() {
            socket.set_tos_v4(class)?;
            socket.set_ttl_v4(hops)?;
            optional("DF", set_option(socket, SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO));
        } else {
            socket.set_tclass_v6(class)?;
            socket.set_unicast_hops_v6(hops)?;
            optional("DF", set_option(socket, SOL_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO));
        }
        socket.set_send_buffer_size(BUFFER)
    }

    /// One of the [`SOURCE_PORTS`] of this socket's address. If that cannot be had, its own port, from then on.
    #[inline]
    pub fn source_port(&self, index: usize) -> u16 {
        let open = || {
            let report =
                |error: &io::Error| tracing::info!(%error, "some QPs send from the device's own port");
            self.open_sender().inspect_err(report).ok().map(Box::new)
        };
        self.senders[index].get_or_init(open).as_deref().unwrap_or(self).local.port()
    }

    /// The socket behind a port that [`Self::source_port`] gave, or behind its own.
    #[inline]
    pub fn at_port(&self, port: u16) -> Option<&UdpSocket> {
        let senders = self.senders.iter().filter_map(|sender| sender.get()?.as_deref());
        [self].into_iter().chain(senders).find(|socket| socket.local.port() == port)
    }

    #[cold]
    fn open_sender(&self) -> io::Result<UdpSocket> {
        let mut sender = UdpSocket::unbound(self.local, self.ifindex)?;
        sender.prepare_to_send()?;
        // Nothing reads it, so where a sandbox ignores the filter, the least buffer bounds what piles up.
        let drop_all = Program::default().answer(0);
        optional("the filter", sys::attach(&*sender.socket, libc::SO_ATTACH_FILTER, drop_all.instructions()));
        sender.socket.set_recv_buffer_size(0)?;
        // The thread's generator would give a forked child the ports of its parent.
        let mut random = fastrand::Rng::with_seed(fastrand::u64(..) ^ u64::from(std::process::id()));
        for _ in 0..BIND_ATTEMPTS {
            sender.local.set_port(random.u16(FIRST_SOURCE_PORT..));
            match sender.socket.bind(&sender.local.into()) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                bound => return bound.map(|()| sender),
            }
        }
        Err(io::ErrorKind::AddrInUse.into())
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
        Envelope::new(route, self.destination_port, self.ifindex, own_hop_limit, segment_size)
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
