//! Processes the responder's answers: ACKs, NAKs, and READ and atomic responses.

use super::scoreboard::Arrival;
use super::{Completer, Recovery, Requests, Retries};
use crate::peer::{Load, Sample};
use crate::qp::{Cx, Failed, Packet};
use crate::wire::{Aeth, Body, Nak, Report, Syndrome};
use crate::{Interval, Operation, Status};

const RNR_RETRY_FOR_EVER: u8 = 7;

impl Completer {
    #[inline]
    pub fn receive(
        &mut self,
        packet: &Packet<'_>,
        requests: &mut Requests<'_>,
        cx: &mut Cx<'_>,
    ) -> Result<(), Failed> {
        (self.is_answered, self.socket) = (true, packet.socket);
        // The requester paces READ responses, so it is the one to react to their ECN marks.
        self.scoreboard.feedback.is_marked |= packet.route.met_congestion();
        self.take_answer(packet, requests, cx)?;
        while self.reorder.has_gap()
            && let Some(early) = self.reorder.next(self.first_missing(requests), cx)
        {
            self.take_answer(&early.packet(), requests, cx)?;
        }
        while let Some(early) = self.early.next(self.unacked) {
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
        let syndrome = if let Body::Ack(Aeth { syndrome, .. }) = body { Some(syndrome) } else { None };
        let (is_ack, is_gap) =
            (syndrome == Some(Syndrome::Ack), syndrome == Some(Syndrome::Nak(Nak::Sequence)));
        let report = if is_ack || is_gap { Report::parse(packet.payload) } else { None };
        if syndrome.is_some() {
            self.peer_wait = report.as_ref().map_or(Interval::ZERO, |report| report.wait);
        }
        // Any answer acknowledges all earlier PSNs, and an ACK its own PSN too.
        let (end, place, missing) =
            (psn + u64::from(is_ack), 2 * psn + u64::from(is_ack), self.first_missing(requests));
        // An answer for a PSN that is not outstanding is stale. A NAK with a report may name the first unsent
        // PSN, since it also serves as an ACK.
        if !(self.unacked..requests.requester.unsent() + u64::from(is_gap && report.is_some())).contains(&psn)
        {
            self.on_stale(place, syndrome.is_none(), report.as_ref(), cx);
            return Ok(());
        }
        let is_selective = cx.path.is_selective() && !self.reorder.has_gap();
        if is_selective {
            // A response shows that its whole request has been executed.
            let request_end = requests.requester.end_of_awaited(psn).filter(|_| syndrome.is_none());
            self.note_executed(request_end.unwrap_or(end), cx);
        }
        // Only its own response completes a READ or an atomic. An answer beyond it is an implied NAK.
        self.advance(end.max(self.executed).min(missing / 2), requests, cx)?;
        match syndrome {
            _ if place > missing && !is_selective => self.reorder.keep(place, missing, packet, cx),
            // An ACK that a later one has overtaken is out of date about what is missing.
            _ if (is_ack || is_gap) && end < self.executed => {}
            Some(Syndrome::Nak(Nak::Sequence)) if report.is_none() => self.on_sequence_error(requests, cx),
            _ if is_ack || is_gap => self.on_report(report.as_ref(), is_gap, requests, cx),
            _ if place > missing => self.hold(psn, packet, cx),
            _ if psn < self.unacked => {}
            Some(Syndrome::Rnr(timer)) => self.on_rnr_nak(timer, requests, cx)?,
            Some(Syndrome::Nak(nak)) => self.on_refusal(nak, requests, cx)?,
            _ => match body {
                Body::AtomicAck(_, original) => {
                    self.on_response(true, &original.to_ne_bytes(), requests, cx)?
                }
                _ => self.on_response(false, packet.payload, requests, cx)?,
            },
        }
        if report.is_some_and(|report| report.is_for_duplicate) {
            self.probes.note_explained();
        }
        Ok(())
    }

    /// Returns the position of the first missing response. A position is 2 × PSN, plus 1 for an ACK, so that
    /// an ACK sorts after the response with the same PSN.
    #[inline]
    fn first_missing(&self, requests: &Requests<'_>) -> u64 {
        requests.requester.first_awaited(self.unacked).map_or(u64::MAX, |psn| 2 * psn)
    }

    fn on_stale(&mut self, place: u64, is_response: bool, report: Option<&Report>, cx: &mut Cx<'_>) {
        if report.is_none_or(|report| report.is_for_duplicate) {
            self.probes.note_explained();
            self.reorder.note_duplicate(place, cx);
        }
        if is_response && std::mem::take(&mut self.has_asked_again) {
            cx.path.reorder_window.undo(Interval::ZERO);
        }
    }

    /// Marks `psns` as arrived, or only those with the load `only`. Returns true if any was outstanding.
    #[inline]
    pub(super) fn deliver(
        &mut self,
        psns: std::ops::Range<u64>,
        only: Option<Load>,
        cx: &mut Cx<'_>,
    ) -> bool {
        let waits = Sample {
            load: Load::Requests,
            round_trip: Interval::ZERO,
            peer_wait: self.peer_wait,
            own_wait: self.socket.wait,
        };
        let is_news = self.scoreboard.deliver(
            psns,
            only,
            &Arrival { now: cx.now, round_trip: cx.path.round_trip(), waits },
        );
        if is_news {
            self.note_progress(cx);
        }
        is_news
    }

    /// Records that the responder has executed every request before `end`. Responses may still be missing.
    #[inline]
    fn note_executed(&mut self, end: u64, cx: &mut Cx<'_>) {
        if end > self.executed {
            let start = std::mem::replace(&mut self.executed, end);
            self.deliver(start..end, Some(Load::Requests), cx);
        }
    }

    /// Buffers a response or a NAK until the earlier responses have arrived.
    fn hold(&mut self, psn: u64, packet: &Packet<'_>, cx: &mut Cx<'_>) {
        let is_kept = self.early.keep(psn, packet, cx);
        if !is_kept || matches!(packet.header.body, Body::Ack(_)) {
            self.scoreboard.note_seen(psn);
        } else if !self.deliver(psn..psn + 1, Some(Load::Responses), cx) {
            self.on_stale(2 * psn, true, None, cx);
        }
    }

    /// Copies the response for the oldest unacknowledged PSN into the request's buffers.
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
        // The SENDs and WRITEs after this PSN may have been acknowledged already.
        let next = self.unacked + 1;
        let missing = requests.requester.first_awaited(next).unwrap_or(u64::MAX);
        self.advance(self.executed.min(missing).max(next), requests, cx)
    }

    fn on_refusal(&mut self, nak: Nak, requests: &mut Requests<'_>, cx: &mut Cx<'_>) -> Result<(), Failed> {
        let (status, reason) = match nak {
            Nak::Sequence => return Ok(()),
            Nak::InvalidRequest => {
                (Status::RemoteInvalidRequest, "the peer refused its opcode, length or alignment")
            }
            Nak::RemoteAccess => (Status::RemoteAccessError, "the peer refused its key, bounds or rights"),
            Nak::RemoteOperation => (Status::RemoteOperationError, "the peer could not use its receive"),
        };
        self.fail_oldest(status, &reason, requests, cx)
    }

    fn on_rnr_nak(&mut self, timer: u8, requests: &mut Requests<'_>, cx: &mut Cx<'_>) -> Result<(), Failed> {
        cx.out.counters.rcvd_rnr_err += 1;
        if self.recovery.awaits_rnr_retry() {
            return Ok(());
        }
        self.go_back(requests, cx);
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
        self.recovery = Recovery::refused(cx.now, timer, self.rnr_naks);
        self.retries = Retries::default();
        Ok(())
    }

    /// Advances the oldest unacknowledged PSN to `unacked`, if that is later, and completes finished
    /// requests.
    #[inline]
    fn advance(&mut self, unacked: u64, requests: &mut Requests<'_>, cx: &mut Cx<'_>) -> Result<(), Failed> {
        if unacked <= self.unacked {
            return Ok(());
        }
        if !self.deliver(self.unacked..unacked, None, cx) {
            self.note_progress(cx);
        }
        (self.unacked, self.executed, self.rnr_naks) = (unacked, self.executed.max(unacked), 0);
        self.retire(requests, cx)
    }

    #[inline]
    fn note_progress(&mut self, cx: &mut Cx<'_>) {
        if let Recovery::Probing { .. } | Recovery::RnrRetrying { .. } = std::mem::take(&mut self.recovery) {
            cx.path.retry_succeeded();
        }
        self.retries = Retries::default();
        self.end_probing(cx);
    }

    #[inline]
    pub(super) fn end_probing(&mut self, cx: &Cx<'_>) {
        // Until the round trip is known, a probe is likely to be early, and the path needs its first sample.
        if self.probes.unanswered().is_some() && cx.path.round_trip().is_known() {
            self.scoreboard.stop_timing_reads();
        }
        self.probes.progress(
            self.scoreboard.latest().0,
            cx.path.round_trip(),
            &mut self.scoreboard.feedback,
            cx.now,
        );
    }
}
