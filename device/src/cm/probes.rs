//! Finds out that no device runs on a host that does not answer.
//!
//! A host's kernel would reject a request for a port with no listener. With urxe there may be no
//! process at all to do that, and the only sign is an ICMP error, which the device's unconnected
//! sockets do not see. So a silent host is sent an empty datagram from a connected one.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use rxe_core::Instant;
use rxe_core::cm::{CommId, Manager};

/// By then the request has been repeated once, to which a live peer answers at once.
const SILENCE: Duration = Duration::from_millis(700);
const INTERVAL: Duration = Duration::from_millis(250);

struct Probe {
    local: SocketAddr,
    remote: SocketAddr,
    socket: Option<UdpSocket>,
    /// With the time from which each one's silence is suspect.
    requests: Vec<(CommId, Instant)>,
}

impl Probe {
    /// Reads the outcome of the last datagram, and sends the next.
    fn send(&mut self) -> io::Result<()> {
        let socket = match &self.socket {
            Some(socket) => socket,
            None => {
                let socket = UdpSocket::bind(self.local)?;
                socket.connect(self.remote)?;
                socket.set_nonblocking(true)?;
                self.socket.insert(socket)
            }
        };
        socket.send(&[]).map(drop)
    }

    /// Whether it still has requests to watch.
    fn advance(&mut self, now: Instant, manager: &mut Manager) -> bool {
        self.requests.retain(|&(id, _)| manager.is_unheard(id));
        let suspects = self.requests.partition_point(|&(_, since)| since <= now);
        if suspects == 0 {
            self.socket = None;
        } else if self.send().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused) {
            tracing::info!("no RDMA device runs at {}", self.remote);
            self.requests.drain(..suspects).for_each(|(id, _)| manager.port_unreachable(now, id));
        }
        !self.requests.is_empty()
    }
}

pub(super) struct Probes {
    by_host: HashMap<IpAddr, Probe>,
    pub deadline: Instant,
}

impl Default for Probes {
    fn default() -> Self {
        Self { by_host: HashMap::new(), deadline: Instant::NEVER }
    }
}

impl Probes {
    /// `remote` has the UDP port of the devices, and `local` has port 0.
    pub fn watch(&mut self, now: Instant, id: CommId, local: SocketAddr, remote: SocketAddr) {
        let new = || Probe { local, remote, socket: None, requests: Vec::new() };
        self.by_host.entry(remote.ip()).or_insert_with(new).requests.push((id, now + SILENCE));
        self.deadline = self.deadline.min(now + SILENCE);
    }

    pub fn handle_timeout(&mut self, now: Instant, manager: &mut Manager) {
        if now >= self.deadline {
            self.by_host.retain(|_, probe| probe.advance(now, manager));
            self.deadline = if self.by_host.is_empty() { Instant::NEVER } else { now + INTERVAL };
        }
    }
}
