//! Names packets in a way that holds from one run to the next.
//!
//! QP numbers, keys and first PSNs are random, and resends depend on timing. So a QP goes by the
//! order in which it was made, a packet by its distance from the first PSN, and resends are counted apart.

use std::fmt;
use std::net::IpAddr;

use super::Direction;
use super::kind::Kind;
use crate::NumberMap;
use crate::wire::{Header, Service};
use crate::{Psn, QpChange, Qpn};

/// The packets of one QP that go one way and share a run of PSNs, or those that have no order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct StreamId {
    /// Counted from 1. Zero stands for QP 1 and all QPs unknown.
    pub qp: u64,
    pub direction: Direction,
    flow: Flow,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Flow {
    Requests,
    Responses,
    /// Which packets are acknowledged depends on how they were batched, so ACKs must not disturb the count of others.
    Acknowledgements,
    Datagrams,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub stream: StreamId,
    position: u64,
    /// Zero the first time that this position is seen, and else its number among the stream's repeats.
    repeat: u64,
}

impl Place {
    /// Whether it carries data or a request that has passed before.
    pub fn is_resend(&self) -> bool {
        self.repeat > 0 && self.stream.flow != Flow::Acknowledgements
    }

    pub fn after(self, count: u32) -> Self {
        Self { position: self.position + u64::from(count), ..self }
    }

    /// The packet's own source of chance.
    pub fn dice(&self, seed: u64) -> fastrand::Rng {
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
    /// The position and repeat of the next packet, which may have a first PSN and its own.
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
    /// Only a QP that has met faults needs these.
    progress: Option<Box<Progress>>,
}

#[derive(Default)]
struct Progress {
    streams: [[Stream; 4]; 2],
    posts: u64,
}

/// The QPs of a device. It is kept with no faults too, since they may be set at any time.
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

    /// Counts a send request, and gives its QP's serial number, how many came before it, and the QP's peer.
    pub fn count_post(&mut self, qpn: Qpn) -> Option<(u64, u64, Option<IpAddr>)> {
        let known = self.qps.get_mut(&qpn)?;
        let progress = known.progress.get_or_insert_default();
        progress.posts += 1;
        Some((known.serial, progress.posts - 1, known.peer))
    }

    /// Places a packet from or to the local QP `qpn`.
    pub fn place(&mut self, qpn: Qpn, direction: Direction, header: &Header, kind: Kind) -> Place {
        let (id, stream, psns) = self.find(qpn, direction, header, kind);
        let (position, repeat) = stream.next(psns);
        Place { stream: id, position, repeat }
    }

    /// The place that a packet from `qpn` would get, if its PSN has not been sent before.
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
