//! Dispatches a batch of received packets to their QPs.

use std::sync::atomic::Ordering::Relaxed;

use super::backlog::Backlog;
use super::{Adapter, FIRST_LANE, GSI_LANE, LaneCell, Locked, Poller};
use crate::os::sync::MutexGuard;
use rxe_core::wire::{Body, Envelope, GSI_QKEY, Segments, Service};
use rxe_core::{Instant, Interval, Packet, Qpn, Route, SocketState, TransportMad};

/// For this long after the socket has overflowed, any gap is blamed on the overflow. A QP finds its gap only
/// with its next packet, and reports it after the reorder window.
const OVERFLOW_MEMORY: Interval = Interval::from_millis(10);

/// A management datagram that came to QP 1.
#[derive(Debug)]
pub struct Mad<'a> {
    pub route: Route,
    pub bytes: &'a [u8],
}

/// A batch of received packets. When it is dropped, each QP sends one answer for all its packets.
///
/// Only one batch may be fed at a time, so that packets stay in their order of arrival.
pub struct Receiving<'a> {
    adapter: &'a Adapter,
    now: Instant,
    /// If set, packets are only queued in their lanes' backlogs, and not processed.
    is_sorting: bool,
    /// Caches the last packet's QP and lane, since the next packet is likely to have the same.
    last: Option<(Qpn, usize)>,
    /// The lock that is held: on one lane's backlog while sorting, and otherwise on one lane (`current`).
    backlog: Option<(usize, MutexGuard<'a, Backlog>)>,
    current: Option<(usize, Locked<'a>)>,
    /// A bit for each other lane that has received a packet in this batch.
    visited: u32,
    has_write: bool,
    socket: SocketState,
    /// Pings and hellos. These are handled last, since a ping's answer covers every packet before it.
    transport_mads: Vec<(Route, TransportMad)>,
}

impl Adapter {
    /// Starts a batch whose packets are processed at once.
    #[inline]
    pub fn receiving(&self, now: Instant) -> Receiving<'_> {
        let mut batch = self.sorting(now);
        batch.stop_sorting();
        batch
    }

    /// Starts a batch for a polling thread. If other threads poll too, the batch only sorts packets by lane.
    /// That frees the socket sooner, and each thread processes its own lanes in [`Self::progress_for`].
    #[inline]
    pub fn receiving_for(&self, poller: Poller, now: Instant) -> Receiving<'_> {
        if self.has_other_pollers(poller, now) { self.sorting(now) } else { self.receiving(now) }
    }

    /// Starts a batch that only sorts packets into backlogs, until one is full or a packet belongs to no
    /// lane.
    #[inline]
    pub fn sorting(&self, now: Instant) -> Receiving<'_> {
        Receiving {
            adapter: self,
            now,
            is_sorting: true,
            last: None,
            backlog: None,
            current: None,
            visited: 0,
            has_write: false,
            socket: SocketState::default(),
            transport_mads: Vec::new(),
        }
    }

    /// Handles a ping or a hello, if it is for this process. One for a dead process may be steered to any
    /// other on the same port, which must not answer in its place.
    #[cold]
    fn on_transport_mad(&self, route: &Route, mad: TransportMad, now: Instant) {
        let directory = self.directory.read();
        let Some(lane) =
            directory.lane(mad.receiver()).or(directory.has_range_of(mad.receiver()).then_some(GSI_LANE))
        else {
            return;
        };
        let mut lane = self.lock(lane);
        lane.set_time(now);
        lane.with_link(|lane, link| lane.on_mad(route, mad, link));
        lane.run();
    }
}

impl<'a> Receiving<'a> {
    /// Records that the next packets were read at `now` after `wait` in the socket. `follows_overflow` is
    /// true if they are the first since the socket dropped packets.
    #[inline]
    pub fn note_socket(&mut self, now: Instant, wait: Interval, follows_overflow: bool) {
        self.now = now;
        let overflowed_until = &self.adapter.overflowed_until;
        if follows_overflow {
            overflowed_until.store((self.now + OVERFLOW_MEMORY).as_nanos(), Relaxed);
        }
        self.socket =
            SocketState { wait, has_overflowed: self.now.as_nanos() < overflowed_until.load(Relaxed) };
    }

    /// Dispatches packets. Management datagrams are passed to `keep`, for the caller to handle after dropping
    /// this batch.
    #[inline]
    pub fn packets(&mut self, envelope: &Envelope, mut packets: Segments<'_>, mut keep: impl FnMut(Mad<'_>)) {
        let socket = self.socket;
        while let Some((qpn, run)) = packets.take_run() {
            let qpn = qpn.filter(|_| !envelope.route.destination.is_multicast());
            let Some((qpn, lane)) = qpn.and_then(|qpn| Some((qpn, self.lane_of(qpn)?))) else {
                run.filter_map(|(guess, bytes)| self.other_packet(envelope, guess, bytes))
                    .for_each(&mut keep);
                continue;
            };
            if !(self.is_sorting && self.backlog(lane).push(qpn, envelope, &run, socket)) {
                self.stop_sorting();
                self.has_write |=
                    self.enter(lane).with_link(|lane, link| lane.receive(qpn, envelope, run, socket, link));
            }
        }
    }

    /// Returns true if the batch has finished an RDMA WRITE that raises no completion.
    pub fn has_write(&self) -> bool {
        self.has_write
    }

    #[inline]
    fn lane_of(&mut self, qpn: Qpn) -> Option<usize> {
        if self.last.is_none_or(|(last, _)| last != qpn) {
            let here = self.current.as_mut().and_then(|(index, lane)| lane.kind_of(qpn).map(|_| *index));
            let lane = here.or_else(|| {
                self.leave();
                self.adapter.directory.read().lane(qpn)
            });
            self.last = Some((qpn, lane?));
        }
        self.last.map(|(_, lane)| lane)
    }

    #[inline]
    fn backlog(&mut self, lane: usize) -> &mut Backlog {
        self.backlog.take_if(|(index, _)| *index != lane);
        &mut self.backlog.get_or_insert_with(|| (lane, self.adapter.lanes[lane].backlog())).1
    }

    /// Switches to processing packets at once. The backlogs are processed first, to keep the order.
    #[inline]
    fn stop_sorting(&mut self) {
        if std::mem::take(&mut self.is_sorting)
            && self.adapter.lanes_in_use().iter().any(LaneCell::has_backlog)
        {
            self.receive_backlogs();
        }
    }

    #[inline(never)]
    fn receive_backlogs(&mut self) {
        self.backlog = None;
        for (index, _) in self.adapter.lanes.iter().enumerate().filter(|(_, cell)| cell.has_backlog()) {
            self.has_write |= self.enter(index).receive_backlog();
        }
    }

    /// Handles a packet for QP 1, for a multicast group or for an unknown QP.
    #[inline(never)]
    fn other_packet<'p>(
        &mut self,
        envelope: &'p Envelope,
        identification: u16,
        bytes: &'p [u8],
    ) -> Option<Mad<'p>> {
        self.stop_sorting();
        let packet = self.any_lane().check(envelope, identification, bytes)?;
        let (route, header) = (packet.route, packet.header);
        match (header.dest_qp, header.service, header.body) {
            (Qpn::MULTICAST, Service::Ud { .. }, _) => self.deliver_to_group(&packet),
            _ if route.destination.is_multicast() => {
                self.any_lane().stray(route, &"it is multicast, but not for QP 0xffffff");
            }
            (Qpn::GSI, Service::Ud { qkey: GSI_QKEY, .. }, Body::Send(..)) => {
                match TransportMad::parse(packet.payload) {
                    Some(mad) => self.transport_mads.push((*route, mad)),
                    None => return Some(Mad { route: *route, bytes: packet.payload }),
                }
            }
            (qpn, ..) => self.any_lane().stray(route, &format_args!("there is no QP {qpn}")),
        }
        None
    }

    fn deliver_to_group(&mut self, packet: &Packet<'_>) {
        self.leave();
        for member in self.adapter.directory.read().members(packet.route.destination) {
            self.enter(member.lane).with_link(|lane, link| lane.deliver(member.qpn, packet, link));
        }
    }

    fn any_lane(&mut self) -> &mut Locked<'a> {
        self.enter(self.current.as_ref().map_or(FIRST_LANE, |(index, _)| *index))
    }

    #[inline]
    fn enter(&mut self, index: usize) -> &mut Locked<'a> {
        if self.current.as_ref().is_some_and(|(current, _)| *current != index) {
            self.leave();
        }
        let (_, lane) = self.current.get_or_insert_with(|| (index, self.adapter.lock(index)));
        lane.set_time(self.now);
        lane
    }

    /// Releases the current lock. Call this before locking the directory or another lane.
    fn leave(&mut self) {
        self.backlog = None;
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
            self.adapter.lock(self.visited.trailing_zeros() as usize).run();
            self.visited &= self.visited - 1;
        }
        self.transport_mads
            .iter()
            .for_each(|(route, mad)| self.adapter.on_transport_mad(route, *mad, self.now));
    }
}
