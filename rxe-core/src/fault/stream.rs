//! Identifies packets in a way that is stable from one run to the next.
//!
//! QP numbers, keys and first PSNs are random, and resends depend on timing. So a QP is identified by its
//! order of creation, a packet by its distance from the first PSN, and resends are counted separately.

use std::fmt;
use std::net::IpAddr;

use super::Direction;
use super::kind::Kind;
use crate::NumberMap;
use crate::wire::{Header, Service};
use crate::{Psn, QpChange, Qpn};

/// One QP's packets in one direction that share a PSN sequence, or its datagrams, which have none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct StreamId {
    /// The QP's serial number, counted from 1. Zero stands for QP 1 and all unknown QPs.
    pub qp: u64,
    pub direction: Direction,
    flow: Flow,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Flow {
    Requests,
    Responses,
    /// ACKs depend on how packets were batched, so they are counted apart from the other responses.
    Acknowledgements,
    Datagrams,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub stream: StreamId,
    position: u64,
    /// Zero the first time that this position is seen. Otherwise, the number of repeats in the stream so far.
    repeat: u64,
}

impl Place {
    /// Returns true if the packet carries data or a request that has passed before.
    pub fn is_resend(&self) -> bool {
        self.repeat > 0 && self.stream.flow != Flow::Acknowledgements
    }

    pub fn after(self, count: u32) -> Self {
        Self { position: self.position + u64::from(count), ..self }
    }

    /// Returns a random generator that depends only on the seed and this packet's identity.
    pub fn rng(&self, seed: u64) -> fastrand::Rng {
        let StreamId { qp, direction, flow } = self.stream;
        let words = [qp, direction as u64, flow as u64, self.position, self.repeat];
        let mix = |state: u64, word: u64| fastrand::Rng::with_seed(state).u64(..) ^ word;
        fastrand::Rng::with_seed(mix(words.into_iter().fold(seed, mix), 0))
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { stream: StreamId { qp, direction, flow }, position, repeat } = self;
        write!(f, "QP #{qp} {flow:?} {direction:?} {position}")?;
        if *repeat > 0 { write!(f, " (repeat {repeat})") } else { Ok(()) }
    }
}

#[derive(Clone, Copy, Default)]
struct Stream {
    /// One more than the furthest position so far.
    reach: u64,
    repeats: u64,
}

impl Stream {
    /// Returns the next packet's position and repeat number. `psns` holds the stream's first PSN and the
    /// packet's, unless it is a datagram.
    fn next(&mut self, psns: Option<(Psn, Psn)>) -> (u64, u64) {
        let position = match psns {
            None => self.reach,
            Some((first, psn)) if self.reach == 0 => Psn::new(psn.since(first) as u32).get().into(),
            Some((first, psn)) => {
                self.reach.saturating_add_signed(psn.since(first + self.reach as u32).into())
            }
        };
        if position < self.reach {
            self.repeats += 1;
            return (position, self.repeats);
        }
        self.reach = position + 1;
        (position, 0)
    }
}

#[derive(Default)]
struct Known {
    serial: u64,
    sq_psn: Psn,
    rq_psn: Psn,
    peer: Option<IpAddr>,
    /// Allocated when a fault first applies to the QP.
    progress: Option<Box<Progress>>,
}

#[derive(Default)]
struct Progress {
    streams: [[Stream; 4]; 2],
    posts: u64,
}

/// The QPs of a device. They are tracked even without faults, since faults may be set at any time.
#[derive(Default)]
pub(super) struct Streams {
    qps: NumberMap<Qpn, Known>,
    unknown: Known,
    made: u64,
}

impl Streams {
    pub fn add(&mut self, qpn: Qpn) {
        self.made += 1;
        self.qps.insert(qpn, Known { serial: self.made, ..Known::default() });
    }

    pub fn change(&mut self, qpn: Qpn, change: &QpChange) {
        if let Some(known) = self.qps.get_mut(&qpn) {
            known.sq_psn = change.sq_psn.unwrap_or(known.sq_psn);
            known.rq_psn = change.rq_psn.unwrap_or(known.rq_psn);
            known.peer = change.address.map(|address| address.destination.to_canonical()).or(known.peer);
            known.progress.take_if(|_| change.state == Some(crate::QpState::Reset));
        }
    }

    pub fn remove(&mut self, qpn: Qpn) {
        self.qps.remove(&qpn);
    }

    pub fn restart(&mut self) {
        self.qps.values_mut().chain([&mut self.unknown]).for_each(|known| known.progress = None);
    }

    /// Counts a send request. Returns its QP's serial number, the number of earlier requests, and the QP's
    /// peer.
    pub fn count_post(&mut self, qpn: Qpn) -> Option<(u64, u64, Option<IpAddr>)> {
        let known = self.qps.get_mut(&qpn)?;
        let progress = known.progress.get_or_insert_default();
        progress.posts += 1;
        Some((known.serial, progress.posts - 1, known.peer))
    }

    /// Counts a packet from or to the local QP `qpn`, and returns its identity.
    pub fn place(&mut self, qpn: Qpn, direction: Direction, header: &Header, kind: Kind) -> Place {
        let (id, stream, psns) = self.find(qpn, direction, header, kind);
        let (position, repeat) = stream.next(psns);
        Place { stream: id, position, repeat }
    }

    /// Returns the identity that a packet from `qpn` would get, without counting it. `None` for a resend or a
    /// datagram.
    pub fn place_if_new(&mut self, qpn: Qpn, header: &Header, kind: Kind) -> Option<Place> {
        let (id, &mut mut stream, psns) = self.find(qpn, Direction::Out, header, kind);
        let (position, repeat) = stream.next(Some(psns?));
        (repeat == 0).then_some(Place { stream: id, position, repeat })
    }

    fn find(
        &mut self,
        qpn: Qpn,
        direction: Direction,
        header: &Header,
        kind: Kind,
    ) -> (StreamId, &mut Stream, Option<(Psn, Psn)>) {
        let known = self.qps.get_mut(&qpn).unwrap_or(&mut self.unknown);
        let flow = match kind {
            _ if known.serial == 0 || matches!(header.service, Service::Ud { .. }) => Flow::Datagrams,
            Kind::Cnp => Flow::Datagrams,
            Kind::Ack | Kind::Nak | Kind::RnrNak => Flow::Acknowledgements,
            Kind::ReadResponse | Kind::AtomicAck => Flow::Responses,
            _ => Flow::Requests,
        };
        let is_of_send_queue = (flow == Flow::Requests) == (direction == Direction::Out);
        let first = if is_of_send_queue { known.sq_psn } else { known.rq_psn };
        let stream = &mut known.progress.get_or_insert_default().streams[direction as usize][flow as usize];
        let psns = (flow != Flow::Datagrams).then_some((first, header.psn));
        (StreamId { qp: known.serial, direction, flow }, stream, psns)
    }
}
