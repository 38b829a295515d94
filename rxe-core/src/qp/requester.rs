//! The requester turns the send queue into packets.
//!
//! PSNs here are 64 bits wide, so they never wrap; a packet carries the low 24.

use std::collections::VecDeque;
use std::ops::Range;

use super::{Cx, Qp, QpAttr, QpState, QpType};
use crate::memory::Violation;
use crate::queue::SendWqe;
use crate::wire::{Body, Header, Position, Reth, Service};
use crate::{
    Access, Extra, Instant, Operation, Payload, Psn, RemoteAddress, Route, SendFlags, Status, Target,
};

/// A Q_Key with this bit stands for the sending QP's own.
const CONTROLLED_QKEY: u32 = 1 << 31;
/// How much a program may post before it is sent without waiting for the next poll.
const GATHER_BYTES: u32 = 32 << 10;
const GATHER_REQUESTS: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Phase {
    /// Sends as the window allows.
    #[default]
    Streaming,
    /// The peer has been silent or not ready: sends the oldest packet alone, outside the window.
    ProbeDue,
    /// Waits for the answer to the packet sent then.
    Probing(Instant),
    /// Waits out an RNR NAK.
    NotReady { until: Instant },
}

/// The state that the requester and the completer share.
#[derive(Default)]
pub(super) struct Requester {
    pub phase: Phase,
    /// The oldest PSN that has not been acknowledged.
    pub unacked: u64,
    /// The PSN to send next. A retry moves it back to `unacked`.
    pub next: u64,
    /// The first PSN that has never been sent.
    pub fresh: u64,
    /// The first PSN that no request has.
    unassigned: u64,
    /// Where in the send queue `next` is.
    pub cursor: usize,
    /// How many requests at the front of the send queue have been begun.
    pub begun: usize,
    /// The PSNs of each request packet that awaits a response. A retry keeps to these bounds, so
    /// that the responder sees each as wholly new or wholly a duplicate.
    pub awaited: VecDeque<Range<u64>>,
    /// The PSN whose answer will give the round trip, and when it left.
    pub timed: Option<(u64, Instant)>,
    /// The first response seen beyond a missing one.
    pub gap: Option<u64>,
    pub timeout_at: Option<Instant>,
    pub probe_at: Option<Instant>,
    /// Where `next` was before a probe moved it back.
    pub resume: Option<u64>,
    /// Whether the last progress took `next` there again.
    pub has_resumed: bool,
    /// Probes since the last progress.
    pub probes: u8,
    pub retries: u8,
    pub rnr_retries: u8,
}

impl Requester {
    pub fn new(psn: u64) -> Self {
        Self { unacked: psn, next: psn, fresh: psn, unassigned: psn, ..Self::default() }
    }

    pub fn assign(&mut self, packets: u32) -> Range<u64> {
        let start = self.unassigned;
        self.unassigned += u64::from(packets);
        start..self.unassigned
    }

    pub fn next_new_psn(&self) -> Psn {
        Psn::new(self.fresh as u32)
    }

    pub fn refill_retries(&mut self, attr: &QpAttr) {
        (self.retries, self.rnr_retries) = (attr.retry_count, attr.rnr_retry);
    }

    /// Goes back to the oldest packet that has not been acknowledged.
    pub fn rewind(&mut self, phase: Phase) {
        (self.phase, self.next, self.cursor) = (phase, self.unacked, 0);
        (self.timed, self.probe_at, self.resume) = (None, None, None);
    }
}

impl Qp {
    /// Whether there is a request to go on with, if the window allows.
    #[inline]
    pub fn can_request(&self) -> bool {
        let requester = &self.requester;
        let Some(wqe) = self.sq.wqes.get(requester.cursor) else { return false };
        let may_begin = || self.attr.state == QpState::Rts && !self.is_fenced(wqe);
        let has_read_slot = || requester.awaited.len() < self.attr.max_rd_atomic.max(1).into();
        matches!(requester.phase, Phase::Streaming | Phase::ProbeDue)
            && wqe.error.is_none()
            && (requester.cursor < requester.begun || may_begin())
            && (!wqe.operation.wants_response() || requester.next < requester.fresh || has_read_slot())
    }

    fn is_fenced(&self, wqe: &SendWqe) -> bool {
        wqe.flags.contains(SendFlags::FENCE)
            && match wqe.operation {
                Operation::LocalInvalidate(_) => self.requester.cursor > 0,
                _ => !self.requester.awaited.is_empty(),
            }
    }

    pub fn owes_probe(&self) -> bool {
        self.requester.phase == Phase::ProbeDue && self.can_request()
    }

    /// What its packets in flight take of the path's window.
    pub fn in_flight(&self) -> u64 {
        let Requester { phase, cursor, next, unacked, .. } = self.requester;
        if phase == Phase::Streaming {
            self.sq.cost_before(cursor, next) - self.sq.cost_before(0, unacked)
        } else {
            0
        }
    }

    /// Whether the newest request may wait for company: it is small, and an answer is on its way.
    pub fn may_gather(&self) -> bool {
        let requester = &self.requester;
        let unsent = self.sq.wqes.len() - requester.cursor;
        let length = self.sq.wqes.back().map_or(0, |wqe| wqe.length);
        requester.unacked < requester.next
            && unsent < GATHER_REQUESTS
            && length < GATHER_BYTES / unsent.max(1) as u32
    }

    /// Takes one turn at sending, and counts the steps.
    pub fn request(&mut self, cx: &mut Cx<'_>) -> u32 {
        let probing = self.requester.phase == Phase::ProbeDue;
        let (start, turn, mut steps) = (self.requester.next, cx.path.turn(), 0);
        let mut left = if probing { 1 } else { turn };
        while left > 0 && self.can_request() {
            let cost = self.sq.wqes[self.requester.cursor].packet_cost;
            let room = if probing { 1 } else { self.room(left, turn) };
            let taken = self.request_next(room, turn, cx).unwrap_or_else(|(status, violation)| {
                self.doom(self.requester.cursor, status, &violation);
                1
            });
            (steps, left) = (steps + taken, left.saturating_sub(taken * cost));
        }
        if left == 0 {
            // The peer can work on this turn while the next is made.
            cx.out.wire.flush();
        }
        if !self.kind.is_reliable() {
            self.requester.unacked = self.requester.next;
        } else if self.requester.next > start {
            self.start_timers(cx);
        }
        self.retire(cx);
        steps
    }

    /// How many packets the request at the cursor may send, with `left` of a turn to go.
    #[inline]
    fn room(&self, left: u32, turn: u32) -> u32 {
        let Requester { cursor, next, .. } = self.requester;
        let wqe = &self.sq.wqes[cursor];
        let rest = wqe.psns.end.saturating_sub(next);
        let cost = rest * u64::from(wqe.packet_cost);
        if cost < left.into() {
            // More than it needs, since using up its room would end the turn.
            return rest as u32 + 1;
        }
        // Cutting a message takes one more GSO send, unless its rest can join the next message's packets.
        let joins = matches!(wqe.operation, Operation::Send(_)) && self.follows_at_once(cursor + 1);
        if !joins && cost <= (left + turn / 2).into() { rest as u32 } else { left.div_ceil(wqe.packet_cost) }
    }

    /// Goes on with the request at the cursor, for `room` packets at most.
    fn request_next(&mut self, room: u32, turn: u32, cx: &mut Cx<'_>) -> Result<u32, (Status, Violation)> {
        let index = self.requester.cursor;
        if index == self.requester.begun {
            self.begin(&self.sq.wqes[index], cx)?;
            self.requester.begun += 1;
        }
        let wqe = &self.sq.wqes[index];
        let (start, end, fresh) = (self.requester.next, wqe.psns.end, self.requester.fresh);
        let stop = if wqe.operation.wants_response() {
            let known = self.requester.awaited.iter().find(|psns| psns.contains(&start));
            // A long READ goes as several, so that the window paces its responses too.
            let part = u64::from(turn / wqe.packet_cost);
            let new_end = if end - start <= part * 3 / 2 { end } else { start + part };
            let psns = start..known.map_or(new_end, |psns| psns.end);
            self.ask(wqe, &psns, cx);
            if known.is_none() {
                self.requester.awaited.push_back(psns.clone());
            }
            cx.out.counters.resent_pkts += u64::from(start < fresh);
            psns.end
        } else {
            let stop = end.min(start + u64::from(room));
            // One ACK serves a whole turn.
            let ends_turn = stop == start + u64::from(room) || !self.follows_at_once(index + 1);
            for psn in start..stop {
                self.send_packet(wqe, psn, ends_turn && psn + 1 == stop, cx)
                    .map_err(|why| (Status::LocalProtectionError, why))?;
                cx.out.counters.resent_pkts += u64::from(psn < fresh);
                // Kept true after each packet, since the next may fail.
                (self.requester.next, self.requester.fresh) = (psn + 1, fresh.max(psn + 1));
            }
            stop
        };
        let requester = &mut self.requester;
        if requester.timed.is_none() && fresh <= start && start < stop {
            requester.timed = Some((stop - 1, cx.now));
        }
        (requester.next, requester.fresh) = (stop, fresh.max(stop));
        requester.cursor += usize::from(stop == end);
        Ok(((stop - start) as u32).max(1))
    }

    /// Whether the request at `index` is sure to send a packet as soon as those before it have.
    fn follows_at_once(&self, index: usize) -> bool {
        self.sq.wqes.get(index).is_some_and(|wqe| {
            matches!(wqe.operation, Operation::Send(_) | Operation::Write(..))
                && wqe.error.is_none()
                && !wqe.flags.contains(SendFlags::FENCE)
                && self.attr.state == QpState::Rts
        })
    }

    /// Does what is done once for a request, however often it is sent.
    fn begin(&self, wqe: &SendWqe, cx: &mut Cx<'_>) -> Result<(), (Status, Violation)> {
        let (by, sges) = (self.accessor(), self.sq.sges(wqe));
        let checked = match &wqe.operation {
            Operation::Bind(bind) => cx.keys.bind(by, bind),
            Operation::Register(key, mapping) => cx.keys.fast_register(by, *key, mapping),
            Operation::LocalInvalidate(key) => cx.keys.invalidate(by, *key),
            Operation::Read(_) | Operation::Atomic(..) => cx.keys.check_local(by, sges, Access::LOCAL_WRITE),
            // A single packet is checked as it is gathered.
            _ if wqe.psns.end - wqe.psns.start == 1 => Ok(()),
            _ => cx.keys.check_local(by, sges, Access::empty()),
        };
        let status = if wqe.operation.is_local() { Status::BindError } else { Status::LocalProtectionError };
        checked.map_err(|why| (status, why))
    }

    /// Sends one packet of a SEND or an RDMA WRITE.
    #[inline]
    fn send_packet(
        &self,
        wqe: &SendWqe,
        psn: u64,
        ends_turn: bool,
        cx: &mut Cx<'_>,
    ) -> Result<(), Violation> {
        let mtu = self.attr.path_mtu.bytes();
        if self.kind == QpType::Ud && wqe.length > mtu {
            // InfiniBand asks for neither a packet nor an error here.
            tracing::warn!("QP {} drops a datagram of {} bytes: the MTU is {mtu}", self.qpn, wqe.length);
            return Ok(());
        }
        let offset = (psn - wqe.psns.start) as u32 * mtu;
        let len = mtu.min(wqe.length - offset) as usize;
        let position = Position::new(psn == wqe.psns.start, psn + 1 == wqe.psns.end);
        let (body, takes_receive) = match wqe.operation {
            Operation::Write(remote, immediate) => {
                let reth = position.starts().then_some(Reth { remote, length: wqe.length });
                (Body::Write(position, reth, immediate.filter(|_| position.ends())), immediate.is_some())
            }
            Operation::Send(extra) if position.ends() => (Body::Send(position, extra), true),
            _ => (Body::Send(position, Extra::None), true),
        };
        let (route, mut header) = self.address(wqe, psn, body);
        header.ack_request = self.kind.is_reliable() && ends_turn;
        header.solicited = takes_receive && position.ends() && wqe.flags.contains(SendFlags::SOLICITED);
        cx.out.send(self.qpn, route, &header, len, |room| match self.sq.data(wqe) {
            Payload::Sges(sges) => cx.keys.gather(self.accessor(), sges, offset, room),
            Payload::Inline(bytes) => {
                room.copy_from_slice(&bytes[offset as usize..][..len]);
                Ok(())
            }
        })
    }

    /// Sends the one packet that asks for the responses `psns`.
    fn ask(&self, wqe: &SendWqe, psns: &Range<u64>, cx: &mut Cx<'_>) {
        let (body, payload) = match &wqe.operation {
            &Operation::Read(RemoteAddress { addr, rkey }) => {
                let byte = |psn: u64| {
                    ((psn - wqe.psns.start) * u64::from(self.attr.path_mtu.bytes())).min(wqe.length.into())
                };
                let remote = RemoteAddress { addr: addr.wrapping_add(byte(psns.start)), rkey };
                (
                    Body::ReadRequest(Reth { remote, length: (byte(psns.end) - byte(psns.start)) as u32 }),
                    &[][..],
                )
            }
            &Operation::Atomic(remote, atomic) => (Body::Atomic(remote, atomic), &[][..]),
            &Operation::Flush(remote, flush) => (Body::Flush(remote, flush), &[][..]),
            Operation::AtomicWrite(remote, bytes) => {
                (Body::AtomicWrite(Reth { remote: *remote, length: 8 }), &bytes[..])
            }
            _ => return,
        };
        let (route, header) = self.address(wqe, psns.start, body);
        cx.out.send_bytes(self.qpn, route, &Header { ack_request: true, ..header }, payload);
    }

    #[inline]
    fn address<'a>(&'a self, wqe: &'a SendWqe, psn: u64, body: Body) -> (&'a Route, Header) {
        let (route, dest_qp, service) = match &wqe.target {
            Target::Datagram(to) => {
                let qkey = if to.qkey & CONTROLLED_QKEY == 0 { to.qkey } else { self.attr.qkey };
                (&to.route, to.qpn, Service::Ud { qkey, source_qp: self.qpn })
            }
            &Target::Srq(srq) => (&self.route, self.attr.dest_qpn, Service::Xrc { srq }),
            Target::Peer if self.kind == QpType::Uc => (&self.route, self.attr.dest_qpn, Service::Uc),
            Target::Peer => (&self.route, self.attr.dest_qpn, Service::Rc),
        };
        (route, Header::new(service, dest_qp, Psn::new(psn as u32), body))
    }
}
