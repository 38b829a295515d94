//! The delay line, which holds delayed and reordered packets.

use std::collections::BTreeMap;
use std::time::Duration;

use super::stream::StreamId;
use crate::wire::{Envelope, Header, icrc};
use crate::{Instant, Qpn};

/// How long a reordered packet waits for one to overtake it.
const OVERTAKE_WAIT: Duration = Duration::from_millis(2);
/// Beyond these the line drops packets, as a router's queue would.
const MOST_BYTES: usize = 32 << 20;
const MOST_PACKETS: usize = 1 << 16;
const BTH_LEN: usize = 12;

/// An owned or borrowed packet, with the IP and UDP fields that are needed to send or deliver it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parcel<Bytes = Vec<u8>> {
    pub envelope: Envelope,
    /// The IPv4 identification that the ICRC was computed with.
    pub identification: u16,
    /// The local QP that sends the packet. Unused for a received one.
    pub sender: Qpn,
    pub bytes: Bytes,
    /// If the packet is to be corrupted, a random number that selects the bit to flip.
    pub(super) damage: Option<u32>,
}

impl<Bytes: AsRef<[u8]>> Parcel<Bytes> {
    pub fn new(envelope: Envelope, identification: u16, sender: Qpn, bytes: Bytes) -> Self {
        Self { envelope, identification, sender, bytes, damage: None }
    }

    /// Returns the destination QP.
    pub fn dest_qp(&self) -> Qpn {
        Header::peek_dest_qp(self.bytes.as_ref()).unwrap_or_default()
    }

    pub fn borrowed(&self) -> Parcel<&[u8]> {
        Parcel::new(self.envelope, self.identification, self.sender, self.bytes.as_ref())
    }

    pub(super) fn copy(&self, damage: Option<u32>) -> Parcel {
        let bytes = self.bytes.as_ref().to_vec();
        Parcel { damage, ..Parcel::new(self.envelope, self.identification, self.sender, bytes) }
    }
}

impl Parcel {
    /// Returns the final bytes for this source port and identification. Corruption is applied last, since a
    /// change of those fields recomputes the ICRC.
    pub fn finish(&mut self, source_port: u16, identification: u16) -> &[u8] {
        if (self.envelope.source_port, self.identification) != (source_port, identification) {
            (self.envelope.source_port, self.identification) = (source_port, identification);
            icrc::seal(&self.envelope, identification, &mut self.bytes);
        }
        if let Some(choice) = self.damage.take() {
            self.corrupt(choice as usize);
        }
        &self.bytes
    }

    /// Flips one bit after the BTH. On IPv4 some wrong ICRCs are valid for another identification, and a
    /// receiver would accept them. In that case the next bit is tried instead.
    fn corrupt(&mut self, choice: usize) {
        let bits = self.bytes.len().saturating_sub(BTH_LEN) * 8;
        for bit in (0..bits).map(|step| (choice + step) % bits) {
            let flip = |bytes: &mut [u8]| bytes[BTH_LEN + bit / 8] ^= 1 << (bit % 8);
            flip(&mut self.bytes);
            if icrc::check(&self.envelope, self.identification, &self.bytes).is_none() {
                return;
            }
            flip(&mut self.bytes);
        }
    }
}

/// When a packet is due, and its number to break ties.
type Turn = (Instant, u64);

/// The packets that are delayed in one direction, in the order in which they will leave.
#[derive(Default)]
pub(super) struct DelayLine {
    parcels: BTreeMap<Turn, Parcel>,
    /// The packets that wait to be overtaken by the next of their stream.
    yielding: Vec<(StreamId, Turn)>,
    bytes: usize,
    numbered: u64,
}

impl DelayLine {
    pub fn is_full(&self) -> bool {
        self.bytes >= MOST_BYTES || self.parcels.len() >= MOST_PACKETS
    }

    pub fn push(&mut self, parcel: Parcel, due: Instant) -> Turn {
        self.numbered += 1;
        self.bytes += parcel.bytes.len();
        self.parcels.insert((due, self.numbered), parcel);
        (due, self.numbered)
    }

    /// Adds a packet that waits to be overtaken by the next one of its stream.
    pub fn push_yielding(&mut self, stream: StreamId, parcel: Parcel, due: Instant) {
        let turn = self.push(parcel, due + OVERTAKE_WAIT);
        self.yielding.push((stream, turn));
    }

    pub fn has_yielding(&self, stream: StreamId) -> bool {
        self.yielding.iter().any(|&(other, _)| other == stream)
    }

    /// Takes out the packet of `stream` that waits to be overtaken.
    pub fn take_yielding(&mut self, stream: StreamId) -> Option<Parcel> {
        let index = self.yielding.iter().position(|&(other, _)| other == stream)?;
        let (_, turn) = self.yielding.swap_remove(index);
        self.take(turn)
    }

    pub fn deadline(&self) -> Instant {
        self.parcels.first_key_value().map_or(Instant::NEVER, |(&(due, _), _)| due)
    }

    pub fn pop(&mut self, now: Instant) -> Option<Parcel> {
        let turn = *self.parcels.keys().next().filter(|(due, _)| *due <= now)?;
        self.yielding.retain(|&(_, other)| other != turn);
        self.take(turn)
    }

    fn take(&mut self, turn: Turn) -> Option<Parcel> {
        self.parcels.remove(&turn).inspect(|parcel| self.bytes -= parcel.bytes.len())
    }
}
