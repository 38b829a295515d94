//! The requester turns the send queue into packets.
//!
//! PSNs here are 64 bits wide, so they never wrap; a packet carries the low 24.

use std::collections::VecDeque;
use std::ops::Range;

use super::request::{self, Ask};
use super::{Cx, QpContext, QpState};
use crate::memory::Violation;
use crate::peer::{Demand, Grant, Load, gso_send};
use crate::queue::{SendQueue, SendWqe};
use crate::{Access, Instant, Interval, Operation, Psn, SendFlags, Status};

/// How much a program may post before it is sent without waiting for the next poll.
const GATHER_BYTES: u32 = 32 << 10;
const GATHER_REQUESTS: u64 = 64;

/// From this many messages in a row, with none from the peer between them, a QP is streaming and
/// not exchanging requests and replies. A longer pause than this ends the row too.
const BURST: u32 = 4;
const BURST_PAUSE: Interval = Interval::from_millis(1);
/// The longest READ that is asked for two packets at a time, and the longest round trip at which
/// the read slots which that takes are not missed. Queueing does not count: whole READs cause it.
const PAIRED_READ_PACKETS: u64 = 32;
const PAIRED_READ_ROUND_TRIP: Interval = Interval::from_micros(500);

#[derive(Clone, Copy)]
pub(super) struct Turn {
    /// About how much of the window it may use.
    size: u32,
    /// Whether it must end by asking for an ACK, even if no request is signaled.
    needs_ack: bool,
}

impl Turn {
    /// Only local requests are carried out.
    pub const LOCAL: Self = Self { size: 0, needs_ack: true };
    pub const ONE_PACKET: Self = Self { size: 1, needs_ack: true };

    /// An ACK costs the peer a system call, so none is asked for if a delayed one will do.
    #[inline]
    pub fn new(grant: &Grant, qp: &QpContext, sq: &SendQueue, cx: &Cx<'_>) -> Self {
        let needs_ack = !cx.path.acks_unasked
            || grant.is_crowded
            || cx.path.round_trip().is_lossy(cx.now)
            || 2 * sq.slots.used() >= qp.attr.capacity.max_send_wr
            // Such a request has no packet of its own to ask with, and completes behind those before it.
            || sq.has_had_local_requests();
        Self { size: grant.turn, needs_ack }
    }
}

/// What one turn has sent.
#[derive(Clone, Copy, Default)]
pub(super) struct Sent {
    /// Packets, or for a READ the responses that it asks for. A local request counts as one.
    pub steps: u32,
    /// What they take of the window.
    pub cost: u32,
    /// Whether its last packet has been sent before.
    pub is_repeat: bool,
    /// Whether its last packet asks for an answer.
    pub asks: bool,
}

#[derive(Default)]
pub(super) struct Requester {
    /// The PSN to send next, and the number of its request. A retry moves both back.
    next: u64,
    cursor: u64,
    /// The first PSN that has never been sent.
    unsent: u64,
    /// The number of the first request that has not been begun.
    begun: u64,
    /// The end of the PSNs for which an answer has been asked.
    asked: u64,
    /// Whether a signaled request has been sent since then.
    owes_ask: bool,
    /// How many messages it has sent in a row, and when the last.
    burst: (u32, Instant),
    /// The PSNs of each request packet that awaits responses. A retry keeps to these bounds, so that
    /// the responder sees each as wholly new or wholly a duplicate.
    awaited: VecDeque<Range<u64>>,
}

/// Where it stands.
impl Requester {
    /// It starts with the next request to be posted.
    pub fn new(sq: &SendQueue) -> Self {
        let (psn, number) = (sq.end_psn(), sq.numbers().end);
        Self { next: psn, cursor: number, unsent: psn, begun: number, asked: psn, ..Self::default() }
    }

    #[inline]
    pub fn next(&self) -> u64 {
        self.next
    }

    #[inline]
    pub fn unsent(&self) -> u64 {
        self.unsent
    }

    pub fn next_new_psn(&self) -> Psn {
        Psn::new(self.unsent as u32)
    }

    #[inline]
    pub fn has_begun(&self, number: u64) -> bool {
        number < self.begun
    }

    /// The first PSN from `unacked` on that only a response of its own can acknowledge.
    #[inline]
    pub fn first_awaited(&self, unacked: u64) -> Option<u64> {
        self.awaited.iter().find(|psns| psns.end > unacked).map(|psns| psns.start.max(unacked))
    }

    /// Nothing before `unacked` needs to be sent again.
    #[inline]
    pub fn skip_to(&mut self, unacked: u64, sq: &SendQueue) {
        while self.awaited.pop_front_if(|psns| psns.end <= unacked).is_some() {}
        self.next = self.next.max(unacked);
        self.cursor = self.cursor.max(sq.numbers().start);
    }

    /// Go-back-N: all from `unacked` on is sent again.
    pub fn go_back(&mut self, unacked: u64, sq: &SendQueue) {
        (self.next, self.asked, self.cursor) = (unacked, unacked, sq.numbers().start);
    }

    /// The request to go on with, unless it has to wait for something other than the window.
    #[inline]
    pub fn ready<'a>(&self, qp: &QpContext, sq: &'a SendQueue) -> Option<&'a SendWqe> {
        let wqe = sq.get(self.cursor).filter(|wqe| wqe.error.is_none())?;
        let may_begin = || qp.attr.state == QpState::Rts && !self.is_fenced(wqe, sq);
        let has_read_slot = || self.awaited.len() < sq.read_slots(self.cursor, qp.attr.max_rd_atomic);
        let is_ready = (self.has_begun(self.cursor) || may_begin())
            && (!wqe.operation.wants_response() || self.next < self.unsent || has_read_slot());
        is_ready.then_some(wqe)
    }

    fn is_fenced(&self, wqe: &SendWqe, sq: &SendQueue) -> bool {
        wqe.flags.contains(SendFlags::FENCE)
            && match wqe.operation {
                Operation::LocalInvalidate(_) => self.cursor > sq.numbers().start,
                _ => !self.awaited.is_empty(),
            }
    }

    /// A request has come from the peer.
    #[inline]
    pub fn end_burst(&mut self) {
        self.burst.0 = 0;
    }

    #[inline]
    pub fn demand(&self, qp: &QpContext, sq: &SendQueue) -> Demand {
        let wqe = sq.get(self.cursor);
        let is_read = wqe.is_some_and(|wqe| matches!(wqe.operation, Operation::Read(_)));
        Demand {
            cost: sq.cost_from(self.cursor, self.next),
            gso_send: gso_send(qp.attr.path_mtu, wqe.map_or(0, |wqe| wqe.packet_cost)),
            load: if is_read { Load::Responses } else { Load::Requests },
        }
    }

    /// Whether the newest request may wait for later ones, to share a system call with them: it is
    /// small, and an answer is on its way. UD and UC get no answers, and gather while they stream.
    #[inline]
    pub fn may_gather(&self, unacked: u64, qp: &QpContext, sq: &SendQueue) -> bool {
        let unsent = sq.numbers().end - self.cursor;
        let length = sq.newest().map_or(0, |wqe| wqe.length);
        let is_streaming = if qp.kind.is_reliable() { unacked < self.asked } else { self.burst.0 >= BURST };
        // A program that signals rarely will soon wait for this one, and can post more while it travels.
        let is_awaited = qp.kind.is_reliable() && sq.covered_by_newest() >= GATHER_REQUESTS / 2;
        is_streaming
            && !is_awaited
            && unsent < GATHER_REQUESTS
            && length < GATHER_BYTES / unsent.max(1) as u32
    }
}

/// Sending.
impl Requester {
    pub fn send(
        &mut self,
        turn: Turn,
        unacked: u64,
        qp: &QpContext,
        sq: &mut SendQueue,
        cx: &mut Cx<'_>,
    ) -> Sent {
        let (mut sent, unsent) = (Sent::default(), self.unsent);
        self.burst = (if cx.now.since(self.burst.1) < BURST_PAUSE { self.burst.0 } else { 0 }, cx.now);
        while let Some(wqe) =
            self.ready(qp, sq).filter(|wqe| sent.cost < turn.size || wqe.operation.is_local())
        {
            let (start, cost) = (self.next, wqe.packet_cost);
            let result = self.step(wqe, turn.size.saturating_sub(sent.cost), turn, qp, sq, cx);
            let packets = (self.next - start) as u32;
            (sent.steps, sent.cost) = (sent.steps + packets.max(1), sent.cost + packets * cost);
            if let Err((status, violation)) = result {
                sq.fail(self.cursor, status, qp.qpn, &violation);
                // The failure is reported after the requests before it, whose ACK was left to this one to ask for.
                if qp.kind.is_reliable() && self.asked.max(unacked) < sq.sound_end(self.next) {
                    self.repeat(sq.sound_end(self.next) - 1, unacked, qp, sq, cx);
                }
            }
        }
        Sent { is_repeat: self.next <= unsent, asks: self.asked == self.next, ..sent }
    }

    /// Goes on with the request at the cursor, with `left` of a turn to go.
    #[inline]
    fn step(
        &mut self,
        wqe: &SendWqe,
        left: u32,
        turn: Turn,
        qp: &QpContext,
        sq: &SendQueue,
        cx: &mut Cx<'_>,
    ) -> Result<(), (Status, Violation)> {
        if self.cursor == self.begun {
            if self.send_series(wqe, left, qp, sq, cx) {
                return Ok(());
            }
            begin(wqe, qp, sq, cx)?;
            (self.begun, self.burst.0) = (self.begun + 1, self.burst.0.saturating_add(1));
        }
        if wqe.operation.wants_response() {
            self.ask_for_responses(wqe, turn, qp, sq, cx);
        } else if !wqe.operation.is_local() {
            self.send_data(wqe, left, turn, qp, sq, cx).map_err(|why| (Status::LocalProtectionError, why))?;
        }
        self.cursor += u64::from(self.next == wqe.psns.end);
        Ok(())
    }

    /// Sends the start of a series as one run, if there is one. The last message of the series or of the turn
    /// is left to [`Self::send_data`], which decides whether to ask for an ACK of them all.
    #[inline]
    fn send_series(
        &mut self,
        wqe: &SendWqe,
        left: u32,
        qp: &QpContext,
        sq: &SendQueue,
        cx: &mut Cx<'_>,
    ) -> bool {
        let rest @ 2.. = sq.rest_of_series(self.cursor) else { return false };
        let most @ 2.. = rest.min((left.saturating_sub(1) / wqe.packet_cost).into()) else { return false };
        let count = request::send_series(self.cursor..self.cursor + most, qp, sq, cx);
        for wqe in (self.cursor..self.cursor + count).filter_map(|number| sq.get(number)) {
            self.owes_ask |= wqe.flags.contains(SendFlags::SIGNALED);
            self.note_sent(
                wqe.psns.end,
                if qp.kind.is_reliable() && wqe.needs_own_ack() { Ask::Ack } else { Ask::Nothing },
            );
        }
        (self.cursor, self.begun) = (self.cursor + count, self.begun + count);
        self.burst.0 = self.burst.0.saturating_add(count as u32);
        count > 0
    }

    fn ask_for_responses(
        &mut self,
        wqe: &SendWqe,
        turn: Turn,
        qp: &QpContext,
        sq: &SendQueue,
        cx: &mut Cx<'_>,
    ) {
        let start = self.next;
        let end = self.end_of_awaited(start).unwrap_or_else(|| {
            let end = start + self.read_part(wqe, turn, qp, sq, cx);
            self.awaited.push_back(start..end);
            end
        });
        request::send_for_responses(wqe, start..end, qp, cx);
        cx.out.counters.resent_pkts += u64::from(start < self.unsent);
        self.note_sent(end, Ask::Ack);
    }

    /// How many responses the next request packet asks for.
    fn read_part(&self, wqe: &SendWqe, turn: Turn, qp: &QpContext, sq: &SendQueue, cx: &Cx<'_>) -> u64 {
        let (rest, part) = (wqe.psns.end - self.next, u64::from(turn.size / wqe.packet_cost).max(1));
        let free_slots =
            sq.read_slots(self.cursor, qp.attr.max_rd_atomic).saturating_sub(self.awaited.len()) as u64;
        // Middle responses are shorter than the others, which cuts the peer's GSO sends. A pair has none.
        let is_paired = wqe.psns.end - wqe.psns.start <= PAIRED_READ_PACKETS.min(2 * part)
            && rest.div_ceil(2) <= free_slots
            && self.awaited.len() > 1
            && cx.path.round_trip().least() <= PAIRED_READ_ROUND_TRIP;
        match rest {
            _ if is_paired => rest.min(2),
            // A long READ goes as several, so that the window paces its responses too.
            _ if rest > part * 3 / 2 => part,
            _ => rest,
        }
    }

    fn end_of_awaited(&self, psn: u64) -> Option<u64> {
        self.awaited.get(self.awaited.partition_point(|psns| psns.end <= psn)).map(|psns| psns.end)
    }

    #[inline]
    fn send_data(
        &mut self,
        wqe: &SendWqe,
        left: u32,
        turn: Turn,
        qp: &QpContext,
        sq: &SendQueue,
        cx: &mut Cx<'_>,
    ) -> Result<(), Violation> {
        let (rest, follower) =
            (wqe.psns.end - self.next, sq.get(self.cursor + 1).filter(|next| follows_at_once(next, qp)));
        let cost = rest * u64::from(wqe.packet_cost);
        // Cutting a message takes one more GSO send, unless its rest can join the next message's packets.
        let joins = (wqe.is_split || matches!(wqe.operation, Operation::Send(_))) && follower.is_some();
        let is_whole = cost <= (left + if joins { 0 } else { turn.size / 2 }).into();
        let stop = self.next + if is_whole { rest } else { left.div_ceil(wqe.packet_cost).into() };
        self.owes_ask |= wqe.flags.contains(SendFlags::SIGNALED);
        let needs_ack = turn.needs_ack || self.owes_ask || self.burst.0 >= BURST || self.next < self.unsent;
        let asks = cost >= left.into() || follower.is_none() && needs_ack || wqe.needs_own_ack();
        let ask = if asks && qp.kind.is_reliable() { Ask::Ack } else { Ask::Nothing };
        while self.next < stop {
            let end = request::send_data(wqe, self.next..stop, ask, qp, sq, cx)?;
            cx.out.counters.resent_pkts += end.min(self.unsent).saturating_sub(self.next);
            self.note_sent(end, if end == stop { ask } else { Ask::Nothing });
        }
        Ok(())
    }

    #[inline]
    fn note_sent(&mut self, end: u64, ask: Ask) {
        (self.next, self.unsent) = (end, self.unsent.max(end));
        if ask == Ask::Ack {
            (self.asked, self.owes_ask) = (end, false);
        }
    }

    /// Sends the one packet for `psn` again, asking for an answer. It does not go back.
    pub fn repeat(
        &mut self,
        psn: u64,
        unacked: u64,
        qp: &QpContext,
        sq: &mut SendQueue,
        cx: &mut Cx<'_>,
    ) -> Sent {
        let Some((number, wqe)) = sq.find(psn) else { return Sent::default() };
        let end = self.end_of_awaited(psn).filter(|_| wqe.operation.wants_response());
        // Kernel rxe never again answers a READ from an offset before one that it has been asked for.
        let piece = self.awaited.iter().find(|psns| psns.contains(&psn));
        let psn = piece.map_or(psn, |psns| psns.start.max(unacked));
        let (steps, cost) = (end.map_or(1, |end| end - psn) as u32, wqe.packet_cost);
        if let Some(end) = end {
            request::send_for_responses(wqe, psn..end, qp, cx);
        } else if let Err(violation) = request::send_data(wqe, psn..psn + 1, Ask::Ack, qp, sq, cx) {
            sq.fail(number, Status::LocalProtectionError, qp.qpn, &violation);
        }
        cx.out.counters.resent_pkts += 1;
        self.asked = self.asked.max(psn + 1);
        Sent { steps, cost: steps * cost, is_repeat: true, asks: true }
    }
}

/// Whether `wqe` will send a packet as soon as the requests before it have.
#[inline]
fn follows_at_once(wqe: &SendWqe, qp: &QpContext) -> bool {
    matches!(wqe.operation, Operation::Send(_) | Operation::Write(..))
        && wqe.error.is_none()
        && !wqe.flags.contains(SendFlags::FENCE)
        && qp.attr.state == QpState::Rts
}

/// Does what is done once for a request, however often it is sent.
#[inline]
fn begin(wqe: &SendWqe, qp: &QpContext, sq: &SendQueue, cx: &mut Cx<'_>) -> Result<(), (Status, Violation)> {
    let by = qp.accessor();
    let checked = match &wqe.operation {
        Operation::Bind(bind) => cx.keys.bind(by, bind),
        Operation::Register(key, mapping) => cx.keys.fast_register(by, *key, mapping),
        Operation::LocalInvalidate(key) => cx.keys.invalidate(by, *key),
        // No part of a message is sent if a later part has a wrong key.
        Operation::Send(_) | Operation::Write(..) if wqe.psns.end - wqe.psns.start > 1 => {
            cx.keys.check_local(by, sq.sges(wqe), Access::empty())
        }
        // A single packet's keys are checked as it is gathered, and a READ's or atomic's when the response lands.
        _ => Ok(()),
    };
    let status = if wqe.operation.is_local() { Status::BindError } else { Status::LocalProtectionError };
    checked.map_err(|why| (status, why))
}
