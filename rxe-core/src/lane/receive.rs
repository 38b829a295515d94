//! Checking a packet and handing it to its QP.

use std::fmt::Display;

use super::Lane;
use crate::peer::PeerId;
use crate::qp::{Cx, Packet, Qp};
use crate::wire::{Body, Envelope, Header, Segments, Wire};
use crate::{Counters, Hello, Ping, Qpn, Route, SocketState, TransportMad};

/// How many packets have their ICRCs checked before any of them is executed. The CPU then works on several at a time.
const CHECKED_TOGETHER: usize = 8;

impl Lane {
    /// Processes a run of packets for `qpn`, as returned by [`Segments::take_run`]. Returns true if one of
    /// them ends an RDMA WRITE that raises no completion.
    pub fn receive(
        &mut self,
        qpn: Qpn,
        envelope: &Envelope,
        mut packets: Segments<'_>,
        socket: SocketState,
        wire: &mut dyn Wire,
    ) -> bool {
        let Some((qp, place)) = self.qps.get_mut(&qpn).map(|entry| &mut **entry) else {
            packets.for_each(|_| self.stray(&envelope.route, &format_args!("there is no QP {qpn}")));
            return false;
        };
        let path = &mut self.paths[place.path].path;
        let cx = &mut Cx { now: self.now, keys: &mut self.keys, out: &mut self.out, wire, path };
        let (prefix, mut has_write) = (self.icrc.prefix(envelope, packets.size), false);
        while !packets.bytes.is_empty() {
            let mut checked = [None; CHECKED_TOGETHER];
            for (identification, (guess, bytes)) in checked.iter_mut().zip(packets.clone()) {
                *identification = prefix.check(guess, bytes);
            }
            for (&identification, (_, bytes)) in checked.iter().zip(&mut packets) {
                if let Some(packet) =
                    &parse(&envelope.route, identification, bytes, socket, &mut cx.out.counters)
                {
                    has_write |=
                        matches!(packet.header.body, Body::Write(position, _, None) if position.ends());
                    qp.receive(packet, cx);
                }
            }
        }
        place.mark_dirty(qpn, &mut self.dirty);
        has_write
    }

    /// Passes a packet that [`Self::check`] has accepted to a QP.
    #[inline]
    pub fn deliver(&mut self, qpn: Qpn, packet: &Packet<'_>, wire: &mut dyn Wire) {
        let Some((qp, place)) = self.qps.get_mut(&qpn).map(|entry| &mut **entry) else {
            return self.stray(packet.route, &format_args!("there is no QP {qpn}"));
        };
        let path = &mut self.paths[place.path].path;
        qp.receive(packet, &mut Cx { now: self.now, keys: &mut self.keys, out: &mut self.out, wire, path });
        place.mark_dirty(qpn, &mut self.dirty);
    }

    /// Handles a ping or a hello, or the reply to one, that arrived by `route`.
    pub fn on_mad(&mut self, route: &Route, mad: TransportMad, wire: &mut dyn Wire) {
        match mad {
            TransportMad::Ping(ping) => self.on_ping(route, ping, wire),
            TransportMad::Hello(hello) => self.on_hello(route, hello, wire),
        }
    }

    /// Handles a hello. If no QP is connected to the sender, nothing is recorded, and we send our own hello
    /// later.
    fn on_hello(&mut self, route: &Route, hello: Hello, wire: &mut dyn Wire) {
        if !hello.is_reply {
            self.send_mad(
                &Route::new(route.destination, route.source),
                &hello.reply(self.out.features).mad(),
                wire,
            );
        }
        if let Some(index) = self.paths.find(PeerId::of(route.source, hello.sender)) {
            self.paths[index].path.with_peer(|peer| peer.agree(hello.features));
            self.paths.pass_on_wake_ups(index);
        }
    }

    fn on_ping(&mut self, route: &Route, ping: Ping, wire: &mut dyn Wire) {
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

    /// Lets a receive complete before its ACK is sent, if the message requested none, and announces that to
    /// peers. The caller promises to call [`Self::stop_delaying_acks`] before the process ends.
    pub fn delay_acks(&mut self) {
        self.out.features.delays_acks = true;
    }

    /// Puts every delayed ACK on `wire`.
    pub fn stop_delaying_acks(&mut self, wire: &mut dyn Wire) {
        self.out.features.delays_acks = false;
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
        let identification = self.icrc.prefix(envelope, bytes.len()).check(guess, bytes);
        parse(&envelope.route, identification, bytes, SocketState::default(), &mut self.out.counters)
    }

    pub fn stray(&mut self, route: &Route, reason: &dyn Display) {
        stray(route, reason, &mut self.out.counters);
    }
}

/// Parses a packet. `identification` is the result of its ICRC check.
#[inline(always)]
fn parse<'p>(
    route: &'p Route,
    identification: Option<u16>,
    bytes: &'p [u8],
    socket: SocketState,
    counters: &mut Counters,
) -> Option<Packet<'p>> {
    let (header, payload) =
        Header::parse(bytes).map_err(|malformed| stray(route, &malformed, counters)).ok()?;
    let Some(identification) = identification else {
        tracing::debug!("a packet from {} has a wrong ICRC", route.source);
        counters.icrc_errors += 1;
        return None;
    };
    Some(Packet { route, identification, len: bytes.len(), header, payload, socket })
}

#[cold]
fn stray(route: &Route, reason: &dyn Display, counters: &mut Counters) {
    tracing::debug!("a packet from {} is dropped: {reason}", route.source);
    counters.stray_pkts += 1;
}
