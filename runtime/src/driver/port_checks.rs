//! Detects that a silent host runs no RDMA device.
//!
//! With kernel RDMA, a host rejects requests for unknown ports and connections. With urxe there may be no
//! process at all to do that, and the only sign is an ICMP port-unreachable error, which the device's sockets
//! do not receive. So a silent host is sent its MAD again from a socket that does.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Duration;

use rxe_core::Instant;
use rxe_core::cm::{CommId, Manager, Transmit};
use urxe_net::{Addressee, Port, Private};

/// How long a MAD goes unanswered before its host is checked. By then it has been retransmitted once.
const SILENCE: Duration = Duration::from_millis(700);
const INTERVAL: Duration = Duration::from_millis(250);

/// Opens a socket that reports ICMP errors. It is unconnected and sets DF, so that it sends the IPv4
/// identification that the ICRC assumes.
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
struct PortCheck {
    socket: Option<Private<UdpSocket>>,
    /// The connections that await an answer, each with the time from which its silence is suspicious.
    waiting: Vec<(CommId, Instant)>,
}

impl PortCheck {
    /// Sends a copy of the MAD. Fails if an ICMP error has come back for an earlier copy.
    fn send(&mut self, port: &Port, transmit: &Transmit) -> io::Result<()> {
        let at = |ip, number| port.link().scoped(SocketAddr::new(ip, number));
        let socket =
            self.socket.take().map_or_else(|| open(at(transmit.local, 0), port.link().ifindex), Ok)?;
        let socket = self.socket.insert(socket);
        let packet = transmit.packet(socket.local_addr()?.port(), port.udp_port());
        socket.send_to(&packet, at(transmit.remote, port.udp_port())).map(drop)
    }

    /// Sends the next copy if one is due. Returns true while any connection still awaits an answer.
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

/// Logs an unreachable port. A client cannot tell a server on a default device from no server, so the line
/// names both causes.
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

pub(super) struct PortChecks {
    /// Keyed by local and remote address.
    by_route: HashMap<(IpAddr, IpAddr), PortCheck>,
    pub deadline: Instant,
}

impl Default for PortChecks {
    fn default() -> Self {
        Self { by_route: HashMap::new(), deadline: Instant::NEVER }
    }
}

impl PortChecks {
    /// Starts watching `id`, which has just sent a message that needs an answer.
    pub fn watch(&mut self, now: Instant, id: CommId, manager: &Manager, port: &Port) {
        // No check is needed on this host, where this device itself answers, except for another default
        // device's address.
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
            self.by_route.retain(|_, check| check.advance(now, port, manager));
            self.deadline = if self.by_route.is_empty() { Instant::NEVER } else { now + INTERVAL };
        }
    }
}
