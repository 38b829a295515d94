//! Checks the network path to a peer.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery};
use rxe_core::cm::{Manager, Offer, Path, PortSpace, Transmit, Transport};
use rxe_core::wire::{Envelope, Header, icrc};
use rxe_core::{Mtu, Qpn, Route};
use urxe::Config;
use urxe_net::{Addressee, Datagrams, GSI, Link, Port, QP_RANGE, Sender, Waiter};

use super::Findings;

/// Long enough for a connection request to be retransmitted twice.
const TIMEOUT: Duration = Duration::from_secs(2);
const ICMP_TIMEOUT: Duration = Duration::from_millis(500);
const ICMP_TRIES: usize = 3;
/// traceroute's first port, which is closed by convention.
const CLOSED_PORT: u16 = 33434;
/// BTH, XRCETH, RETH, immediate data and ICRC.
const MOST_HEADERS: usize = 40;

pub(super) struct RemoteHost {
    /// The peer's IP address, with the UDP port that both devices use.
    address: SocketAddr,
    /// The source address that the routing table selects for the peer.
    source: io::Result<IpAddr>,
}

impl RemoteHost {
    pub fn find(name: &str, config: &Config) -> anyhow::Result<Self> {
        let found = (name.trim().trim_matches(['[', ']']), config.udp_port).to_socket_addrs();
        let advice = || format!("cannot find the peer {name:?}; give its IP address");
        let mut address = found.with_context(advice)?.min_by_key(SocketAddr::is_ipv6).with_context(advice)?;
        address.set_ip(address.ip().to_canonical());
        let is_one_host = !address.ip().is_multicast() && !address.ip().is_unspecified();
        ensure!(is_one_host, "the peer {name:?} is not one host; give its IP address");
        if let (SocketAddr::V6(address), Some(netdev)) = (&mut address, config.netdevs.first())
            && address.scope_id() == 0
        {
            address.set_scope_id(Link::query(Some(netdev))?.ifindex);
        }
        let source = connect(address).and_then(|socket| socket.local_addr()).map(|local| local.ip());
        Ok(Self { address, source })
    }

    /// Selects the interface that routes to the peer, if none was given: the default device cannot leave the
    /// host.
    pub fn choose_interface(&self, config: &mut Config, findings: &mut Findings) {
        let (Ok(source), peer) = (&self.source, self.address.ip()) else { return };
        let mut interfaces = if_addrs::get_if_addrs().into_iter().flatten();
        if config.netdevs.is_empty()
            && *source != peer
            && let Some(interface) = interfaces.find(|it| it.ip() == *source && !it.is_loopback())
        {
            let name = interface.name;
            findings.warn(
                "route",
                format_args!("the default device cannot reach {peer}: run programs with --netdev {name}"),
            );
            config.netdevs.push(name);
        }
    }

    /// Checks the route, the peer's device and the path MTU. `ports` lists the local ports that could be
    /// opened.
    pub fn check(&self, ports: Vec<urxe_net::Config>, findings: &mut Findings) {
        let peer = self.address.ip();
        let source = self.source.as_ref().map_err(|error| {
            format!("there is no route to {peer} ({error}): add one, or for a link-local peer give --netdev")
        });
        let Some(&source) = findings.need("route", source).filter(|_| !ports.is_empty()) else { return };
        let with_link = |port: urxe_net::Config| Some((Link::query(port.netdev.as_deref()).ok()?, port));
        let found = ports.into_iter().filter_map(with_link).find(|(link, _)| link.has(source));
        let advice =
            format!("the route to {peer} leaves from {source}: give that address's interface to --netdev");
        let Some((link, port)) = findings.need("route", found.ok_or(advice)) else { return };

        match self.request(&port, source) {
            Ok(time) => findings.ok("peer", format_args!("{peer} answers over RoCEv2 in {time:.1?}")),
            Err(error) => findings.fail("peer", error),
        }
        self.check_mtu(Mtu::for_link(link.mtu), findings);
    }

    /// Requests a connection to port 0, which every connection manager rejects. Returns the round-trip time.
    fn request(&self, settings: &urxe_net::Config, source: IpAddr) -> anyhow::Result<Duration> {
        let (port, mut receiver) = Port::open(settings)?;
        let (mut waiter, mut sender, start) = (Waiter::new(port.clone())?, port.sender(), Instant::now());
        let now = || rxe_core::Instant::default() + start.elapsed();
        let (qps, mtu) = (port.first_qp_range(), Mtu::default());
        let mut manager = Manager::new(fastrand::u64(..), mtu, qps..qps + QP_RANGE, fastrand::u128(..));
        let (path, mut offer) =
            (Path::new((source, 1).into(), (self.address.ip(), 0).into(), mtu), Offer::default());
        offer.qpn = Qpn::new(qps);
        manager.connect(now(), PortSpace::Tcp, Transport::Rc, path, &offer)?;
        while start.elapsed() < TIMEOUT {
            manager.handle_timeout(now());
            std::iter::from_fn(|| manager.poll_transmit()).for_each(|mad| send(&mut sender, &mad));
            let timeout = (manager.deadline() - now()).min(TIMEOUT.saturating_sub(start.elapsed()));
            waiter.wait(&mut receiver, Some(timeout), &mut |datagrams: Datagrams<'_>| {
                for mad in datagrams.segments().filter_map(|packet| mad_in(&datagrams, packet)) {
                    manager.handle_mad(now(), datagrams.destination, datagrams.source.ip(), mad);
                }
            });
            if manager.poll_event().is_some() {
                return Ok(start.elapsed());
            }
        }
        let (peer, port) = (self.address.ip(), self.address.port());
        Err(match send_unfragmented(self.address, 0) {
            ErrorKind::ConnectionRefused => anyhow!(
                "{peer} is up, but nothing has its UDP port {port} open: start a program there with urxe run --netdev, or load kernel rxe"
            ),
            ErrorKind::HostUnreachable => {
                anyhow!("{peer} cannot be reached: check its address, and that it is up")
            }
            _ => anyhow!(
                "{peer} does not answer: let UDP port {port} through the firewalls, both ways, and check that its device has that address and port"
            ),
        })
    }

    /// Checks that full-size packets reach the peer. A MAD has a fixed size and cannot test that, so this
    /// sends UDP to a closed port and waits for the ICMP error.
    fn check_mtu(&self, mtu: Mtu, findings: &mut Findings) {
        let (mut closed, peer, bytes) = (self.address, self.address.ip(), mtu.bytes());
        closed.set_port(CLOSED_PORT);
        let arrives = |mtu: Mtu| {
            send_unfragmented(closed, mtu.bytes() as usize + MOST_HEADERS) == ErrorKind::ConnectionRefused
        };
        if arrives(mtu) {
            findings.ok("path MTU", format_args!("packets of MTU {bytes} reach {peer}"));
        } else if arrives(Mtu::Mtu256) {
            let advice =
                "give both hosts and all between them the same MTU, or have programs use a smaller one";
            findings.fail(
                "path MTU",
                format_args!("small packets reach {peer}, but those of MTU {bytes} do not: {advice}"),
            );
        } else {
            let advice = format!("try ping -M do -s {} {peer}", bytes as usize + MOST_HEADERS);
            findings
                .warn("path MTU", format_args!("it is unknown, since {peer} sends no ICMP errors: {advice}"));
        }
    }
}

fn connect(address: SocketAddr) -> io::Result<UdpSocket> {
    let any: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(address).map(|()| socket)
}

/// Sends `len` bytes with DF set, and returns the resulting ICMP error, or `TimedOut` if none comes.
fn send_unfragmented(address: SocketAddr, len: usize) -> ErrorKind {
    let attempt = || {
        let socket = connect(address)?;
        match address {
            SocketAddr::V4(_) => sockopt::set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::DO)?,
            SocketAddr::V6(_) => sockopt::set_ipv6_mtu_discover(&socket, Ipv6PathMtuDiscovery::DO)?,
        }
        socket.set_read_timeout(Some(ICMP_TIMEOUT))?;
        socket.send(&vec![0; len])?;
        socket.recv(&mut [0])
    };
    let mut outcomes = (0..ICMP_TRIES).filter_map(|_| attempt().err()).map(|error| error.kind());
    outcomes.find(|&kind| kind != ErrorKind::WouldBlock).unwrap_or(ErrorKind::TimedOut)
}

fn send(sender: &mut Sender, transmit: &Transmit) {
    let (route, len) = (Route::new(transmit.local, transmit.remote), transmit.packet(0, 0).len());
    // A MAD is not part of a GSO batch, so its IP identification is 0.
    let room = sender.reserve(&route, Addressee::of_mad(&transmit.mad).qp(), len, GSI);
    room.bytes.copy_from_slice(&transmit.packet(room.source_port, room.destination_port));
    sender.commit();
    sender.flush();
}

fn mad_in<'a>(datagrams: &Datagrams<'_>, packet: &'a [u8]) -> Option<&'a rxe_core::cm::Mad> {
    let route = Route::new(datagrams.source.ip(), datagrams.destination);
    icrc::check(
        &Envelope {
            route,
            source_port: datagrams.source.port(),
            destination_port: datagrams.destination_port,
        },
        0,
        packet,
    )?;
    let (header, payload) = Header::parse(packet).ok()?;
    payload.try_into().ok().filter(|_| header.dest_qp == Qpn::GSI)
}
