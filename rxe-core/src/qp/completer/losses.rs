//! Decides what to resend: everything from a gap on (go-back-N), or only the lost packets if the peer is
//! urxe.

use super::early_answers::Overtaken;
use super::{Completer, Recovery, Requests};
use crate::peer::{Cause, Load, Loss};
use crate::qp::Cx;
use crate::wire::Report;

/// Go-back-N.
impl Completer {
    pub(super) fn on_sequence_error(&mut self, requests: &Requests<'_>, cx: &mut Cx<'_>) {
        cx.out.counters.rcvd_seq_err += 1;
        self.on_gap(requests, cx);
    }

    /// Goes back to a gap, which the responder found in the requests or we found in its responses.
    pub(super) fn on_gap(&mut self, requests: &Requests<'_>, cx: &mut Cx<'_>) {
        if self.recovery.awaits_rnr_retry() {
            return;
        }
        if let Some((load, flight)) = self.scoreboard.oldest() {
            self.scoreboard.feedback.lose(load, Loss { flight, cause: Cause::Packets });
        }
        self.go_back(requests, cx);
        self.start_resending(cx);
    }

    pub(super) fn go_back(&mut self, requests: &Requests<'_>, cx: &Cx<'_>) {
        self.end_probing(cx);
        self.scoreboard.go_back(self.executed..requests.requester.unsent());
    }

    fn start_resending(&mut self, cx: &mut Cx<'_>) {
        cx.out.counters.completer_retry_err += 1;
        self.recovery = Recovery::default();
        self.end_probing(cx);
        // The loss has already been reported to congestion control, so a probe must not report it again.
        self.probes.note_explained();
        // This answer was delayed until the gap was reported, so it is no round-trip sample.
        self.scoreboard.feedback.sample = None;
    }
}

/// Selective resending.
impl Completer {
    /// Handles an ACK, or a NAK with a report if `is_nak`. Either one describes everything that the responder
    /// holds.
    #[inline]
    pub(super) fn on_report(
        &mut self,
        report: Option<&Report>,
        is_nak: bool,
        requests: &Requests<'_>,
        cx: &mut Cx<'_>,
    ) {
        let (executed, unsent) = (self.executed, requests.requester.unsent());
        if executed == unsent
            || report.is_none() && !cx.path.is_selective()
            || self.recovery.awaits_rnr_retry()
        {
            return;
        }
        // The responder has discarded requests that it had reported holding (reneging, in TCP's terms).
        if !self.scoreboard.awaits(executed) {
            self.go_back(requests, cx);
            return self.start_resending(cx);
        }
        // A probe is sent only after a silence, so once it is answered no earlier packet is still in flight.
        if let Some(probe) = self.probes.unanswered().filter(|_| is_nak) {
            self.scoreboard.note_drained(probe);
        }
        let mut end = unsent;
        if let Some(report @ Report { horizon: Some(horizon), .. }) = report {
            for block in &report.blocks {
                let psns = block.start.extend(executed).max(executed + 1)..block.end.extend(executed);
                self.deliver(psns, Some(Load::Requests), cx);
            }
            let horizon = horizon.extend(executed);
            if is_nak {
                self.scoreboard.note_seen(horizon - 1);
            }
            end = if report.is_partial { horizon } else { unsent };
        }
        // An ACK does not show whether a later READ was executed. A NAK shows that none from its PSN on was.
        let is_missing = |load, psn| (executed..end).contains(&psn) && (load == Load::Requests || is_nak);
        let is_overflow = report.is_some_and(|report| report.has_overflowed);
        if let Some(lowest) = self.scoreboard.detect_loss(self.scoreboard.latest(), is_overflow, is_missing) {
            cx.out.counters.rcvd_seq_err += u64::from(is_nak);
            self.scoreboard.lose_reads_from(lowest);
            self.start_resending(cx);
        } else if is_nak && self.probes.unanswered().is_some() {
            self.start_resending(cx);
        }
    }

    /// Starts the wait for responses that a later packet has overtaken, if there are any.
    #[inline]
    pub(super) fn watch_responses(&mut self, cx: &Cx<'_>) {
        if cx.path.is_selective() && !self.reorder.has_gap() && self.scoreboard.has_overtaken_responses() {
            self.early.start_timer(
                Overtaken { by: self.scoreboard.latest(), has_overflowed: self.socket.has_overflowed },
                cx,
            );
        } else {
            self.early.stop_timer();
        }
    }

    /// Called when the reorder window expires. Marks the overtaken responses that are still missing as lost.
    pub(super) fn on_late_responses(&mut self, Overtaken { by, has_overflowed }: Overtaken, cx: &mut Cx<'_>) {
        let is_response = |load, _| load == Load::Responses;
        if self
            .scoreboard
            .detect_loss(by, has_overflowed || self.socket.has_overflowed, is_response)
            .is_some()
        {
            cx.path.reorder_window.narrow();
            self.has_asked_again = true;
            if !self.recovery.awaits_rnr_retry() {
                self.start_resending(cx);
            }
        }
    }
}
