//! The bare loop: the datagrams of 64 KiB writes, a CRC on each side and a copy into place, with no protocol.
//!
//! This loop is the practical limit for RoCE on UDP sockets. Nothing is acknowledged or resent, so the rate
//! counts only what the receiver has checked and copied into place.

use std::hint::black_box;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::net::sockopt::{Ipv4PathMtuDiscovery, set_ip_mtu_discover};
use socket2::SockRef;

use crate::job::Part;
use crate::line::Line;
use crate::os;
use crate::sample::Sample;

const MESSAGE: usize = 64 * 1024;
/// The headers have their real sizes, but hold only the packet's index in its message.
pub const BTH: usize = 12;
const RETH: usize = 16;
pub const ICRC: usize = 4;
const MAX_BATCH_BYTES: usize = 65507;
const MAX_BATCH_SEGMENTS: usize = 64;
/// The requested size. The kernel lowers it to its own limit, as it does for urxe.
const SOCKET_BUFFER: usize = 4 << 20;
/// The sender runs this much longer at each end than the receiver measures.
const MARGIN: Duration = Duration::from_millis(50);

fn header_size(index: usize) -> usize {
    if index == 0 { BTH + RETH } else { BTH }
}

/// A message as it is on the wire.
struct Wire {
    mtu: usize,
    bytes: Vec<u8>,
}

impl Wire {
    fn new(mtu: usize) -> Self {
        Self { mtu, bytes: vec![0; RETH + MESSAGE / mtu * (BTH + mtu + ICRC)] }
    }

    fn fill(&mut self, message: &[u8]) {
        let mut rest = &mut self.bytes[..];
        for (index, payload) in message.chunks(self.mtu).enumerate() {
            let (packet, after) = rest.split_at_mut(header_size(index) + self.mtu);
            packet[0] = index as u8;
            packet[header_size(index)..].copy_from_slice(payload);
            after[..ICRC].copy_from_slice(&crc32fast::hash(packet).to_le_bytes());
            rest = &mut after[ICRC..];
        }
    }

    /// Splits the message into GSO batches. Only a batch's last segment may be shorter than the others, so
    /// the first packet, which has a RETH, shares its batch with just one other.
    fn batches(&self) -> impl Iterator<Item = (&[u8], u16)> {
        let size = BTH + self.mtu + ICRC;
        let (first, rest) = self.bytes.split_at(RETH + 2 * size);
        let rest = rest.chunks(size * (MAX_BATCH_BYTES / size).min(MAX_BATCH_SEGMENTS));
        [(first, (RETH + size) as u16)].into_iter().chain(rest.map(move |batch| (batch, size as u16)))
    }
}

/// Checks and places the packets of a batch, and returns how many bytes they carried.
fn place(mut batch: &[u8], mtu: usize, message: &mut [u8]) -> Result<usize> {
    let mut placed = 0;
    while let Some(index) = batch.first().map(|&index| usize::from(index)) {
        let (packet, rest) =
            batch.split_at_checked(header_size(index) + mtu).context("a packet is cut short")?;
        ensure!(rest.starts_with(&crc32fast::hash(packet).to_le_bytes()), "a packet has a wrong CRC");
        let place = message.chunks_mut(mtu).nth(index).context("a packet is outside the message")?;
        place.copy_from_slice(&packet[header_size(index)..]);
        (batch, placed) = (&rest[ICRC..], placed + mtu);
    }
    Ok(placed)
}

pub fn send(part: Part, netdev: &str) -> Result<Sample> {
    let receiver = part.server_address();
    let mtu = os::path_mtu(os::mtu(netdev)?) as usize;
    let mut line = Line::connect(receiver, part.job.time_limit())?;
    line.send(&mtu)?;

    // urxe's sockets are unconnected and set DF, which keeps the IP ID predictable for the ICRC.
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::DO)?;
    SockRef::from(&socket).set_send_buffer_size(SOCKET_BUFFER)?;
    let message: Vec<u8> = (0..MESSAGE).map(|offset| (offset % 251) as u8).collect();
    let (mut wire, receiver) = (Wire::new(mtu), receiver.into());
    let end = Instant::now() + part.job.duration() + 2 * MARGIN;
    while Instant::now() < end {
        wire.fill(black_box(&message));
        os::send_batches(&socket, &receiver, wire.batches()).context("cannot send with GSO")?;
    }
    line.receive()
}

pub fn receive(part: Part) -> Result<()> {
    let socket = UdpSocket::bind(part.server_address())?;
    os::enable_gro(&socket)?;
    SockRef::from(&socket).set_recv_buffer_size(SOCKET_BUFFER)?;
    let mut line = Line::new(TcpListener::bind(part.server_address())?.accept()?.0, part.job.time_limit())?;
    let mtu: usize = line.receive()?;
    ensure!(mtu.is_power_of_two() && mtu <= 4096, "{mtu} is not an MTU");

    let mut buffers = Box::new([[0; os::BATCH_ROOM]; 4]);
    let mut message = vec![0; MESSAGE];
    let mut run_for = |duration| -> Result<f64> {
        let (start, mut placed) = (Instant::now(), 0);
        while start.elapsed() < duration {
            for (length, buffer) in os::receive_batches(&socket, &mut buffers)?.zip(&*buffers) {
                placed += place(&buffer[..length], mtu, black_box(&mut message))?;
            }
        }
        Ok(placed as f64 / MESSAGE as f64 / start.elapsed().as_secs_f64())
    };
    run_for(MARGIN)?;
    line.send(&Sample::of_rate(run_for(part.job.duration())?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_batches_of_a_message_place_all_of_it_and_a_changed_bit_is_caught() {
        let message: Vec<u8> = (0..MESSAGE).map(|offset| (offset % 253) as u8).collect();
        for mtu in [256, 1024, 4096] {
            let (mut wire, mut copy) = (Wire::new(mtu), vec![0; MESSAGE]);
            wire.fill(&message);
            let datagrams = wire.batches().flat_map(|(batch, size)| batch.chunks(size.into()));
            assert_eq!(
                datagrams.map(|datagram| place(datagram, mtu, &mut copy).unwrap()).sum::<usize>(),
                MESSAGE
            );
            assert!(copy == message);

            wire.bytes[MESSAGE] ^= 1;
            place(&wire.bytes, mtu, &mut copy).unwrap_err();
        }
    }
}
