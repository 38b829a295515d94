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
    /// The end of the requests that the responder is known to have executed. With a peer that resends
    /// selectively, this goes on past a missing response.
    executed: u64,
    scoreboard: Scoreboard,
    recovery: Recovery,
    probes: Probes,
    retries: Retries,
    /// RNR NAKs since the last progress.
    rnr_naks: u8,
    carry: Carry,
    /// Answers that have overtaken a response: from a peer that goes back, and from one that resends selectively.
    reorder: Reorder,
    early: EarlyAnswers,
    /// Whether responses have been asked for again, and none has come twice since.
    has_asked_again: bool,
    /// Whether answers have come that [`Self::end_batch`] has yet to see.
    is_answered: bool,
    /// Of the latest answer, and the latest wait that the peer has reported in this batch or for the READ under way.
    socket: SocketState,
    peer_wait: Interval,
}

/// Turns and timers.
impl Completer {
    pub fn new(psn: u64) -> Self {
        Self { unacked: psn, executed: psn, ..Self::default() }
    }

    #[inline]
    pub fn unacked(&self) -> u64 {
        self.unacked
    }

    /// What the requester has to follow.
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

    /// Whether requests may be sent as the window allows.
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

    /// The PSN that `probe` repeats. It is before any request of `sq` that has failed.
    pub fn psn_of(&self, probe: Probe, sq: &SendQueue) -> u64 {
        let newest = self.scoreboard.newest().filter(|_| probe == Probe::Newest);
        newest.map_or(self.unacked, |psn| sq.sound_end(psn + 1).saturating_sub(1).max(self.unacked))
    }

    /// How many probes have gone unanswered, and how many RNR NAKs have come in a row.
    pub fn setbacks(&self) -> (u8, u8) {
        (self.recovery.probes(), self.rnr_naks)
    }

    #[inline]
    pub fn wait_for_turn(&mut self, now: Instant, qp: &QpContext) {
        self.retries.wait_for_turn(now, qp);
    }

    /// The requester has used `grant`.
    #[inline]
    pub fn sent(&mut self, sent: &Sent, grant: &Grant, qp: &QpContext, cx: &mut Cx<'_>) {
        let (flight, count) = (grant.flight, sent.psns.end - sent.psns.start);
        let (load, is_resend) = (sent.load, sent.is_repeat);
        if sent.size != grant.size || is_resend {
            cx.path.with_peer(|peer| peer.correct(flight, sent.size, if is_resend { count } else { 0 }));
        }
        match self.next() {
            Next::Probe(_) => self.probes.sent(flight, self.scoreboard.oldest(), cx.now),
            // Nothing awaits an answer: no packet has left, or only copies of what has been executed.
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

    /// UC and UD requests are done once they have been sent.
    #[inline]
    pub fn sent_unreliably(&mut self, end: u64) {
        (self.unacked, self.executed) = (end, end);
    }

    /// Tells the peer of a batch of answers, and sets the timers for what is still in flight.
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
        // If the responder holds all that was sent, its last ACK is still awaited.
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

    /// Acts on the deadlines up to `until`.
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

    /// The QP is leaving service.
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
