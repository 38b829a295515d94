//! Packets that have been taken from the socket for a lane, and not looked at yet.

use std::ops::Range;

use rxe_core::wire::Envelope;

/// Past these, whoever receives works the backlog off instead of adding to it.
const MOST_BYTES: usize = 512 << 10;
const MOST_PACKETS: usize = 2048;

#[derive(Default)]
pub(super) struct Backlog {
    packets: Vec<(Envelope, u16, Range<usize>)>,
    bytes: Vec<u8>,
}

impl Backlog {
    /// Gives false if it is full.
    #[inline]
    pub fn push(&mut self, envelope: &Envelope, identification: u16, packet: &[u8]) -> bool {
        let place = self.bytes.len()..self.bytes.len() + packet.len();
        let has_room = place.end <= MOST_BYTES && self.packets.len() < MOST_PACKETS;
        if has_room {
            self.packets.push((*envelope, identification, place));
            self.bytes.extend_from_slice(packet);
        }
        has_room
    }

    #[inline]
    pub fn drain(&mut self, mut take: impl FnMut(&Envelope, u16, &[u8])) {
        for (envelope, identification, place) in self.packets.drain(..) {
            take(&envelope, identification, &self.bytes[place]);
        }
        self.bytes.clear();
    }
}
