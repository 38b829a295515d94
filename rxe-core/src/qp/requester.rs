//! The requester turns the send queue into packets.
//!
//! PSNs here are 64 bits wide, so they never wrap; a packet carries the low 24.

use std::ops::Range;

use super::read_pieces::ReadPieces;
use super::request::{self, Ask};
use super::{Cx, QpContext, QpState};
use crate::memory::Violation;
use crate::peer::{Grant, Load, Size};
use crate::queue::{SendQueue, SendWqe};
use crate::{Access, Instant, Interval, Operation, Psn, SendFlags, Status};

/// A post is sent at once, without waiting for the next poll, when this much has gathered.
const GATHER_BYTES: u32 = 32 << 10;
const GATHER_REQUESTS: u64 = 64;

/// After this many consecutive messages with none from the peer, a QP counts as streaming instead of
/// exchanging requests and replies. A pause longer than `BURST_PAUSE` restarts the count.
const BURST: u32 = 4;
const BURST_PAUSE: Interval = Interval::from_millis(1);

#[derive(Clone, Copy)]
pub(super) struct Turn {
    /// The approximate amount that the QP may send.
    pub size: Size,
    pub window: Size,
    /// True if the turn must end with an ACK request, even if no request is signaled.
    needs_ack: bool,
}

impl Turn {
    /// A turn that carries out only local requests.
    pub const LOCAL: Self = Self { size: Size::ZERO, window: Size::ZERO, needs_ack: true };
    pub const ONE_PACKET: Self = Self { size: Size::LEAST, ..Self::LOCAL };

    /// An ACK costs the peer a system call, so none is requested if a delayed one will do.
    #[inline]
    pub fn new(grant: &Grant, qp: &QpContext, sq: &SendQueue, cx: &Cx<'_>) -> Self {
        let needs_ack = !cx.path.delays_acks()
            || grant.is_crowded
            || cx.path.round_trip().is_lossy(cx.now)
            || 2 * sq.slots.used() >= qp.attr.capacity.max_send_wr
            // A local request has no packet in which to request an ACK, but completes only after earlier
            // requests.
            || sq.has_had_local_requests();
        Self { size: grant.turn, window: grant.window, needs_ack }
    }
}

/// What one turn has sent: consecutive PSNs with one load, which are either all new or all resent.
#[derive(Default)]
pub(super) struct Sent {
    /// The number of packets, or for a READ of requested responses. A local request counts as one.
    pub steps: u32,
    pub psns: Range<u64>,
    pub load: Load,
    pub size: Size,
    pub is_repeat: bool,
    /// True if the last packet requests an answer.
    pub asks: bool,
}

/// The completer's state, from which the requester decides what to send.
pub(super) struct Progress {
    pub unacked: u64,
    /// The PSN after the last request that the responder is known to have executed.
    pub executed: u64,
    /// The PSNs to send again before any new ones.
    pub lost: Option<Range<u64>>,
    pub is_selective: bool,
}

#[derive(Default)]
pub(super) struct Requester {
    /// The PSN to send next. `cursor` is the number of its request. Both move back to resend lost packets.
    next: u64,
    cursor: u64,
    /// While resending: the end of the lost PSNs, and the cursor to return to.
    resend: Option<(u64, u64)>,
    /// The oldest unacknowledged PSN. `unsent` is the first that has never been sent.
    unacked: u64,
    unsent: u64,
    /// The number of the first request that has not been begun.
    begun: u64,
    /// The PSN after the last packet that requested an answer.
    asked: u64,
    /// True if a signaled request has been sent since then.
    owes_ask: bool,
    /// The number of consecutive messages sent, and the time of the last.
    burst: (u32, Instant),
    pieces: ReadPieces,
}

/// Queries.
impl Requester {
    /// Creates a requester that starts with the next request to be posted.
    pub fn new(sq: &SendQueue) -> Self {
        let (psn, number) = (sq.end_psn(), sq.numbers().end);
        Self {
            next: psn,
            cursor: number,
            unacked: psn,
            unsent: psn,
            begun: number,
            asked: psn,
            ..Self::default()
        }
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

    /// Returns the first PSN from `unacked` on that only its own response can acknowledge.
    #[inline]
    pub fn first_awaited(&self, unacked: u64) -> Option<u64> {
        self.pieces.first_from(unacked).map(|psns| psns.start.max(unacked))
    }

    /// Returns the end of the piece that contains `psn`.
    #[inline]
    pub fn end_of_awaited(&self, psn: u64) -> Option<u64> {
        self.pieces.first_from(psn).filter(|psns| psns.start <= psn).map(|psns| psns.end)
    }

    /// Moves to the lowest lost PSN, or else to the first unsent one.
    #[inline]
    pub fn follow(&mut self, progress: Progress, sq: &SendQueue) {
        self.unacked = progress.unacked;
        self.pieces.follow(&progress);
        let new_cursor = self.resend.take().map_or(self.cursor, |(_, cursor)| cursor).max(sq.numbers().start);
        (self.next, self.cursor) = (self.unsent, new_cursor);
        if let Some(lost) = progress.lost
            && let Some((number, _)) = sq.find(lost.start)
        {
            (self.next, self.cursor, self.resend) = (lost.start, number, Some((lost.end, new_cursor)));
        }
    }

    /// Returns the next request to send, unless it must wait for something other than the window.
    #[inline]
    pub fn ready<'a>(&self, qp: &QpContext, sq: &'a SendQueue) -> Option<&'a SendWqe> {
        let wqe = sq.get(self.cursor).filter(|wqe| wqe.error.is_none())?;
        if let Some((end, _)) = self.resend {
            return (self.next < end).then_some(wqe);
        }
        let has_begun = self.has_begun(self.cursor);
        let is_ready = (has_begun
            || qp.attr.state == QpState::Rts && !sq.is_held() && !self.is_fenced(wqe, sq))
            && (!wqe.operation.wants_response() || self.pieces.has_slot(self.cursor, qp, sq));
        is_ready.then_some(wqe)
    }

    fn is_fenced(&self, wqe: &SendWqe, sq: &SendQueue) -> bool {
        wqe.flags.contains(SendFlags::FENCE)
            && match wqe.operation {
                Operation::LocalInvalidate(_) => self.cursor > sq.numbers().start,
                _ => !self.pieces.is_empty(),
            }
    }

    /// Restarts the streaming count, because a request has arrived from the peer.
    #[inline]
    pub fn end_burst(&mut self) {
        self.burst.0 = 0;
    }

    /// Returns the size of everything that is queued to be sent, starting with `wqe`, which must be ready.
    #[inline]
    pub fn demand(&self, wqe: &SendWqe, sq: &SendQueue) -> Size {
        self.resend.map_or_else(|| sq.size_from(wqe, self.next), |(end, _)| wqe.packet * (end - self.next))
    }

    /// Returns true if the newest request may wait for later ones, to share a system call with them. It must
    /// be small, and an answer must be on its way. UD and UC get no answers, and gather while they stream.
    #[inline]
    pub fn may_gather(&self, qp: &QpContext, sq: &SendQueue) -> bool {
        let unsent = sq.numbers().end - self.cursor;
        let length = sq.newest().map_or(0, |wqe| wqe.length);
        let is_streaming =
            if qp.kind.is_reliable() { self.unacked < self.asked } else { self.burst.0 >= BURST };
        // Do not delay the signaled request of a program that signals rarely. It will soon wait for that one,
        // and can post more while it travels.
        let is_awaited = qp.kind.is_reliable() && sq.covered_by_newest() >= GATHER_REQUESTS / 2;
        is_streaming
            && !is_awaited
            && unsent < GATHER_REQUESTS
            && length < GATHER_BYTES / unsent.max(1) as u32
    }
}

/// Sending.
impl Requester {
    pub fn send(&mut self, turn: Turn, qp: &QpContext, sq: &mut SendQueue, cx: &mut Cx<'_>) -> Sent {
        let mut sent =
            Sent { psns: self.next..self.next, is_repeat: self.resend.is_some(), ..Sent::default() };
        self.burst = (if cx.now.since(self.burst.1) < BURST_PAUSE { self.burst.0 } else { 0 }, cx.now);
        while let Some(wqe) = self.ready(qp, sq) {
            if !wqe.operation.is_local() {
                if !sent.size.is_below(turn.size) || !sent.psns.is_empty() && wqe.load() != sent.load {
                    break;
                }
                sent.load = wqe.load();
            }
            let (start, packet) = (self.next, wqe.packet);
            let result = self.step(wqe, turn.size - sent.size, turn, qp, sq, cx);
            let packets = self.next - start;
            (sent.steps, sent.size) = (sent.steps + packets.max(1) as u32, sent.size + packet * packets);
            sent.psns.end = self.next;
            if let Err((status, violation)) = result {
                sq.fail(self.cursor, status, qp.qpn, &violation);
                // The failure is reported only after the earlier requests complete. They relied on this one
                // to request their ACK, so request it with a resend.
                if qp.kind.is_reliable() && self.asked.max(self.unacked) < sq.end_before_failure(self.next) {
                    self.repeat(sq.end_before_failure(self.next) - 1, qp, sq, cx);
                }
            }
        }
        Sent { asks: sent.is_repeat || self.asked == self.next, ..sent }
    }

    /// Continues the request at the cursor. `left` is what remains of the turn.
    #[inline]
    fn step(
        &mut self,
        wqe: &SendWqe,
        left: Size,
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

    /// Sends the start of a series as one run, and returns false if there is none. The last message of the
    /// series or of the turn is left to [`Self::send_data`], which decides whether to request an ACK for them
    /// all.
    #[inline]
    fn send_series(
        &mut self,
        wqe: &SendWqe,
        left: Size,
        qp: &QpContext,
        sq: &SendQueue,
        cx: &mut Cx<'_>,
    ) -> bool {
        let rest @ 2.. = sq.rest_of_series(self.cursor) else { return false };
        let most @ 2.. = rest.min(left.in_packets(wqe.packet).saturating_sub(1)) else { return false };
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
        let end = match self.resend {
            Some((end, _)) => {
                self.pieces.again(start..end.min(start + turn.size.in_packets(wqe.packet)), self.unacked).end
            }
            None => self.pieces.add((self.cursor, wqe), start, turn, qp, sq),
        };
        request::send_for_responses(wqe, start..end, qp, cx);
        cx.out.counters.resent_pkts += u64::from(start < self.unsent);
        self.note_sent(end, Ask::Ack);
    }

    #[inline]
    fn send_data(
        &mut self,
        wqe: &SendWqe,
        left: Size,
        turn: Turn,
        qp: &QpContext,
        sq: &SendQueue,
        cx: &mut Cx<'_>,
    ) -> Result<(), Violation> {
        let end = self.resend.map_or(wqe.psns.end, |(end, _)| end.min(wqe.psns.end));
        let follows = sq.get(self.cursor + 1).is_some_and(|next| follows_at_once(next, qp))
            && self.resend.is_none_or(|(lost_end, _)| end < lost_end);
        let size = wqe.packet * (end - self.next);
        // Splitting a message across turns costs an extra GSO send, unless its rest can join the next
        // message's packets.
        let joins = (wqe.is_split || matches!(wqe.operation, Operation::Send(_))) && follows;
        let is_whole = size.is_within(if joins { left } else { left + turn.size / 2 });
        let stop = if is_whole { end } else { self.next + left.in_packets(wqe.packet) };
        self.owes_ask |= wqe.flags.contains(SendFlags::SIGNALED);
        let needs_ack = turn.needs_ack || self.owes_ask || self.burst.0 >= BURST || self.resend.is_some();
        let asks = !size.is_below(left) || !follows && needs_ack || wqe.needs_own_ack();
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
            (self.asked, self.owes_ask) = (self.asked.max(end), false);
        }
    }

    /// Resends the one packet for `psn` with an ACK request, without moving the cursor.
    pub fn repeat(&mut self, psn: u64, qp: &QpContext, sq: &mut SendQueue, cx: &mut Cx<'_>) -> Sent {
        let Some((number, wqe)) = sq.find(psn) else { return Sent::default() };
        let (mut psns, packet) = (psn..psn + 1, wqe.packet);
        if wqe.operation.wants_response() {
            psns = self.pieces.again(psns, self.unacked);
            request::send_for_responses(wqe, psns.clone(), qp, cx);
        } else if let Err(violation) = request::send_data(wqe, psns.clone(), Ask::Ack, qp, sq, cx) {
            sq.fail(number, Status::LocalProtectionError, qp.qpn, &violation);
        }
        cx.out.counters.resent_pkts += 1;
        self.asked = self.asked.max(psn + 1);
        let count = psns.end - psns.start;
        Sent {
            steps: count as u32,
            psns,
            load: Load::Requests,
            size: packet * count,
            is_repeat: true,
            asks: true,
        }
    }
}

/// Returns true if `wqe` will send a packet as soon as the requests before it have.
#[inline]
fn follows_at_once(wqe: &SendWqe, qp: &QpContext) -> bool {
    matches!(wqe.operation, Operation::Send(_) | Operation::Write(..))
        && wqe.error.is_none()
        && !wqe.flags.contains(SendFlags::FENCE)
        && qp.attr.state == QpState::Rts
}

/// Does the work that a request needs only once, however often it is sent.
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
