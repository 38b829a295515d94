//! Packets that no device would make.

use fastrand::Rng;
use rxe_core::wire::{Aeth, Body, Header, Nak, Position, Reth, Service, Syndrome};
use rxe_core::{Atomic, Extra, Flush, Psn, Qpn, RemoteAddress, Rkey};

/// A whole UDP payload, with room for the ICRC.
pub fn packet(header: &Header, payload: &[u8]) -> Vec<u8> {
    let mut headers = [0; Header::MOST_BYTES];
    let len = header.write(payload.len(), &mut headers);
    let mut packet = [&headers[..len], payload].concat();
    packet.resize(packet.len().next_multiple_of(4) + 4, 0);
    packet
}

/// Makes packets that are nearly valid for one QP, so that they pass its first checks.
pub struct Forger {
    pub rng: Rng,
    pub service: Service,
    pub qpn: Qpn,
    /// Valid keys for the region of `len` bytes at `addr`.
    pub keys: Vec<Rkey>,
    pub addr: u64,
    pub len: u32,
    pub mtu: u32,
}

impl Forger {
    /// A request near the PSN `expected`, or a response near `awaited`. One in eight is then mangled.
    pub fn forge(&mut self, expected: Psn, awaited: Psn) -> Vec<u8> {
        let len = self.edge(self.mtu).min(4200);
        let body = self.body(len);
        let wild = self.rng.u32(..);
        let psn = if body.is_response() { awaited } else { expected }
            + self.pick([0, 0, 0, 0, 0, 1, 2, !0, !2, wild]);
        let [solicited, ack_request] = [self.rng.bool(), self.rng.bool()];
        let header = Header { solicited, ack_request, ..Header::new(self.service, self.qpn, psn, body) };
        let len = if matches!(body, Body::AtomicWrite(_)) { self.pick([8, 8, len]) } else { len };
        let mut packet = packet(&header, &vec![0x55; len as usize]);
        if self.rng.u8(..8) == 0 {
            mangle(&mut packet, 48, &mut self.rng);
        }
        packet
    }

    fn pick<T: Copy, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices[self.rng.usize(..N)]
    }

    /// Returns a random number that is likely to be at or next to a boundary.
    fn edge(&mut self, bound: u32) -> u32 {
        let (within, wild) = (self.rng.u32(..=bound), self.rng.u32(..));
        self.pick([0, 8, bound - 1, bound, bound, bound, bound + 1, within, within, wild, 1 << 31, u32::MAX])
    }

    fn remote(&mut self, length: u32) -> RemoteAddress {
        let (known, wild) = (self.keys[self.rng.usize(..self.keys.len())], self.rng.u64(..));
        let (start, last) = (self.addr, (self.addr + u64::from(self.len)).wrapping_sub(length.into()));
        let addr = self.pick([start, start, start, start - 1, last, last, last.wrapping_add(1), !7, 0, wild]);
        RemoteAddress { addr, rkey: self.pick([known, known, known, known, known.next(), Rkey(wild as u32)]) }
    }

    fn body(&mut self, len: u32) -> Body {
        let position =
            self.pick([Position::First, Position::Middle, Position::Last, Position::Only, Position::Only]);
        let (wild, other) = (self.rng.u64(..), self.edge(self.len));
        let length = self.pick([len, len, len + self.mtu, other]);
        let (reth, word) = (Reth { remote: self.remote(length), length }, self.remote(8));
        let nak = self.pick([Nak::Sequence, Nak::Sequence, Nak::InvalidRequest, Nak::RemoteAccess]);
        let syndrome =
            self.pick([Syndrome::Ack, Syndrome::Ack, Syndrome::Rnr(wild as u8), Syndrome::Nak(nak)]);
        let aeth = Aeth::new(syndrome, wild as u32);
        let extra = self.pick([Extra::None, Extra::None, Extra::Immediate(1), Extra::Invalidate(word.rkey)]);
        let [global, persistent, whole_region, immediate] = [(); 4].map(|()| self.rng.bool());
        // A datagram's headers leave no room for an atomic's.
        match self.rng.u8(..if matches!(self.service, Service::Ud { .. }) { 4 } else { 16 }) {
            0..3 => Body::Send(position, if position.ends() { extra } else { Extra::None }),
            3..7 => Body::Write(
                position,
                position.starts().then_some(reth),
                (position.ends() && immediate).then_some(1),
            ),
            7 | 8 => Body::ReadRequest(reth),
            9 => Body::Atomic(word, Atomic::FetchAdd(wild)),
            10 => Body::AtomicWrite(Reth { remote: word, length: self.pick([8, 8, length]) }),
            11 => Body::Flush(reth.remote, Flush { length, global, persistent, whole_region }),
            12 | 13 => Body::ReadResponse(position, (position != Position::Middle).then_some(aeth)),
            14 => Body::Ack(aeth),
            _ => self.pick([Body::AtomicAck(aeth, wild), Body::Reserved, Body::Cnp]),
        }
    }
}

/// Changes some of the first `reach` bytes, and perhaps cuts the end off, though not below a BTH and an ICRC.
pub fn mangle(bytes: &mut Vec<u8>, reach: usize, rng: &mut Rng) {
    for _ in 0..rng.u8(1..4) {
        let at = rng.usize(..reach.min(bytes.len()));
        bytes[at] = [0, 0xff, bytes[at] ^ 1 << rng.u8(..8), rng.u8(..)][rng.usize(..4)];
    }
    if rng.u8(..4) == 0 {
        bytes.truncate(rng.usize(16..=bytes.len()));
    }
}
