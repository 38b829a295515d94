//! Checking a packet and handing it to its QP.

use std::fmt::Display;

use super::Lane;
use crate::Route;
use crate::qp::{Cx, Packet};
use crate::wire::{Body, Envelope, Header};

impl Lane {
    /// Takes a UDP payload for one of its QPs. `identification` is a guess at its IPv4 header's.
    /// Gives whether it ends an RDMA WRITE that no completion will tell of.
    #[inline]
    pub fn receive(&mut self, envelope: &Envelope, identification: u16, bytes: &[u8]) -> bool {
        let Some(packet) = self.check(envelope, identification, bytes) else { return false };
        let qpn = packet.header.dest_qp;
        if self.receiving != Some(qpn) {
            self.finish_receiving();
            self.receiving = Some(qpn);
        }
        let Some(seat) = self.seats.get_mut(&qpn) else {
            self.stray(packet.route, &format_args!("there is no QP {qpn}"));
            return false;
        };
        let path = self.paths.get(seat.path);
        seat.qp.receive(&packet, &mut Cx { now: self.now, keys: &mut self.keys, out: &mut self.out, path });
        matches!(packet.header.body, Body::Write(position, _, None) if position.ends())
    }

    #[inline]
    pub fn finish_receiving(&mut self) {
        if let Some(qpn) = self.receiving.take() {
            self.with(qpn, |_, _| ());
        }
    }

    /// Parses a UDP payload and checks its ICRC, and counts it if either fails.
    #[inline]
    pub fn check<'p>(&mut self, envelope: &'p Envelope, guess: u16, bytes: &'p [u8]) -> Option<Packet<'p>> {
        let route = &envelope.route;
        let (header, payload) =
            Header::parse(bytes).map_err(|malformed| self.stray(route, &malformed)).ok()?;
        let Some(identification) = self.icrc.check(envelope, guess, bytes) else {
            tracing::debug!("a packet from {} has a wrong ICRC", route.source);
            self.out.counters.icrc_errors += 1;
            return None;
        };
        Some(Packet { route, identification, len: bytes.len(), header, payload })
    }

    #[cold]
    pub fn stray(&mut self, route: &Route, reason: &dyn Display) {
        tracing::debug!("a packet from {} is dropped: {reason}", route.source);
        self.out.counters.stray_pkts += 1;
    }
}
