//! The completer takes the peer's answers, retires the requests that they cover, and decides when
//! the requester has to send something again.

mod in_flight;
mod recovery;
mod retry;

use std::fmt::Display;

use in_flight::{Flight, InFlight};
pub(super) use recovery::Probe;
use recovery::Recovery;
use retry::{Expiry, Retries};

use super::reorder::Reorder;
use super::requester::{Requester, Sent};
use super::{Cx, Failed, Packet, QpContext};
use crate::memory::Carry;
use crate::peer::{Class, Grant};
use crate::queue::SendQueue;
use crate::wire::{Aeth, Body, Nak, Syndrome};
use crate::{Instant, Operation, Status};

const RNR_RETRY_FOR_EVER: u8 = 7;

/// The requests that answers are held against.
pub(super) struct Requests<'a> {
    pub qp: &'a QpContext,
    pub sq: &'a mut SendQueue,
    pub requester: &'a Requester,
}

/// What the QP is to send when it gets a turn.
pub(super) enum Next {
    Requests,
    /// The refused packet alone: the peer would drop all behind it if it is still not ready.
    RnrRetry,
    Probe(Probe),
}

#[derive(Default)]
pub(super) struct Completer {
    /// The oldest PSN that has not been acknowledged.
    unacked: u64,
    recovery: Recovery,
    retries: Retries,
    /// RNR NAKs since the last progress.
    rnr_naks: u8,
    in_flight: InFlight,
    carry: Carry,
    /// Answers that have overtaken a response.
    reorder: Reorder,
    /// Whether answers have come that [`Self::end_batch`] has yet to see.
    is_answered: bool,
    must_go_back: bool,
}

/// Answers.
impl Completer {
    pub fn new(psn: u64) -> Self {
        Self { unacked: psn, ..Self::default() }
    }

    #[inline]
    pub fn receive(
        &mut self,
        packet: &Packet<'_>,
        requests: &mut Requests<'_>,
        cx: &mut Cx<'_>,
    ) -> Result<(), Failed> {
        self.is_answered = true;
        // We pace the responses to our reads, so we are the ones to slow them down.
        if packet.route.met_congestion() {
            cx.path.with_peer(|peer| peer.congested(cx.now));
        }
        self.take_answer(packet, requests, cx)?;
        while self.reorder.has_gap()
            && let Some(early) = self.reorder.next(self.first_missing(requests), cx)
        {
            self.take_answer(&early.packet(), requests, cx)?;
        }
        Ok(())
    }

    #[inline]
    fn take_answer(
        &mut self,
        packet: &Packet<'_>,
        requests: &mut Requests<'_>,
        cx: &mut Cx<'_>,
    ) -> Result<(), Failed> {
        let (psn, body) = (packet.header.psn.extend(self.unacked), packet.header.body);
        // Any answer acknowledges all that came before it, and an ACK its own PSN too.
        let is_ack = matches!(body, Body::Ack(Aeth { syndrome: Syndrome::Ack, .. }));
        let (end, place, missing) =
            (psn + u64::from(is_ack), 2 * psn + u64::from(is_ack), self.first_missing(requests));
        // An answer for a PSN that is not outstanding is stale, and is dropped.
        if !(self.unacked..requests.requester.unsent()).contains(&psn) {
            self.reorder.note_duplicate(place, cx);
            return Ok(());
        }
        // Only its own response completes a READ or an atomic. An answer beyond it is an implied NAK.
        let reach = end.min(missing / 2);
        if reach > self.unacked {
            self.advance(reach, requests, cx)?;
        }
        if place > missing {
            self.reorder.keep(place, missing, packet, cx);
            return Ok(());
        }
        match body {
            Body::Ack(Aeth { syndrome: Syndrome::Ack, acks_unasked, .. }) => {
                cx.path.acks_unasked = acks_unasked;
                Ok(())
            }
            Body::Ack(Aeth { syndrome: Syndrome::Rnr(timer), .. }) => self.on_rnr_nak(timer, requests, cx),
            Body::Ack(Aeth { syndrome: Syndrome::Nak(nak), .. }) => self.on_nak(nak, requests, cx),
            Body::AtomicAck(_, original) => self.on_response(true, &original.to_ne_bytes(), requests, cx),
            _ => self.on_response(false, packet.payload, requests, cx),
        }
    }

    /// The place of the first response that has not come. Places are doubled PSNs, so that an ACK has
    /// one of its own behind the response with the same PSN.
    #[inline]
    fn first_missing(&self, requests: &Requests<'_>) -> u64 {
        requests.requester.first_awaited(self.unacked).map_or(u64::MAX, |psn| 2 * psn)
    }

    /// Places the response to the oldest PSN.
    #[inline]
    fn on_response(
        &mut self,
        is_atomic: bool,
        data: &[u8],
        requests: &mut Requests<'_>,
        cx: &mut Cx<'_>,
    ) -> Result<(), Failed> {
        let Requests { qp, sq, .. } = requests;
        let Some(wqe) = sq.oldest() else { return Ok(()) };
        let mtu = qp.attr.path_mtu.bytes();
        let offset = (self.unacked - wqe.psns.start) as u32 * mtu;
        let fits = wqe.operation.wants_response()
            && is_atomic == matches!(wqe.operation, Operation::Atomic(..))
            && data.len() == mtu.min(wqe.length - offset) as usize;
        if !fits {
            return self.fail_oldest(
                Status::BadResponse,
                &"the response is of the wrong kind or length",
                requests,
                cx,
            );
        }
        // As on cards, the local keys are checked only now, so that a remote error comes first.
        let is_last = self.unacked + 1 == wqe.psns.end;
        if let Err(violation) =
            cx.keys.scatter(qp.accessor(), sq.sges(wqe), offset, data, is_last, &mut self.carry)
        {
            return self.fail_oldest(Status::LocalProtectionError, &violation, requests, cx);
        }
        self.advance(self.unacked + 1, requests, cx)
    }

    fn on_nak(&mut self, nak: Nak, requests: &mut Requests<'_>, cx: &mut Cx<'_>) -> Result<(), Failed> {
        let (status, reason) = match nak {
            Nak::Sequence => {
                cx.out.counters.rcvd_seq_err += 1;
                self.on_loss(cx);
                return Ok(());
            }
            Nak::InvalidRequest => {
                (Status::RemoteInvalidRequest, "the peer refused its opcode, length or alignment")
            }
            Nak::RemoteAccess => (Status::RemoteAccessError, "the peer refused its key, bounds or rights"),
            Nak::RemoteOperation => (Status::RemoteOperationError, "the peer could not use its receive"),
        };
        self.fail_oldest(status, &reason, requests, cx)
    }

    fn on_loss(&mut self, cx: &mut Cx<'_>) {
        if !self.awaits_rnr_retry() {
            cx.out.counters.completer_retry_err += 1;
            self.recovery = Recovery::default();
            self.retries.pause(cx.now);
            cx.path.with_peer(|peer| peer.lost(cx.now));
            self.in_flight.forget_times();
            self.go_back(cx);
        }
    }

    fn on_rnr_nak(&mut self, timer: u8, requests: &mut Requests<'_>, cx: &mut Cx<'_>) -> Result<(), Failed> {
        cx.out.counters.rcvd_rnr_err += 1;
        if self.awaits_rnr_retry() {
            return Ok(());
        }
        self.go_back(cx);
        let allowed = requests.qp.attr.rnr_retry;
        if allowed != RNR_RETRY_FOR_EVER && self.rnr_naks >= allowed {
            cx.out.counters.retry_rnr_exceeded_err += 1;
            return self.fail_oldest(
                Status::RnrRetryExceeded,
                &"the peer has no receive posted",
                requests,
                cx,
            );
        }
        self.rnr_naks = self.rnr_naks.saturating_add(1);
        self.recovery.refused(cx.now, timer, self.rnr_naks);
        self.retries = Retries::default();
        Ok(())
    }

    /// Until the retry has left, any NAK is an old one.
    fn awaits_rnr_retry(&self) -> bool {
        matches!(self.recovery, Recovery::RnrWait { .. } | Recovery::RnrDue { .. })
    }

    fn go_back(&mut self, cx: &mut Cx<'_>) {
        self.must_go_back = true;
        cx.path.with_peer(|peer| {
            self.in_flight.acknowledge(self.unacked, cx.now, peer);
            self.in_flight.abandon(peer);
        });
    }

    #[inline]
    fn advance(&mut self, unacked: u64, requests: &mut Requests<'_>, cx: &mut Cx<'_>) -> Result<(), Failed> {
        match std::mem::take(&mut self.recovery) {
            Recovery::Probing { sent_at, .. } => {
                // A peer that answers a probe at once was there all along, so something had been lost.
                if cx.now.since(sent_at) < cx.path.round_trip().rto() {
                    cx.path.with_peer(|peer| peer.lost(cx.now));
                    self.in_flight.forget_times();
                }
                cx.path.retry_succeeded();
            }
            Recovery::RnrRetrying { .. } => cx.path.retry_succeeded(),
            _ => {}
        }
        (self.unacked, self.retries, self.rnr_naks) = (unacked, Retries::default(), 0);
        self.retire(requests, cx)
    }

    /// Tells the peer's window of a batch of answers, and starts the timers for what is still in flight.
    #[inline]
    pub fn end_batch(&mut self, qp: &QpContext, cx: &mut Cx<'_>) {
        if std::mem::take(&mut self.is_answered) {
            cx.path.with_peer(|peer| {
                peer.answered(cx.now);
                self.in_flight.acknowledge(self.unacked, cx.now, peer);
            });
            if !self.in_flight.is_empty() && matches!(self.recovery, Recovery::Open { .. }) {
                self.start_timers(qp, cx);
            }
        }
    }
}

/// Turns and timers.
impl Completer {
    #[inline]
    pub fn unacked(&self) -> u64 {
        self.unacked
    }

    /// Whether the requester has to go back to the oldest PSN.
    #[inline]
    pub fn take_go_back(&mut self) -> bool {
        std::mem::take(&mut self.must_go_back)
    }

    #[inline]
    pub fn class(&self) -> Option<Class> {
        self.recovery.class()
    }

    #[inline]
    pub fn next(&self) -> Next {
        match self.recovery {
            Recovery::ProbeDue { probe, .. } => Next::Probe(probe),
            Recovery::RnrDue { .. } => Next::RnrRetry,
            _ => Next::Requests,
        }
    }

    /// How many probes have gone unanswered, and how many RNR NAKs have come in a row.
    pub fn setbacks(&self) -> (u8, u8) {
        (self.recovery.probes(), self.rnr_naks)
    }

    #[inline]
    pub fn wait_for_turn(&mut self, now: Instant, qp: &QpContext) {
        self.retries.wait_for_turn(now, qp);
    }

    /// The requester has used `grant`, and is now at the PSN `end`.
    #[inline]
    pub fn sent(&mut self, sent: Sent, grant: &Grant, end: u64, qp: &QpContext, cx: &mut Cx<'_>) {
        if sent.cost == 0 {
            cx.path.with_peer(|peer| peer.release(grant.flight));
            return;
        }
        if sent.cost != grant.cost {
            cx.path.with_peer(|peer| peer.set_cost(grant.flight, sent.cost));
        }
        // The copy before an RNR retry has had its answer.
        let is_ambiguous = sent.is_repeat && !matches!(self.next(), Next::RnrRetry);
        // Karn's rule: the round trip of a packet that was sent twice is unknown. So is that of a delayed ACK.
        let sent_at = (sent.asks && !is_ambiguous).then_some(cx.now);
        self.in_flight.push(Flight { id: grant.flight, end, cost: sent.cost, sent_at, is_ambiguous });
        self.start_timers(qp, cx);
    }

    /// UC and UD requests are done once they have been sent.
    #[inline]
    pub fn sent_unreliably(&mut self, end: u64) {
        self.unacked = end;
    }

    #[inline]
    fn start_timers(&mut self, qp: &QpContext, cx: &Cx<'_>) {
        self.recovery.sent(cx.now, cx.path.round_trip().probe_delay(cx.now, qp.timeout()));
        self.retries.sent(cx.now, qp);
    }

    #[inline]
    pub fn deadline(&self) -> Instant {
        self.recovery.deadline().min(self.retries.deadline()).min(self.reorder.deadline())
    }

    /// Acts on the deadlines up to `until`.
    pub fn expire(
        &mut self,
        until: Instant,
        requests: &mut Requests<'_>,
        cx: &mut Cx<'_>,
    ) -> Result<(), Failed> {
        if self.reorder.expire(until, cx) {
            self.on_loss(cx);
        }
        match self.retries.expire(until, requests.qp, cx.path) {
            Expiry::None if self.recovery.deadline() <= until => self.recovery.expire(),
            Expiry::None => {}
            Expiry::Retry => {
                cx.out.counters.completer_retry_err += 1;
                self.recovery.timed_out();
            }
            Expiry::GiveUp => {
                self.retries = Retries::default();
                cx.out.counters.retry_exceeded_err += 1;
                let (peer, qpn) = (requests.qp.route.destination, requests.qp.attr.dest_qpn);
                return self.fail_oldest(
                    Status::RetryExceeded,
                    &format_args!("QP {qpn} at {peer} does not answer"),
                    requests,
                    cx,
                );
            }
        }
        Ok(())
    }

    /// The QP is leaving service.
    pub fn stop(&mut self, cx: &mut Cx<'_>) {
        cx.path.with_peer(|peer| {
            self.in_flight.acknowledge(self.unacked, cx.now, peer);
            self.in_flight.disown(peer);
        });
    }
}

/// Completions.
impl Completer {
    /// Completes the requests at the front of the send queue that have ended, up to the first that has failed.
    #[inline]
    pub fn retire(&mut self, requests: &mut Requests<'_>, cx: &mut Cx<'_>) -> Result<(), Failed> {
        let Requests { qp, sq, requester } = requests;
        let mut status = Status::Success;
        while status == Status::Success
            && let Some(wqe) = sq.oldest()
            && (wqe.error.is_some()
                || requester.has_begun(sq.numbers().start) && wqe.psns.end <= self.unacked)
        {
            status = wqe.error.unwrap_or(Status::Success);
            cx.out.counters.rdma_sends += u64::from(matches!(wqe.operation, Operation::Send(_)));
            if status == Status::Success {
                cx.out.counters.totals.count_success((&wqe.operation).into(), wqe.length);
            }
            if let Some(finished) = sq.finish_oldest(status, qp.qpn, cx.now) {
                cx.out.complete(finished);
            }
        }
        sq.free_unsignaled();
        if status == Status::Success { Ok(()) } else { Err(Failed) }
    }

    #[cold]
    pub fn fail_oldest(
        &mut self,
        status: Status,
        reason: &dyn Display,
        requests: &mut Requests<'_>,
        cx: &mut Cx<'_>,
    ) -> Result<(), Failed> {
        requests.sq.fail(requests.sq.numbers().start, status, requests.qp.qpn, reason);
        self.retire(requests, cx)
    }
}
