//! The bare loop for latency: the datagrams of a signaled ping-pong, a message and an ACK each way, with no protocol.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::time::Instant;

use anyhow::{Result, ensure};
use rustix::net::sockopt::{Ipv4PathMtuDiscovery, set_ip_mtu_discover};

use super::bare::{BTH, ICRC};
use crate::job::Part;
use crate::line::Line;
use crate::row::MIN_PATH_MTU;
use crate::sample::Sample;

const AETH: usize = 4;
const MAX_PACKET: usize = BTH + MIN_PATH_MTU as usize + ICRC;

/// The first byte of a packet.
#[derive(Clone, Copy)]
enum Kind {
    Message,
    Ack,
    End,
}

struct End {
    socket: UdpSocket,
    payload: usize,
}

impl End {
    /// Binds a socket like urxe's: unconnected and with DF, which keeps the IP ID predictable for the ICRC.
    fn new(part: Part, address: impl Into<SocketAddr>) -> Result<Self> {
        let socket = UdpSocket::bind(address.into())?;
        set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::DO)?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, payload: part.job.case.row.size().next_multiple_of(4) as usize })
    }

    fn send(&self, kind: Kind, to: SocketAddr) -> Result<()> {
        let length = BTH + if let Kind::Message = kind { self.payload } else { AETH };
        let mut packet = [kind as u8; MAX_PACKET];
        let crc = crc32fast::hash(&packet[..length]);
        packet[length..][..ICRC].copy_from_slice(&crc.to_le_bytes());
        Ok(self.socket.send_to(&packet[..length + ICRC], to).map(drop)?)
    }

    /// Spins until a message arrives, and acknowledges it. Returns its sender, or `None` at the end of the
    /// run.
    fn receive(&self) -> Result<Option<SocketAddr>> {
        let mut buffer = [0; MAX_PACKET];
        loop {
            let (length, from) = match self.socket.recv_from(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                received => received?,
            };
            let (packet, crc) = buffer[..length].split_at(length.saturating_sub(ICRC));
            ensure!(crc == crc32fast::hash(packet).to_le_bytes(), "a packet has a wrong CRC");
            if buffer[0] == Kind::Message as u8 {
                return self.send(Kind::Ack, from).map(|()| Some(from));
            } else if buffer[0] == Kind::End as u8 {
                return Ok(None);
            }
        }
    }
}

pub fn server(part: Part) -> Result<()> {
    let end = End::new(part, part.server_address())?;
    // The benchmark detects a ready server by its listening TCP port.
    let _line = TcpListener::bind(part.server_address())?.accept()?;
    while let Some(client) = end.receive()? {
        end.send(Kind::Message, client)?;
    }
    Ok(())
}

pub fn client(part: Part) -> Result<Sample> {
    let (end, server) = (End::new(part, (Ipv4Addr::UNSPECIFIED, 0))?, part.server_address().into());
    let _line = Line::connect(part.server_address(), part.job.time_limit())?;
    let (start, mut halves_us) = (Instant::now(), Vec::new());
    let mut sent = start;
    while sent - start < part.job.duration() / 2 {
        end.send(Kind::Message, server)?;
        end.receive()?;
        let now = Instant::now();
        halves_us.push((now - sent).as_secs_f64() * 1e6 / 2.0);
        sent = now;
    }
    end.send(Kind::End, server)?;

    halves_us.sort_by(f64::total_cmp);
    let per_mille = |share: usize| halves_us.get(halves_us.len() * share / 1000).copied();
    let rate = halves_us.len() as f64 / (sent - start).as_secs_f64();
    Ok(Sample {
        p50_us: per_mille(500),
        p99_us: per_mille(990),
        p999_us: per_mille(999),
        ..Sample::of_rate(rate)
    })
}
