//! Checking a packet and handing it to its QP.

use std::fmt::Display;

use super::Lane;
use crate::peer::PeerId;
use crate::qp::{Cx, Packet, Qp};
use crate::wire::{Body, Envelope, Header, Wire};
use crate::{Ping, Qpn, Route};

impl Lane {
    /// Takes a UDP payload for one of its QPs. `identification` is a guess at its IPv4 header's.
    /// Gives whether it ends an RDMA WRITE that no completion will tell of.
    #[inline]
    pub fn receive(
        &mut self,
        envelope: &Envelope,
        identification: u16,
        bytes: &[u8],
        wire: &mut dyn Wire,
    ) -> bool {
        let Some(packet) = self.check(envelope, identification, bytes) else { return false };
        self.deliver(packet.header.dest_qp, &packet, wire);
        matches!(packet.header.body, Body::Write(position, _, None) if position.ends())
    }

    /// Gives a QP a packet that [`Self::check`] has passed.
    #[inline]
    pub fn deliver(&mut self, qpn: Qpn, packet: &Packet<'_>, wire: &mut dyn Wire) {
        let Some((qp, place)) = self.qps.get_mut(&qpn).map(|entry| &mut **entry) else {
            return self.stray(packet.route, &format_args!("there is no QP {qpn}"));
        };
        let path = &mut self.paths[place.path].path;
        qp.receive(packet, &mut Cx { now: self.now, keys: &mut self.keys, out: &mut self.out, wire, path });
        self.unsettled.extend(place.unsettle().then_some(qpn));
    }

    /// Answers a ping that has come by `route`, or takes the answer to one of its own.
    pub fn on_ping(&mut self, route: &Route, ping: Ping, wire: &mut dyn Wire) {
        if ping.read_depth > 0 {
            let qp = self.qp(ping.receiver).filter(|_| !ping.is_reply);
            qp.inspect(|qp| qp.check_read_depth(route, ping));
        } else if !ping.is_reply {
            self.send_mad(&Route::new(route.destination, route.source), &ping.reply().mad(), wire);
        } else if let Some(index) = self.paths.find(PeerId::of(route.source, ping.sender)) {
            self.paths[index].path.with_peer(|peer| peer.ping_answered(ping.flight, self.now));
            self.paths.pass_on_wake_ups(index);
        }
    }

    /// Lets a receive complete before its ACK, if its message has asked for none, and tells peers so.
    /// The caller promises [`Self::stop_delaying_acks`] before the process ends.
    pub fn delay_acks(&mut self) {
        self.out.delays_acks = true;
    }

    /// Puts every delayed ACK on `wire`.
    pub fn stop_delaying_acks(&mut self, wire: &mut dyn Wire) {
        self.out.delays_acks = false;
        for (qp, place) in self.qps.values_mut().map(|entry| &mut **entry) {
            let path = &mut self.paths[place.path].path;
            qp.send_delayed_ack(&mut Cx {
                now: self.now,
                keys: &mut self.keys,
                out: &mut self.out,
                wire,
                path,
            });
        }
    }

    /// Sends a management datagram from QP 1 to QP 1.
    pub fn send_mad(&mut self, route: &Route, mad: &[u8], wire: &mut dyn Wire) {
        self.out.send_mad(wire, route, mad);
    }

    /// The kernel has refused a packet of this QP's as too large for its path.
    pub fn on_oversized(&mut self, qpn: Qpn, wire: &mut dyn Wire) {
        self.with(qpn, wire, Qp::on_oversized);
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
