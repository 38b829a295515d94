//! Taking a batch of packets to their QPs.

use super::{GSI_QKEY, Hca, Locked};
use crate::qp::Packet;
use crate::wire::{Body, Envelope, Header, Service, icrc};
use crate::{Instant, Qpn, Route};

/// A management datagram that came to QP 1.
#[derive(Debug)]
pub struct Mad<'a> {
    pub route: Route,
    pub bytes: &'a [u8],
}

/// A batch of arrivals. When it is dropped, each QP answers all of its share at once.
pub struct Receiving<'a> {
    hca: &'a Hca,
    now: Instant,
    /// The lane of the last packet, which is likely that of the next.
    current: Option<(usize, Locked<'a>)>,
    /// A bit for each other lane that has had a packet.
    visited: u32,
    has_write: bool,
}

impl Hca {
    #[inline]
    pub fn receiving(&self, now: Instant) -> Receiving<'_> {
        Receiving { hca: self, now, current: None, visited: 0, has_write: false }
    }
}

impl<'a> Receiving<'a> {
    /// Takes a UDP payload. `identification` is a guess at its IPv4 header's.
    /// A management datagram is the caller's to handle, once this batch has been dropped.
    #[inline]
    pub fn packet<'p>(
        &mut self,
        envelope: &Envelope,
        identification: u16,
        bytes: &'p [u8],
    ) -> Option<Mad<'p>> {
        let route = &envelope.route;
        let (header, payload) =
            Header::parse(bytes).map_err(|malformed| self.stray(route, &malformed)).ok()?;
        let Some(identification) = icrc::check(envelope, identification, bytes) else {
            tracing::debug!("a packet from {} has a wrong ICRC", route.source);
            self.any_lane().out.counters.icrc_errors += 1;
            return None;
        };
        let packet = Packet { route, identification, len: bytes.len(), header, payload };
        self.has_write |= matches!(header.body, Body::Write(position, _, None) if position.ends());
        match (header.dest_qp, header.service, header.body) {
            (Qpn::MULTICAST, Service::Ud { .. }, _) => self.deliver_to_group(&packet),
            _ if route.destination.is_multicast() => {
                self.stray(route, &"it is multicast, but not for QP 0xffffff")
            }
            (Qpn::GSI, Service::Ud { qkey: GSI_QKEY, .. }, Body::Send(..)) => {
                return Some(Mad { route: *route, bytes: payload });
            }
            (qpn, ..) => self.deliver(qpn, &packet),
        }
        None
    }

    /// Whether it has brought the end of an RDMA WRITE that no completion will tell of.
    pub fn has_write(&self) -> bool {
        self.has_write
    }

    #[inline]
    fn deliver(&mut self, qpn: Qpn, packet: &Packet<'_>) {
        let into = |lane: &mut Locked<'_>| lane.with(qpn, |qp, cx| qp.receive(packet, cx));
        if self.current.as_mut().and_then(|(_, lane)| into(lane)).is_some() {
            return;
        }
        self.leave();
        let lane = self.hca.directory.read().lane(qpn);
        if lane.and_then(|lane| into(self.enter(lane))).is_none() {
            self.stray(packet.route, &format_args!("there is no QP {qpn}"));
        }
    }

    fn deliver_to_group(&mut self, packet: &Packet<'_>) {
        self.leave();
        for member in self.hca.directory.read().members(packet.route.destination) {
            self.enter(member.lane).with(member.qpn, |qp, cx| qp.receive(packet, cx));
        }
    }

    #[cold]
    fn stray(&mut self, route: &Route, reason: &dyn std::fmt::Display) {
        tracing::debug!("a packet from {} is dropped: {reason}", route.source);
        self.any_lane().out.counters.stray_pkts += 1;
    }

    fn any_lane(&mut self) -> &mut Locked<'a> {
        self.enter(self.current.as_ref().map_or(0, |(index, _)| *index))
    }

    fn enter(&mut self, index: usize) -> &mut Locked<'a> {
        if self.current.as_ref().is_some_and(|(current, _)| *current != index) {
            self.leave();
        }
        let (_, lane) = self.current.get_or_insert_with(|| (index, self.hca.lock(index)));
        lane.set_time(self.now);
        lane
    }

    /// No other lock is taken while a lane's is held.
    fn leave(&mut self) {
        if let Some((index, _)) = self.current.take() {
            self.visited |= 1 << index;
        }
    }
}

impl Drop for Receiving<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some((index, mut lane)) = self.current.take() {
            lane.run();
            self.visited &= !(1 << index);
        }
        while self.visited != 0 {
            self.hca.lock(self.visited.trailing_zeros() as usize).run();
            self.visited &= self.visited - 1;
        }
    }
}
