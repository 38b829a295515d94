//! The completer takes the peer's answers, retires the requests that they cover, and decides when
//! the requester has to send something again.

mod answers;
mod early_answers;
mod losses;
mod probes;
mod recovery;
mod retry;
mod scoreboard;

use std::fmt::Display;

use early_answers::EarlyAnswers;
use probes::Probes;
pub(super) use recovery::Probe;
use recovery::Recovery;
use retry::{Expiry, Retries};
use scoreboard::{Scoreboard, Transmission};

use super::reorder::Reorder;
use super::requester::{Progress, Requester, Sent};
use super::{Cx, Failed, QpContext, SocketState};
use crate::memory::Carry;
use crate::peer::{Class, Grant, Load};
use crate::queue::SendQueue;
use crate::{Instant, Interval, Operation, Status};

/// The outstanding requests that answers are matched against.
pub(super) struct Requests<'a> {
    pub qp: &'a QpContext,
    pub sq: &'a mut SendQueue,
    pub requester: &'a Requester,
}

/// What the QP is to send when it gets a turn.
pub(super) enum Next {
    Requests,
    /// Only the packet that got an RNR NAK, since a peer that is still not ready would drop all later ones.
    RnrRetry,
    Probe(Probe),
}

#[derive(Default)]
pub(super) struct Completer {
    /// The oldest PSN that has not been acknowledged.
    unacked: u64,
    /// The PSN after the last request that the responder is known to have executed. With selective resending,
    /// this can advance past a missing response.
    executed: u64,
    scoreboard: Scoreboard,
    recovery: Recovery,
    probes: Probes,
    retries: Retries,
    /// RNR NAKs since the last progress.
    rnr_naks: u8,
    carry: Carry,
    /// Answers that have overtaken a response. `reorder` buffers them for a go-back-N peer, and `early` for a
    /// peer that resends selectively.
    reorder: Reorder,
    early: EarlyAnswers,
    /// True if responses were requested again, and no duplicate has since shown that to be needless.
    has_asked_again: bool,
    /// True if answers have arrived since the last [`Self::end_batch`].
    is_answered: bool,
    /// The state of our socket when the latest answer was read.
    socket: SocketState,
    /// The latest delay that the peer has reported, in this batch or for the READ in progress.
    peer_wait: Interval,
}

/// Scheduling and timers.
impl Completer {
    pub fn new(psn: u64) -> Self {
        Self { unacked: psn, executed: psn, ..Self::default() }
    }

    #[inline]
    pub fn unacked(&self) -> u64 {
        self.unacked
    }

    /// Returns the state that tells the requester what to send next.
    #[inline]
    pub fn progress(&mut self, cx: &Cx<'_>) -> Progress {
        let lost = self.scoreboard.first_lost();
        Progress {
            unacked: self.unacked,
            executed: self.executed,
            lost,
            is_selective: cx.path.is_selective(),
        }
    }

    /// Returns true if requests may be sent as the window allows, with no probe or RNR retry under way.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.recovery.is_open()
    }

    #[inline]
    pub fn retry_class(&self) -> Option<Class> {
        self.recovery.retry_class()
    }

    #[inline]
    pub fn next(&self) -> Next {
        match self.recovery {
            Recovery::ProbeDue { probe, .. } => Next::Probe(probe),
            Recovery::RnrDue { .. } => Next::RnrRetry,
            _ => Next::Requests,
        }
    }

    /// Returns the PSN that `probe` resends. This is never in or after a request that has failed.
    pub fn psn_of(&self, probe: Probe, sq: &SendQueue) -> u64 {
        let newest = self.scoreboard.newest().filter(|_| probe == Probe::Newest);
        newest.map_or(self.unacked, |psn| sq.end_before_failure(psn + 1).saturating_sub(1).max(self.unacked))
    }

    /// Returns the number of unanswered probes, and of consecutive RNR NAKs.
    pub fn retry_counts(&self) -> (u8, u8) {
        (self.recovery.probes(), self.rnr_naks)
    }

    #[inline]
    pub fn wait_for_turn(&mut self, now: Instant, qp: &QpContext) {
        self.retries.wait_for_turn(now, qp);
    }

    /// Records the packets that the requester sent under `grant`, and starts their timers.
    #[inline]
    pub fn sent(&mut self, sent: &Sent, grant: &Grant, qp: &QpContext, cx: &mut Cx<'_>) {
        let (flight, count) = (grant.flight, sent.psns.end - sent.psns.start);
        let (load, is_resend) = (sent.load, sent.is_repeat);
        if sent.size != grant.size || is_resend {
            cx.path.with_peer(|peer| peer.correct(flight, sent.size, if is_resend { count } else { 0 }));
        }
        match self.next() {
            Next::Probe(_) => self.probes.sent(flight, self.scoreboard.oldest(), cx.now),
            // No answer is due: either no packet was sent, or only copies of executed requests.
            _ if count == 0 || load == Load::Requests && sent.psns.end <= self.executed => {
                self.scoreboard.forget(sent.psns.clone());
                self.scoreboard.feedback.released.push(flight);
                return self.tell_peer(cx);
            }
            next => {
                let packet = if count == 1 { sent.size } else { sent.size / count };
                // Karn's rule: the round trip of a packet that was sent twice is unknown. So is that of a delayed ACK.
                let is_timed = sent.asks && (!is_resend || matches!(next, Next::RnrRetry));
                let transmission =
                    Transmission { flight, sent_at: cx.now, packet, is_resend, ends_flight: true, is_timed };
                self.scoreboard.sent(sent.psns.clone(), load, transmission);
            }
        }
        self.start_timers(qp, cx);
    }

    /// Advances past UC or UD requests, which are complete once they are sent.
    #[inline]
    pub fn sent_unreliably(&mut self, end: u64) {
        (self.unacked, self.executed) = (end, end);
    }

    /// Passes a batch's feedback to the peer's congestion control, and sets the timers for what is in flight.
    #[inline]
    pub fn end_batch(&mut self, requester: &Requester, qp: &QpContext, cx: &mut Cx<'_>) {
        if std::mem::take(&mut self.is_answered) {
            if self.scoreboard.feedback.sample.is_some() {
                self.peer_wait = Interval::ZERO;
            }
            cx.path.with_peer(|peer| {
                peer.answered(cx.now);
                peer.update(&mut self.scoreboard.feedback, cx.now);
            });
            self.set_timers(requester, qp, cx);
        }
    }

    fn tell_peer(&mut self, cx: &mut Cx<'_>) {
        cx.path.with_peer(|peer| peer.update(&mut self.scoreboard.feedback, cx.now));
    }

    #[inline]
    fn set_timers(&mut self, requester: &Requester, qp: &QpContext, cx: &Cx<'_>) {
        self.watch_responses(cx);
        // Keep the timers running if the responder has buffered everything but not yet acknowledged it.
        let is_held = !self.scoreboard.has_lost() && self.unacked < requester.unsent();
        if !(self.scoreboard.has_in_flight() || is_held) {
            self.retries.pause(cx.now);
        } else if self.recovery.is_open() {
            self.start_timers(qp, cx);
        }
    }

    #[inline]
    fn start_timers(&mut self, qp: &QpContext, cx: &Cx<'_>) {
        self.recovery.sent(cx.now, cx.path.round_trip().probe_delay(cx.now, qp.timeout()), qp);
        self.retries.sent(cx.now, qp);
    }

    #[inline]
    pub fn deadline(&self) -> Instant {
        self.recovery
            .deadline()
            .min(self.retries.deadline())
            .min(self.reorder.deadline())
            .min(self.early.deadline())
    }

    /// Handles every deadline up to `until`.
    pub fn expire(
        &mut self,
        until: Instant,
        requests: &mut Requests<'_>,
        cx: &mut Cx<'_>,
    ) -> Result<(), Failed> {
        let (has_gap, late) = (self.reorder.expire(until, cx), self.early.expire(until));
        if has_gap {
            self.on_gap(requests, cx);
        }
        if let Some(overtaken) = late {
            self.on_late_responses(overtaken, cx);
        }
        if has_gap || late.is_some() {
            self.tell_peer(cx);
            self.set_timers(requests.requester, requests.qp, cx);
        }
        match self.retries.expire(until, requests.qp, cx) {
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

    /// Releases the QP's share of the peer's window, when the QP stops sending for good.
    pub fn stop(&mut self, cx: &mut Cx<'_>) {
        cx.path.with_peer(|peer| {
            peer.update(&mut self.scoreboard.feedback, cx.now);
            self.scoreboard.abandon().chain(self.probes.abandon()).for_each(|flight| peer.disown(flight));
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
