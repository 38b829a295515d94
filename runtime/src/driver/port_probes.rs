//! Finds out that no device runs on a host that does not answer.
//!
//! A kernel answers for ports with no listener and for connections that have gone. With urxe there
//! may be no process at all to do that, and the only sign is an ICMP error, which the device's
//! sockets do not ask for. So a silent host gets its MAD once more, from a socket that does.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Duration;

use rxe_core::Instant;
use rxe_core::cm::{CommId, Manager, Transmit};
use urxe_net::{Addressee, Port, Private};

/// By then the MAD has been repeated once in the usual way.
const SILENCE: Duration = Duration::from_millis(700);
const INTERVAL: Duration = Duration::from_millis(250);

/// Unconnected and with DF set, so that it sends the IPv4 identification that the ICRC assumes.
fn open(local: SocketAddr, ifindex: u32) -> io::Result<Private<UdpSocket>> {
    let socket = Private::open(|| UdpSocket::bind(local))?;
    socket.set_nonblocking(true)?;
    urxe_net::leave_by(&*socket, local.ip(), ifindex)?;
    let v4 =
        [(libc::SOL_IP, libc::IP_RECVERR, 1), (libc::SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO)];
    let v6 = [(libc::SOL_IPV6, libc::IPV6_RECVERR, 1)];
    for (level, name, value) in if local.is_ipv4() { &v4[..] } else { &v6 } {
        let (pointer, size) = (std::ptr::from_ref(value).cast(), size_of_val(value) as libc::socklen_t);
        // SAFETY: the value is an int that outlives the call.
        if unsafe { libc::setsockopt(socket.as_raw_fd(), *level, *name, pointer, size) } != 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(socket)
}

#[derive(Default)]
struct Probe {
    socket: Option<Private<UdpSocket>>,
    /// With the time from which each one's silence is suspect.
    waiting: Vec<(CommId, Instant)>,
}

impl Probe {
    /// Fails if the last one met with an error.
    fn send(&mut self, port: &Port, transmit: &Transmit) -> io::Result<()> {
        let at = |ip, number| port.link().scoped(SocketAddr::new(ip, number));
        let socket =
            self.socket.take().map_or_else(|| open(at(transmit.local, 0), port.link().ifindex), Ok)?;
        let socket = self.socket.insert(socket);
        let packet = transmit.packet(socket.local_addr()?.port(), port.udp_port());
        socket.send_to(&packet, at(transmit.remote, port.udp_port())).map(drop)
    }

    /// Says whether it still has anything to watch.
    fn advance(&mut self, now: Instant, port: &Port, manager: &mut Manager) -> bool {
        self.waiting.retain(|&(id, _)| manager.unheard(id).is_some());
        let suspects = self.waiting.partition_point(|&(_, since)| since <= now);
        match self.waiting[..suspects].first().and_then(|&(id, _)| manager.unheard(id)) {
            None => self.socket = None,
            Some(transmit) => {
                if self
                    .send(port, transmit)
                    .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
                {
                    report(transmit, port.udp_port());
                    self.waiting.drain(..suspects).for_each(|(id, _)| manager.port_unreachable(now, id));
                }
            }
        }
        !self.waiting.is_empty()
    }
}

/// A client cannot tell a server on a default device from none at all, so the line gives both causes and no advice.
fn report(Transmit { remote, mad, .. }: &Transmit, port: u16) {
    match Addressee::of_mad(mad) {
        Addressee::Listener(_) if !remote.is_loopback() => {
            tracing::warn!(
                target: "urxe::cm",
                "no RDMA device at {remote} has UDP port {port} open: \
                 the server is not running, or its device serves only its own host"
            );
        }
        _ => tracing::info!(target: "urxe::cm", "no RDMA device runs at {remote}"),
    }
}

pub(super) struct Probes {
    /// By local and remote address.
    by_route: HashMap<(IpAddr, IpAddr), Probe>,
    pub deadline: Instant,
}

impl Default for Probes {
    fn default() -> Self {
        Self { by_route: HashMap::new(), deadline: Instant::NEVER }
    }
}

impl Probes {
    /// `id` has just asked its peer something.
    pub fn watch(&mut self, now: Instant, id: CommId, manager: &Manager, port: &Port) {
        // This device answers for its host, except at the address of another default device.
        let may_be_vacant =
            |remote: IpAddr| !port.is_local(remote) || remote.is_loopback() && !port.link().has(remote);
        if let Some(&Transmit { local, remote, .. }) = manager.unheard(id)
            && may_be_vacant(remote)
        {
            self.by_route.entry((local, remote)).or_default().waiting.push((id, now + SILENCE));
            self.deadline = self.deadline.min(now + SILENCE);
        }
    }

    pub fn handle_timeout(&mut self, now: Instant, port: &Port, manager: &mut Manager) {
        if now >= self.deadline {
            self.by_route.retain(|_, probe| probe.advance(now, port, manager));
            self.deadline = if self.by_route.is_empty() { Instant::NEVER } else { now + INTERVAL };
        }
    }
}
