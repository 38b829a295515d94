//! UDP sockets as RoCEv2 needs them.

mod egress;
mod flows;
mod resolution;

use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::AtomicU32;
use std::sync::{Mutex, MutexGuard, OnceLock};

use egress::Egress;
use libc::{SOL_IP, SOL_IPV6, SOL_UDP};
use socket2::{Domain, InterfaceIndexOrAddress, Socket, Type};

use crate::bpf::Program;
use crate::fork::descriptor::{self, Private};
use crate::gids::is_link_local;
use crate::netlink::Address;
use crate::sys::{self, MessageHeader, set_option};
use crate::{Link, Route, lock};

/// The size to ask for, for both socket buffers. The kernel grants no more than `rmem_max` and `wmem_max`.
const BUFFER: usize = 8 << 20;
/// How many ports an address sends from, towards other hosts.
pub(crate) const SOURCE_PORTS: usize = 8;
/// Cards and kernel rxe send from this port up.
const FIRST_SOURCE_PORT: u16 = 0xc000;
/// The ports of ranges of QP numbers start above Linux's ephemeral ones.
pub(crate) const FIRST_RANGE_PORT: u16 = 61_000;
const BIND_ATTEMPTS: usize = 32;

/// Which packets a socket is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    /// Packets from this host for one range of QP numbers.
    Range,
    /// Packets to the shared port, which may be for a neighbour.
    Shared,
    Multicast,
    /// The packets of this IPv6 group, in a tunnel.
    Tunnel(IpAddr),
    /// Nothing: the socket only sends, from one of the source ports.
    SendOnly,
}

/// A socket bound to one address of the device, or to a multicast group.
#[derive(Debug)]
pub(crate) struct UdpSocket {
    socket: Private<Socket>,
    /// The bound address and port. A link-local address has its scope.
    pub local: SocketAddr,
    /// The interface of its address, and the scope of link-local destinations.
    pub ifindex: u32,
    pub role: Role,
    /// Whether packets from other hosts must be dropped.
    pub is_host_only: bool,
    /// The kernel's count of dropped packets, as of the last delivery that reported an overflow.
    pub reported_drops: AtomicU32,
    /// Sockets on the same address that only send, each opened when first needed. `None` if that failed.
    senders: [OnceLock<Option<Box<UdpSocket>>>; SOURCE_PORTS],
    /// The socket's own hop limit, taken from its first unicast send. Any other needs a control message, which is
    /// slower.
    hop_limit: OnceLock<u8>,
    /// What has been sent to each destination. Only a send-only socket tracks that.
    egress: Option<Mutex<Egress>>,
    has_checksum: bool,
}

impl AsFd for UdpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl UdpSocket {
    /// Binds the port of a range of QP numbers, exclusively: no other socket of any user can have it meanwhile.
    pub fn of_range(link: &Link, address: Address, port: u16) -> io::Result<UdpSocket> {
        let this = UdpSocket::unicast(link, address, port, Role::Range, true)?;
        if address.ip.is_loopback() {
            // WSL2's mirrored networking has a rule that sends these through Windows.
            this.leave_by(address.interface);
        } else if link.loopback_only && address.ip.is_ipv6() && !sys::has_filter(&*this.socket) {
            // Unlike IPv4, IPv6 lets in a packet that claims to come from one of the host's addresses.
            return Err(io::Error::other("the kernel ignores the filter that keeps other hosts out"));
        }
        this.socket.bind(&this.local.into())?;
        Ok(this)
    }

    /// Joins the `SO_REUSEPORT` group of `address`, which belongs to one user.
    pub fn in_group(link: &Link, address: Address, port: u16) -> io::Result<UdpSocket> {
        let mut this = UdpSocket::unicast(link, address, port, Role::Shared, false)?;
        this.omit_checksum();
        let socket = &*this.socket;
        this.leave_by(address.interface);
        socket.set_reuse_port(true)?;
        socket.bind(&this.local.into())?;
        Ok(this)
    }

    /// Binds the shared port on a loopback address, together with the devices of all users. Only other programs send
    /// there.
    pub fn on_loopback(link: &Link, address: Address, port: u16) -> io::Result<UdpSocket> {
        let this = UdpSocket::unicast(link, address, port, Role::Shared, true)?;
        this.leave_by(address.interface);
        this.socket.set_reuse_address(true)?;
        this.socket.bind(&this.local.into())?;
        Ok(this)
    }

    fn unicast(
        link: &Link,
        address: Address,
        port: u16,
        role: Role,
        is_host_only: bool,
    ) -> io::Result<UdpSocket> {
        let this = UdpSocket::receiving(address, port, role, is_host_only)?;
        let socket = &*this.socket;
        this.prepare_to_send()?;
        optional("UDP_GRO", set_option(socket, SOL_UDP, libc::UDP_GRO, 1));
        let hops = Route::DEFAULT_HOP_LIMIT.into();
        if address.ip.is_ipv4() {
            socket.set_multicast_ttl_v4(hops)?;
            sys::set_multicast_interface_v4(socket, link.ifindex)?;
        } else {
            optional("multicast hops", socket.set_multicast_hops_v6(hops));
            optional("multicast interface", socket.set_multicast_if_v6(address.interface));
        }
        Ok(this)
    }

    /// Joins a multicast group. Every such socket on the host gets its own copy of each datagram.
    pub fn multicast(link: &Link, group: IpAddr, port: u16, role: Role) -> io::Result<UdpSocket> {
        let address = Address { ip: group, interface: link.ifindex };
        let this = UdpSocket::receiving(address, port, role, link.loopback_only)?;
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

    fn receiving(address: Address, port: u16, role: Role, is_host_only: bool) -> io::Result<UdpSocket> {
        let local = match address.ip {
            IpAddr::V6(ip) if is_link_local(address.ip) || ip.is_multicast() => {
                SocketAddrV6::new(ip, port, 0, address.interface).into()
            }
            ip => SocketAddr::new(ip, port),
        };
        let this = UdpSocket { role, is_host_only, ..UdpSocket::unbound(local, address.interface)? };
        let socket = &*this.socket;
        socket.set_recv_buffer_size(BUFFER)?;
        optional("SO_TIMESTAMPNS", set_option(socket, libc::SOL_SOCKET, libc::SO_TIMESTAMPNS, 1));
        optional("SO_RXQ_OVFL", set_option(socket, libc::SOL_SOCKET, libc::SO_RXQ_OVFL, 1));
        if local.is_ipv4() {
            optional("IP_RECVTOS", socket.set_recv_tos_v4(true));
            optional("IP_RECVTTL", set_option(socket, SOL_IP, libc::IP_RECVTTL, 1));
        } else {
            optional("IPV6_RECVTCLASS", socket.set_recv_tclass_v6(true));
            optional("IPV6_RECVHOPLIMIT", socket.set_recv_hoplimit_v6(true));
            // Kernel rxe and hardware send no UDP checksum.
            optional("UDP_NO_CHECK6_RX", set_option(socket, SOL_UDP, libc::UDP_NO_CHECK6_RX, 1));
        }
        if is_host_only {
            let filter = Program::default().when_local(Program::default().ret(u32::MAX)).ret(0);
            optional("the filter", sys::attach(socket, libc::SO_ATTACH_FILTER, filter.instructions()));
        }
        Ok(this)
    }

    fn unbound(local: SocketAddr, ifindex: u32) -> io::Result<UdpSocket> {
        Ok(UdpSocket {
            socket: Private::open(|| Socket::new(Domain::for_address(local), Type::DGRAM, None))?,
            local,
            ifindex,
            role: Role::SendOnly,
            is_host_only: true,
            reported_drops: 0.into(),
            senders: Default::default(),
            hop_limit: OnceLock::new(),
            egress: None,
            has_checksum: true,
        })
    }

    /// Makes an IPv4 socket send no UDP checksum, as cards do. No GRO then merges and renumbers its datagrams, and the
    /// kernel refuses it GSO.
    fn omit_checksum(&mut self) {
        self.has_checksum =
            self.local.is_ipv6() || !sys::has_effect(&*self.socket, libc::SOL_SOCKET, libc::SO_NO_CHECK, 1);
    }

    /// See [`descriptor::close_in_place`].
    pub fn close_in_place(&self, placeholder: impl AsFd) -> io::Result<()> {
        descriptor::close_in_place(&self.socket, placeholder)
    }

    #[inline]
    pub fn has_checksum(&self) -> bool {
        self.has_checksum
    }

    /// Pins the outgoing interface, which binding an address alone does not do.
    fn leave_by(&self, ifindex: u32) {
        optional("the outgoing interface", leave_by(&*self.socket, self.local.ip(), ifindex));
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

    /// Returns the send-only socket with this index on the same address, and opens it if need be. If that fails, this
    /// socket takes its place for good, so that a QP's source port never changes.
    #[inline]
    pub fn sender(&self, index: usize, uses_gso: bool) -> &UdpSocket {
        let open = || {
            let report =
                |error: &io::Error| tracing::info!(%error, "some QPs send from the device's own port");
            self.open_sender(uses_gso).inspect_err(report).ok().map(Box::new)
        };
        self.senders[index].get_or_init(open).as_deref().unwrap_or(self)
    }

    /// Returns the socket bound to `port`, among this one and its send-only sockets.
    #[inline]
    pub fn at_port(&self, port: u16) -> Option<&UdpSocket> {
        let senders = self.senders.iter().filter_map(|sender| sender.get()?.as_deref());
        [self].into_iter().chain(senders).find(|socket| socket.local.port() == port)
    }

    #[cold]
    fn unbound_sender(&self, has_checksum: bool) -> io::Result<UdpSocket> {
        let mut sender = UdpSocket::unbound(self.local, self.ifindex)?;
        sender.prepare_to_send()?;
        if !has_checksum {
            sender.omit_checksum();
        }
        sender.leave_by(self.ifindex);
        if self.local.is_ipv6() {
            // IPv6 would still take a route with a lower metric. This needs Linux 5.7, and limits what is received.
            let bound =
                set_option(&*sender.socket, libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX, self.ifindex as i32);
            optional("SO_BINDTOIFINDEX", bound);
        }
        // Nothing reads it, so where a sandbox ignores the filter, the least buffer bounds what piles up.
        let drop_all = Program::default().ret(0);
        optional("the filter", sys::attach(&*sender.socket, libc::SO_ATTACH_FILTER, drop_all.instructions()));
        sender.socket.set_recv_buffer_size(0)?;
        Ok(sender)
    }

    #[cold]
    fn open_sender(&self, uses_gso: bool) -> io::Result<UdpSocket> {
        let mut sender = self.unbound_sender(uses_gso)?;
        sender.egress = Some(Egress::new(self.address(), sender.socket.send_buffer_size()?).into());
        // The thread's generator would give a forked child the ports of its parent.
        let mut random = fastrand::Rng::with_seed(fastrand::u64(..) ^ u64::from(std::process::id()));
        for _ in 0..BIND_ATTEMPTS {
            sender.local.set_port(random.u16(FIRST_SOURCE_PORT..FIRST_RANGE_PORT));
            match sender.socket.bind(&sender.local.into()) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                bound => return bound.map(|()| sender),
            }
        }
        Err(io::ErrorKind::AddrInUse.into())
    }

    /// `None` unless this is one of the sockets that only send.
    #[inline]
    pub fn egress(&self) -> Option<MutexGuard<'_, Egress>> {
        self.egress.as_ref().map(lock)
    }

    /// Replaces the socket to get an empty send buffer, if packets for dead hosts fill the old one or it `is_stalled`
    /// for any reason. Returns whether it did.
    #[cold]
    pub fn unblock(&self, is_stalled: bool) -> bool {
        let Some(mut egress) = self.egress() else { return false };
        if !is_stalled && !egress.is_held_by_dead_hosts() {
            return false;
        }
        let replaced = self.replace();
        tracing::debug!(local = %self.local, is_stalled, ?replaced, "replacing a socket whose send buffer is held");
        egress.flows.keep_charges(|_| false);
        replaced.is_ok()
    }

    /// Puts a new socket behind the same descriptor and port. What the old one has queued still goes, if it can.
    fn replace(&self) -> io::Result<()> {
        let new = self.unbound_sender(self.has_checksum)?;
        if let Some(&hop_limit) = self.hop_limit.get() {
            new.adopt(hop_limit);
        }
        // Both have the port for a moment, so that other threads can send throughout.
        let take_over = || {
            self.socket.set_reuse_address(true)?;
            new.socket.set_reuse_address(true)?;
            new.socket.bind(&self.local.into())?;
            sys::duplicate_onto(&*new.socket, &*self.socket)
        };
        take_over().and(self.socket.set_reuse_address(false))
    }

    #[inline]
    pub fn raw(&self) -> RawFd {
        self.socket.raw()
    }

    pub fn address(&self) -> Address {
        Address { ip: self.local.ip(), interface: self.ifindex }
    }

    /// Sends a datagram to another port of its own address.
    pub fn send_on_host(&self, port: u16, bytes: &[u8]) {
        // Any hop limit will do, so the socket's is left for real traffic to choose.
        let route = Route::new(self.local.ip(), self.local.ip());
        if let Err(error) =
            MessageHeader::new(&route, port, self.ifindex, route.hop_limit, None).send(self.raw(), bytes)
        {
            tracing::debug!(local = %self.local, port, %error, "a datagram for a neighbour is lost");
        }
    }

    #[inline]
    pub fn message_header(&self, route: &Route, port: u16, segment_size: Option<u16>) -> MessageHeader {
        let own_hop_limit = match route.destination.is_multicast() {
            true => Route::DEFAULT_HOP_LIMIT,
            false => *self.hop_limit.get_or_init(|| self.adopt(route.hop_limit)),
        };
        MessageHeader::new(route, port, self.ifindex, own_hop_limit, segment_size)
    }

    /// Tries to make `hop_limit` the socket's own, and returns the one that it has afterwards.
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
        sys::has_effect(&*self.socket, SOL_UDP, libc::UDP_SEGMENT, 0)
    }

    /// Whether the kernel runs this host-only socket's filter. One that does not runs no steering program either.
    pub fn has_filter(&self) -> bool {
        sys::has_filter(&*self.socket)
    }

    /// Replaces the program that chooses among the sockets of this one's `SO_REUSEPORT` group.
    pub fn steer(&self, program: &Program) -> io::Result<()> {
        sys::attach(&*self.socket, libc::SO_ATTACH_REUSEPORT_CBPF, program.instructions())
    }
}

/// Makes a socket of the family of `address` send through the interface with this index.
pub fn leave_by(socket: &impl AsRawFd, address: IpAddr, ifindex: u32) -> io::Result<()> {
    let (level, name) =
        if address.is_ipv4() { (SOL_IP, libc::IP_UNICAST_IF) } else { (SOL_IPV6, libc::IPV6_UNICAST_IF) };
    set_option(socket, level, name, ifindex.to_be() as i32)
}

/// Logs and ignores a failure to set `option`. Sandboxes lack some options, and traffic flows without them.
fn optional(option: &str, result: io::Result<()>) {
    if let Err(error) = result {
        tracing::debug!(%error, "going on without {option}");
    }
}
