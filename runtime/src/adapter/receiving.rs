//! Taking a batch of packets to their QPs.

use std::sync::atomic::Ordering::Relaxed;

use super::backlog::Backlog;
use super::{FIRST_LANE, GSI_LANE, Hca, LaneCell, Locked, Poller};
use crate::os::sync::MutexGuard;
use rxe_core::wire::{Body, Envelope, GSI_QKEY, Segments, Service};
use rxe_core::{Instant, Interval, Packet, Qpn, Route, SocketState, TransportMad};

/// For this long after the socket has overflowed, that is taken to be the cause of any gap. A QP finds
/// its gap only with its next packet, and reports it after the reorder window.
const OVERFLOW_MEMORY: Interval = Interval::from_millis(10);

/// A management datagram that came to QP 1.
#[derive(Debug)]
pub struct Mad<'a> {
    pub route: Route,
    pub bytes: &'a [u8],
}

/// A batch of arrivals. When it is dropped, each QP answers all of its share at once.
///
/// Batches must be given their packets in the order of arrival, so one at a time.
pub struct Receiving<'a> {
    hca: &'a Hca,
    now: Instant,
    /// Whether packets only go into their lanes' backlogs.
    is_sorting: bool,
    /// The QP of the last packet, which is likely that of the next, and its lane.
    last: Option<(Qpn, usize)>,
    /// One lane's backlog while it is sorting, and one lane otherwise.
    backlog: Option<(usize, MutexGuard<'a, Backlog>)>,
    current: Option<(usize, Locked<'a>)>,
    /// A bit for each other lane that has had a packet.
    visited: u32,
    has_write: bool,
    socket: SocketState,
    /// A ping speaks of all that came before it, so these are seen to last.
    transport_mads: Vec<(Route, TransportMad)>,
}

impl Hca {
    /// A batch whose packets are executed as they come.
    #[inline]
    pub fn receiving(&self, now: Instant) -> Receiving<'_> {
        let mut batch = self.sorting(now);
        batch.stop_sorting();
        batch
    }

    /// While other threads poll too, a batch that only sorts its packets by lane. Then the socket is
    /// soon free, and each thread executes its own in [`Self::progress_for`].
    #[inline]
    pub fn receiving_for(&self, poller: Poller, now: Instant) -> Receiving<'_> {
        if self.has_company(poller, now) { self.sorting(now) } else { self.receiving(now) }
    }

    /// A batch that only sorts, as far as it can.
    #[inline]
    pub fn sorting(&self, now: Instant) -> Receiving<'_> {
        Receiving {
            hca: self,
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

    /// A ping or a hello for a process that is gone may come to any other on its port, which must not answer for it.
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
    /// The next packets are read `now`, after `wait` in the socket, and may be the first since it dropped some.
    #[inline]
    pub fn note_socket(&mut self, now: Instant, wait: Interval, follows_overflow: bool) {
        self.now = now;
        let overflowed_until = &self.hca.overflowed_until;
        if follows_overflow {
            overflowed_until.store((self.now + OVERFLOW_MEMORY).as_nanos(), Relaxed);
        }
        self.socket =
            SocketState { wait, has_overflowed: self.now.as_nanos() < overflowed_until.load(Relaxed) };
    }

    /// Management datagrams are given to `keep`, for the caller to handle once this batch has been dropped.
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

    /// Whether it has executed the end of an RDMA WRITE that no completion will tell of.
    pub fn has_write(&self) -> bool {
        self.has_write
    }

    #[inline]
    fn lane_of(&mut self, qpn: Qpn) -> Option<usize> {
        if self.last.is_none_or(|(last, _)| last != qpn) {
            let here = self.current.as_mut().and_then(|(index, lane)| lane.kind_of(qpn).map(|_| *index));
            let lane = here.or_else(|| {
                self.leave();
                self.hca.directory.read().lane(qpn)
            });
            self.last = Some((qpn, lane?));
        }
        self.last.map(|(_, lane)| lane)
    }

    #[inline]
    fn backlog(&mut self, lane: usize) -> &mut Backlog {
        self.backlog.take_if(|(index, _)| *index != lane);
        &mut self.backlog.get_or_insert_with(|| (lane, self.hca.lanes[lane].backlog())).1
    }

    /// What has been sorted came first, so it is executed first.
    #[inline]
    fn stop_sorting(&mut self) {
        if std::mem::take(&mut self.is_sorting) && self.hca.lanes_in_use().iter().any(LaneCell::has_backlog) {
            self.receive_backlogs();
        }
    }

    #[inline(never)]
    fn receive_backlogs(&mut self) {
        self.backlog = None;
        for (index, _) in self.hca.lanes.iter().enumerate().filter(|(_, cell)| cell.has_backlog()) {
            self.has_write |= self.enter(index).receive_backlog();
        }
    }

    /// One for QP 1, for a group or for nobody.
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
        for member in self.hca.directory.read().members(packet.route.destination) {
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
        let (_, lane) = self.current.get_or_insert_with(|| (index, self.hca.lock(index)));
        lane.set_time(self.now);
        lane
    }

    /// Comes before the lock of the directory or of another lane is taken.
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
            self.hca.lock(self.visited.trailing_zeros() as usize).run();
            self.visited &= self.visited - 1;
        }
        self.transport_mads.iter().for_each(|(route, mad)| self.hca.on_transport_mad(route, *mad, self.now));
    }
}
