//! What QPs produce: packets, and the completions and events that must not be seen before them.

use std::convert::Infallible;
use std::sync::Arc;

use crate::wire::icrc::{ICRC_LEN, Icrc};
use crate::wire::{Envelope, Header, Room, Wire};
use crate::{Completion, Counters, EventKind, Qpn, Route, Srq, Status};

/// A finished receive.
pub struct Received {
    pub completion: Completion,
    pub solicited: bool,
    /// On XRC, the SRQ that it came from.
    pub srq: Option<Arc<Srq>>,
}

/// Something for the program to see.
pub enum Outcome {
    Sent(Completion),
    Received(Received),
    Event(EventKind),
    LastWqe,
}

impl Outcome {
    /// Its completion, with whether that wakes a CQ that waits for solicited ones.
    #[inline]
    pub fn completion(&self) -> Option<(Completion, bool)> {
        let (completion, solicited) = match self {
            Self::Sent(completion) => (*completion, false),
            Self::Received(received) => (received.completion, received.solicited),
            Self::Event(_) | Self::LastWqe => return None,
        };
        Some((completion, solicited || completion.status != Status::Success))
    }
}

pub struct Outbox {
    pub wire: Box<dyn Wire>,
    udp_port: u16,
    icrc: Icrc,
    /// Published only once `wire` has been flushed: cause before effect.
    pub outcomes: Vec<(Qpn, Outcome)>,
    pub counters: Counters,
}

impl Outbox {
    pub fn new(wire: Box<dyn Wire>, udp_port: u16) -> Self {
        Self { wire, udp_port, icrc: Icrc::default(), outcomes: Vec::new(), counters: Counters::default() }
    }

    /// Queues a packet whose `len` bytes of payload `fill` writes. If that fails, nothing is sent.
    #[inline]
    pub fn send<E>(
        &mut self,
        sender: Qpn,
        route: &Route,
        header: &Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut headers = [0; Header::MOST_BYTES];
        let start = header.write(len, &mut headers);
        let end = start + len.next_multiple_of(4);
        let Room { bytes: packet, identification, source_port } =
            self.wire.reserve(route, header.dest_qp, end + ICRC_LEN, sender);
        // Zeroes the padding, before the headers or the payload take the rest of its word.
        packet[end - 4..end].fill(0);
        match packet.first_chunk_mut() {
            // A copy of fixed size needs no call. What it spills is written over.
            Some(room) if len >= Header::MOST_BYTES => *room = headers,
            _ => packet[..start].copy_from_slice(&headers[..start]),
        }
        fill(&mut packet[start..start + len])?;
        // The ICRC is of this copy, so it holds even if the program changes its memory meanwhile.
        let envelope = Envelope { route: *route, source_port, destination_port: self.udp_port };
        self.icrc.seal(&envelope, identification, packet);
        self.wire.commit();
        self.counters.sent_pkts += 1;
        tracing::trace!("QP {sender} sends {header:?} with {len} bytes");
        Ok(())
    }

    pub fn send_bytes(&mut self, sender: Qpn, route: &Route, header: &Header, payload: &[u8]) {
        let Ok(()) = self.send::<Infallible>(sender, route, header, payload.len(), |room| {
            room.copy_from_slice(payload);
            Ok(())
        });
    }
}
