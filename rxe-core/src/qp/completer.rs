//! The completer takes the peer's answers, retires the requests that they cover, and has the
//! requester go back when something is lost.

use std::fmt::Display;
use std::time::Duration;

use super::requester::Phase;
use super::{Cx, Packet, Qp, QpState, Requester};
use crate::outbox::Outcome;
use crate::queue::SendWqe;
use crate::time::{ib_timeout, rnr_delay};
use crate::wire::{Body, Nak, Syndrome};
use crate::{Completion, CompletionKind, EventKind, Instant, Operation, SendFlags, Status};

/// 16.8 ms. A peer in software can be off its CPU for longer than hardware would ever wait.
const LEAST_TIMEOUT: u8 = 12;
const LONGEST_PROBE_DELAY: Duration = Duration::from_secs(1);
const RNR_RETRY_FOR_EVER: u8 = 7;

/// Answers.
impl Qp {
    pub(super) fn complete(&mut self, packet: &Packet<'_>, cx: &mut Cx<'_>) {
        let Requester { unacked, fresh, .. } = self.requester;
        let ahead = packet.header.psn.since(crate::Psn::new(unacked as u32));
        let Some(psn) = unacked.checked_add_signed(ahead.into()).filter(|psn| (unacked..fresh).contains(psn))
        else {
            return;
        };
        // We pace the responses to our reads, so we are the ones to slow them down.
        if packet.route.met_congestion() {
            cx.path.congested(cx.now);
        }
        // Any answer acknowledges all that came before it.
        let is_ack = matches!(packet.header.body, Body::Ack(aeth) if aeth.syndrome == Syndrome::Ack);
        let in_order = self.acknowledge(psn + u64::from(is_ack), cx);
        match packet.header.body {
            _ if self.attr.state == QpState::Error => {}
            _ if !in_order => self.on_gap(psn, cx),
            Body::Ack(aeth) => match aeth.syndrome {
                Syndrome::Ack => {}
                Syndrome::Rnr(timer) => self.on_rnr(timer, cx),
                Syndrome::Nak(nak) => self.on_nak(nak, cx),
            },
            Body::AtomicAck(_, original) => self.on_response(true, &original.to_ne_bytes(), cx),
            _ => self.on_response(false, packet.payload, cx),
        }
    }

    /// Takes all PSNs before `end` as done. Gives false if it had to stop at a missing response.
    fn acknowledge(&mut self, end: u64, cx: &mut Cx<'_>) -> bool {
        let reach = self.requester.awaited.front().map_or(end, |awaited| end.min(awaited.start));
        if reach > self.requester.unacked {
            self.advance(reach, cx);
        }
        self.requester.unacked == end
    }

    /// Places the response to the oldest PSN.
    fn on_response(&mut self, is_atomic: bool, data: &[u8], cx: &mut Cx<'_>) {
        let psn = self.requester.unacked;
        let Some(wqe) = self.sq.wqes.front() else { return };
        let mtu = self.attr.path_mtu.bytes();
        let offset = (psn - wqe.psns.start) as u32 * mtu;
        let fits = wqe.operation.wants_response()
            && is_atomic == matches!(wqe.operation, Operation::Atomic(..))
            && data.len() == mtu.min(wqe.length - offset) as usize;
        if !fits {
            return self.fail_oldest(Status::BadResponse, &"the response is of the wrong kind or length", cx);
        }
        if let Err(violation) = cx.keys.scatter(self.accessor(), self.sq.sges(wqe), offset, data) {
            return self.fail_oldest(Status::LocalProtectionError, &violation, cx);
        }
        self.requester.awaited.pop_front_if(|awaited| awaited.end == psn + 1);
        self.advance(psn + 1, cx);
    }

    /// An answer came for `psn` while an earlier response is missing.
    fn on_gap(&mut self, psn: u64, cx: &mut Cx<'_>) {
        // The rest of the same stream tells nothing new. A stream that starts over has lost it again.
        if self.requester.gap.is_none_or(|first| psn <= first) {
            self.requester.gap = Some(psn);
            self.retry(cx);
        }
    }

    fn on_nak(&mut self, nak: Nak, cx: &mut Cx<'_>) {
        let (status, reason) = match nak {
            Nak::Sequence => {
                cx.out.counters.rcvd_seq_err += 1;
                return self.retry(cx);
            }
            Nak::InvalidRequest => {
                (Status::RemoteInvalidRequest, "the peer refused its opcode, length or alignment")
            }
            Nak::RemoteAccess => (Status::RemoteAccessError, "the peer refused its key, bounds or rights"),
            Nak::RemoteOperation => (Status::RemoteOperationError, "the peer could not use its receive"),
        };
        self.fail_oldest(status, &reason, cx);
    }

    fn on_rnr(&mut self, timer: u8, cx: &mut Cx<'_>) {
        cx.out.counters.rcvd_rnr_err += 1;
        let requester = &mut self.requester;
        match (requester.phase, requester.rnr_retries) {
            // A duplicate of the NAK that we are waiting out.
            (Phase::NotReady { .. }, _) => return,
            (_, 0) => {
                cx.out.counters.retry_rnr_exceeded_err += 1;
                return self.fail_oldest(Status::RnrRetryExceeded, &"the peer has no receive posted", cx);
            }
            (_, RNR_RETRY_FOR_EVER) => {}
            _ => requester.rnr_retries -= 1,
        }
        requester.rewind(Phase::NotReady { until: cx.now + rnr_delay(timer) });
        (requester.timeout_at, requester.probes, requester.retries) = (None, 0, self.attr.retry_count);
    }

    /// Sends again from the oldest PSN. The timeout runs on, so a packet that never arrives ends in an error.
    fn retry(&mut self, cx: &mut Cx<'_>) {
        if !matches!(self.requester.phase, Phase::NotReady { .. }) {
            cx.out.counters.completer_retry_err += 1;
            cx.path.lost(cx.now);
            self.requester.rewind(Phase::Streaming);
        }
    }

    fn advance(&mut self, unacked: u64, cx: &mut Cx<'_>) {
        let requester = &mut self.requester;
        let last = self.sq.wqes.partition_point(|wqe| wqe.psns.end <= unacked);
        cx.path.acknowledged(
            self.sq.cost_before(last, unacked) - self.sq.cost_before(0, requester.unacked),
            cx.now,
        );
        if let Some((_, sent)) = requester.timed.take_if(|(psn, _)| *psn < unacked) {
            cx.path.measured(cx.now - sent);
        }
        // After a probe, the rest is left to arrive if the peer may only be slow: when it answers
        // beyond the probe, or for the first time in a row on a path that loses nothing.
        let may_be_slow = requester.next < unacked || !(requester.has_resumed || cx.path.is_lossy(cx.now));
        let resume = requester.resume.take().filter(|&resume| may_be_slow && unacked < resume);
        requester.has_resumed = resume.is_some();
        // Otherwise a peer that answers at once was there all along, and something had been lost.
        let is_prompt =
            matches!(requester.phase, Phase::Probing(sent) if cx.now - sent < cx.path.answer_time());
        if is_prompt && requester.probes > 0 && resume.is_none() {
            cx.path.lost(cx.now);
        }
        (requester.unacked, requester.next) = (unacked, resume.unwrap_or(unacked).max(requester.next));
        if resume.is_some() {
            let next = requester.next;
            requester.cursor = self.sq.wqes.partition_point(|wqe| wqe.psns.end <= next).min(requester.begun);
        }
        (requester.phase, requester.gap, requester.probes) = (Phase::Streaming, None, 0);
        (requester.timeout_at, requester.probe_at) = (None, None);
        requester.refill_retries(&self.attr);
        if requester.next > unacked {
            self.start_timers(cx);
        }
        self.retire(cx);
    }
}

/// Timers.
impl Qp {
    /// Starts those that are not running. Packets are in flight.
    pub(super) fn start_timers(&mut self, cx: &Cx<'_>) {
        let requester = &mut self.requester;
        if requester.phase == Phase::ProbeDue {
            requester.phase = Phase::Probing(cx.now);
        }
        let timeout = (self.attr.timeout > 0).then(|| ib_timeout(self.attr.timeout.max(LEAST_TIMEOUT)));
        requester.timeout_at = requester.timeout_at.or(timeout.map(|timeout| cx.now + timeout));
        requester.probe_at.get_or_insert_with(|| {
            let delay = cx.path.probe_delay(cx.now, timeout).saturating_mul(1 << requester.probes.min(16));
            cx.now + delay.min(LONGEST_PROBE_DELAY)
        });
    }

    pub fn deadline(&self) -> Instant {
        match self.requester {
            Requester { phase: Phase::NotReady { until }, .. } => until,
            Requester { timeout_at, probe_at, .. } => {
                timeout_at.unwrap_or(Instant::NEVER).min(probe_at.unwrap_or(Instant::NEVER))
            }
        }
    }

    /// The deadline has passed. Gives whether that was the first sign of a silent peer.
    pub fn expire(&mut self, cx: &mut Cx<'_>) -> bool {
        let requester = &mut self.requester;
        let was_streaming = requester.phase == Phase::Streaming;
        if requester.timeout_at.take_if(|at| *at <= cx.now).is_some() {
            let Some(retries) = requester.retries.checked_sub(1) else {
                cx.out.counters.retry_exceeded_err += 1;
                let (peer, qpn) = (self.route.destination, self.attr.dest_qpn);
                self.fail_oldest(
                    Status::RetryExceeded,
                    &format_args!("QP {qpn} at {peer} does not answer"),
                    cx,
                );
                return false;
            };
            cx.out.counters.completer_retry_err += 1;
            (requester.retries, requester.probes) = (retries, requester.probes.max(1));
        } else if !matches!(requester.phase, Phase::NotReady { .. }) {
            cx.out.counters.loss_probes += 1;
            requester.probes = requester.probes.saturating_add(1);
        }
        let resume = if was_streaming { Some(requester.next) } else { requester.resume };
        requester.rewind(Phase::ProbeDue);
        requester.resume = resume;
        was_streaming
    }

    /// Lets a QP that waits for the window send one packet outside it.
    pub fn probe(&mut self) {
        if self.requester.phase == Phase::Streaming && self.requester.next == self.requester.unacked {
            self.requester.phase = Phase::ProbeDue;
        }
    }
}

/// Completions.
impl Qp {
    /// Completes the requests at the front of the send queue that have ended.
    pub(super) fn retire(&mut self, cx: &mut Cx<'_>) {
        let mut unsignaled = 0;
        while let Some(wqe) = self.sq.wqes.front() {
            let requester = &mut self.requester;
            let status = match wqe.error {
                Some(status) => status,
                None if requester.begun > 0 && wqe.psns.end <= requester.unacked => Status::Success,
                None => break,
            };
            (requester.begun, requester.cursor) =
                (requester.begun.saturating_sub(1), requester.cursor.saturating_sub(1));
            cx.out.counters.rdma_sends += u64::from(matches!(wqe.operation, Operation::Send(_)));
            if status != Status::Success || self.is_signaled(wqe) {
                self.report_oldest(status, cx);
            } else if let Some(audit) = &mut self.audit {
                audit.unreported();
            } else {
                unsignaled += 1;
            }
            self.sq.pop();
            if status != Status::Success {
                self.fail_send_queue(cx);
            }
        }
        self.sq.slots.free(unsignaled);
        if self.attr.draining && self.requester.begun == 0 {
            self.attr.draining = false;
            if self.attr.notify_drained {
                self.raise(EventKind::SendQueueDrained, cx);
            }
        }
    }

    pub(super) fn is_signaled(&self, wqe: &SendWqe) -> bool {
        self.signal_all || wqe.flags.contains(SendFlags::SIGNALED)
    }

    fn report_oldest(&mut self, status: Status, cx: &mut Cx<'_>) {
        let Some(wqe) = self.sq.wqes.front() else { return };
        self.audit.iter_mut().for_each(|audit| audit.reported());
        self.has_failed |= status != Status::Success;
        let completion =
            Completion::new(wqe.wr_id, status, CompletionKind::from(&wqe.operation), self.qpn, cx.now);
        cx.out.outcomes.push((self.qpn, Outcome::Sent(Completion { byte_len: wqe.length, ..completion })));
    }

    /// Marks the request at `index` to fail when its turn to complete comes.
    pub(super) fn doom(&mut self, index: usize, status: Status, reason: &dyn Display) {
        if let Some(wqe) = self.sq.wqes.get_mut(index) {
            tracing::info!("QP {} send {} fails with {status:?}: {reason}", self.qpn, wqe.wr_id);
            wqe.error = Some(status);
        }
    }

    fn fail_oldest(&mut self, status: Status, reason: &dyn Display, cx: &mut Cx<'_>) {
        self.doom(0, status, reason);
        self.retire(cx);
    }

    /// The kernel has refused a packet as too large for its path. No retry would help.
    pub fn on_oversized(&mut self, cx: &mut Cx<'_>) {
        cx.out.counters.send_err += 1;
        let (qpn, mtu) = (self.qpn, self.attr.path_mtu.bytes());
        tracing::warn!("the route of QP {qpn} cannot carry its path MTU of {mtu}; use a smaller one");
        if !self.kind.is_reliable() {
            return;
        }
        if self.requester.begun > 0 {
            self.fail_oldest(Status::LocalLengthError, &"a packet is too large for its route", cx);
        } else if self.attr.state != QpState::Error {
            self.raise(EventKind::QpFatal, cx);
            self.fail(cx);
        }
    }

    fn fail_send_queue(&mut self, cx: &mut Cx<'_>) {
        if self.kind.is_reliable() {
            return self.fail(cx);
        }
        (self.attr.state, self.attr.draining) = (QpState::Sqe, false);
        self.flush_sends(cx);
    }

    pub(super) fn flush_sends(&mut self, cx: &mut Cx<'_>) {
        while let Some(wqe) = self.sq.wqes.front() {
            tracing::info!(
                "QP {} send {} is flushed: the QP is in {:?}",
                self.qpn,
                wqe.wr_id,
                self.attr.state
            );
            self.report_oldest(Status::Flushed, cx);
            self.sq.pop();
        }
        self.requester = Requester::new(self.requester.fresh);
    }
}
