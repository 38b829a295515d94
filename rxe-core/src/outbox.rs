//! What QPs produce: packets, and the completions and events that must not be seen before them.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;

use urxe_route::Addressee;

use crate::peer::Features;
use crate::queue::Finished;
use crate::wire::icrc::{ICRC_LEN, Icrc};
use crate::wire::{Body, Envelope, GSI_QKEY, Header, Position, Room, Service, Wire};
use crate::worst_case::{Delay, WorstCase};
use crate::{Counters, EventKind, Extra, Interval, Persist, Psn, Qpn, Route, Status};

/// The most payload in a run of packets, so that it is still in the first-level cache when it is sealed.
const RUN_BYTES: u32 = 16 << 10;

/// Returns true if the process that owns a QP at an address is stopped, as at a breakpoint. Called at
/// timeouts.
pub type IsStopped = Arc<dyn Fn(IpAddr, Qpn) -> bool + Send + Sync>;

/// Something for the program to see.
#[derive(Clone, Copy)]
pub(crate) enum Outcome {
    /// The next this many entries of [`Outbox::finished`], which belong to one work queue and enter its CQ
    /// together.
    Finished(usize),
    Event(EventKind),
    LastWqe,
    /// The QP has entered RESET. `Connected` means that it has entered RTR.
    Reset,
    Connected,
    /// Outcomes that `--worst-case` delayed are now due. This belongs to no QP.
    LateOnesDue,
}

/// Packets of one size, with the PSNs from `first`'s on.
struct Run<'a> {
    sender: Qpn,
    addressee: Qpn,
    route: &'a Route,
    first: &'a Header,
    /// The offset of the payload in each packet.
    start: usize,
    len: u32,
    most: u32,
}

#[derive(Default)]
pub(crate) struct Outbox {
    icrc: Icrc,
    gsi_psn: Psn,
    /// Published only after the preceding packets have been sent, so that a program may exit on any
    /// completion.
    pub outcomes: Vec<(Qpn, Outcome)>,
    pub finished: Vec<Finished>,
    /// The features that the lane announces in a hello, and must then honour.
    pub features: Features,
    pub persists: Vec<Persist>,
    pub counters: Counters,
    pub worst_case: Option<Box<WorstCase>>,
    pub is_stopped: Option<IsStopped>,
}

impl Outbox {
    /// Returns how long to delay the next action of this kind. Only `--worst-case` has delays.
    #[inline]
    pub fn delay(&mut self, kind: Delay) -> Option<Interval> {
        self.worst_case.as_mut()?.delay(kind)
    }

    #[inline]
    pub fn complete(&mut self, finished: Finished) {
        crate::history::of::completion(
            &finished.completion,
            matches!(finished.queue, crate::queue::WorkQueue::Send),
        );
        if finished.completion.status != Status::Success {
            self.counters.totals.count_failure(finished.completion.status);
        }
        self.add_completion(finished);
    }

    /// Like [`Self::complete`], for a completion that has already been counted and recorded.
    #[inline]
    pub fn add_completion(&mut self, finished: Finished) {
        let shares_queue = self.finished.last().is_some_and(|last| last.queue.is(&finished.queue));
        match self.outcomes.last_mut() {
            Some((qpn, Outcome::Finished(count))) if *qpn == finished.completion.qpn && shares_queue => {
                *count += 1
            }
            _ => self.outcomes.push((finished.completion.qpn, Outcome::Finished(1))),
        }
        self.finished.push(finished);
    }

    /// Queues a packet with `len` bytes of payload, or a run of up to `most` such packets of one message, and
    /// returns their number. `fill` writes each payload, given its offset in the run. If it fails, nothing is
    /// sent.
    #[inline]
    pub fn send<E>(
        &mut self,
        wire: &mut dyn Wire,
        sender: Qpn,
        route: &Route,
        header: &Header,
        (len, most): (u32, u32),
        fill: impl FnMut(u32, &mut [u8]) -> Result<(), E>,
    ) -> Result<u32, E> {
        self.send_between(wire, (sender, header.dest_qp), route, header, (len, most), fill)
    }

    #[inline]
    fn send_between<E>(
        &mut self,
        wire: &mut dyn Wire,
        (sender, addressee): (Qpn, Qpn),
        route: &Route,
        first: &Header,
        (len, most): (u32, u32),
        mut fill: impl FnMut(u32, &mut [u8]) -> Result<(), E>,
    ) -> Result<u32, E> {
        let mut headers = [0; Header::MOST_BYTES];
        let start = first.write(len as usize, &mut headers);
        let run = Run { sender, addressee, route, first, start, len, most };
        self.send_run(wire, run, |index, packet| {
            match packet.first_chunk_mut() {
                // A fixed-size copy avoids a call to `memcpy`. The payload overwrites the excess.
                Some(room) if len as usize >= Header::MOST_BYTES => *room = headers,
                _ => packet[..start].copy_from_slice(&headers[..start]),
            }
            if index > 0 {
                first.advance(&mut packet[..start], index, len);
            }
            fill(index * len, &mut packet[start..])
        })
    }

    /// Like [`Self::send`], for a run of one-packet messages with `first`'s opcode and route. Given a
    /// message's index in the run, `make` writes its payload and returns its headers.
    #[inline]
    pub fn send_messages<E>(
        &mut self,
        wire: &mut dyn Wire,
        sender: Qpn,
        route: &Route,
        first: &Header,
        (len, most): (u32, u32),
        mut make: impl FnMut(u32, &mut [u8]) -> Result<Header, E>,
    ) -> Result<u32, E> {
        let start = first.write(len as usize, &mut [0; Header::MOST_BYTES]);
        let run = Run { sender, addressee: first.dest_qp, route, first, start, len, most };
        self.send_run(wire, run, |index, packet| {
            let (headers, payload) = packet.split_at_mut(start);
            make(index, payload).map(|header| _ = header.write(len as usize, headers))
        })
    }

    /// Queues a run of packets. `write` fills in the headers and the payload of each.
    #[inline(always)]
    fn send_run<E>(
        &mut self,
        wire: &mut dyn Wire,
        Run { sender, addressee, route, first, start, len, most }: Run<'_>,
        mut write: impl FnMut(u32, &mut [u8]) -> Result<(), E>,
    ) -> Result<u32, E> {
        let end = start + len.next_multiple_of(4) as usize;
        let size = end + ICRC_LEN;
        let Room { bytes, identification, source_port, destination_port } = match most {
            ..=1 => wire.reserve(route, addressee, size, sender),
            _ => wire.reserve_run(route, first, size, most.min(RUN_BYTES / len.max(1)), sender),
        };
        let (mut count, mut rest) = (0, &mut *bytes);
        while let Some(packet) = rest.split_off_mut(..size) {
            // Zeroes the padding, before the headers or the payload take the rest of its word.
            packet[end - 4..end].fill(0);
            write(count, &mut packet[..start + len as usize])?;
            count += 1;
        }
        // The ICRC covers our copy, so it is right even if the program changes its memory meanwhile. A
        // separate loop lets the CPU compute several at once.
        self.icrc.seal_run(
            &Envelope { route: *route, source_port, destination_port },
            identification,
            bytes,
            size,
        );
        crate::history::of::packets_sent(sender, first, count);
        wire.commit();
        self.counters.sent_pkts += u64::from(count);
        self.counters.totals.sent_bytes += u64::from(count) * size as u64;
        tracing::trace!("QP {sender} sends {count} of {first:?} with {len} bytes");
        Ok(count)
    }

    /// Queues a management datagram from QP 1 to QP 1.
    pub fn send_mad(&mut self, wire: &mut dyn Wire, route: &Route, mad: &[u8]) {
        let service = Service::Ud { qkey: GSI_QKEY, source_qp: Qpn::GSI };
        let header = Header::new(service, Qpn::GSI, self.gsi_psn, Body::Send(Position::Only, Extra::None));
        self.gsi_psn = self.gsi_psn + 1;
        // Management datagrams take no part in congestion control.
        let route = Route { traffic_class: route.traffic_class & !Route::ECN_MASK, ..*route };
        let ends = (Qpn::GSI, Qpn::new(Addressee::of_mad(mad).qp()));
        let Ok(_) = self.send_between(wire, ends, &route, &header, (mad.len() as u32, 1), copy_of(mad));
    }

    pub fn send_bytes(
        &mut self,
        wire: &mut dyn Wire,
        sender: Qpn,
        route: &Route,
        header: &Header,
        payload: &[u8],
    ) {
        let Ok(_) = self.send(wire, sender, route, header, (payload.len() as u32, 1), copy_of(payload));
    }
}

fn copy_of(payload: &[u8]) -> impl FnMut(u32, &mut [u8]) -> Result<(), Infallible> {
    |_, room| {
        room.copy_from_slice(payload);
        Ok(())
    }
}
