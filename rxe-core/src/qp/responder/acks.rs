//! Decides when the responder sends an ACK, and what report it attaches for a urxe peer.

use super::{Expected, Responder};
use crate::qp::{Cx, QpContext};
use crate::wire::{Nak, Report, Syndrome};
use crate::{Instant, Interval, Psn};

/// The longest that an unrequested ACK is delayed, so that it can cover later messages too.
const ACK_DELAY: Interval = Interval::from_millis(2);
/// Delayed ACKs fall due on ticks this far apart, so that those of many QPs share a GSO send.
const ACK_TICK: Interval = Interval::from_millis(1);
/// A receive may complete before its ACK is sent only once the program has replied to this many messages in a
/// row, as in TCP's ping-pong mode. Other programs gain little, and may be about to exit with the ACK unsent.
const PING_PONG: u8 = 16;

/// A shorter wait in the socket is not worth a report: waking a thread can take that long.
const NOTABLE_WAIT: Interval = Interval::from_micros(100);
/// Reporting a READ's wait takes an extra packet, so a QP does that no more often than this.
const READ_REPORT_INTERVAL: Interval = Interval::from_micros(500);
/// How far an ACK's PSN may lag behind the expected one. At twice this distance it would look like a future
/// PSN.
const OLDEST_ACK: u64 = 1 << 22;

/// Detects whether the program is exchanging requests and replies on a QP.
#[derive(Default)]
pub(super) struct PingPong {
    exchanges: u8,
    /// Receives since the program last posted a send.
    unanswered: u8,
}

impl PingPong {
    #[inline]
    pub fn posted(&mut self) {
        self.exchanges = self.exchanges.saturating_add((std::mem::take(&mut self.unanswered) > 0).into());
    }

    #[inline]
    pub fn received(&mut self) {
        self.unanswered = self.unanswered.saturating_add(1);
        if self.unanswered > PING_PONG {
            self.exchanges = 0;
        }
    }
}

impl Responder {
    /// Returns true if a receive may complete now, with its ACK delayed. It must not overtake receives that
    /// are held for their ACK.
    #[inline]
    pub(super) fn may_delay(&self, cx: &Cx<'_>) -> bool {
        cx.out.features.delays_acks
            && self.ping_pong.exchanges >= PING_PONG
            && !self.responses.holds_receives()
    }

    #[inline]
    pub(super) fn delayed_ack_time(now: Instant) -> Instant {
        (now + ACK_DELAY).round_down(ACK_TICK)
    }

    /// Queues the delayed ACK, if it is due by `until`.
    pub fn end_ack_delay(&mut self, until: Instant, qp: &QpContext, cx: &mut Cx<'_>) {
        if self.ack_at.take_if(|at| *at <= until).is_some() {
            self.acknowledge(qp, cx);
        }
    }

    /// Queues an ACK for everything that has been executed. For a urxe peer with lost requests, this is a NAK
    /// with a report instead.
    ///
    /// An ACK never carries the PSN of a request that has a response of its own: kernel rxe would
    /// complete that request, a READ too, with no data.
    #[inline]
    pub(super) fn acknowledge(&mut self, qp: &QpContext, cx: &mut Cx<'_>) {
        let has_loss = self.expected == Expected::Awaited
            && self.reassembly.as_ref().is_some_and(|it| it.has_loss(self.psn));
        let (psn, syndrome) = match cx.path.is_selective() {
            true if has_loss => (self.psn, Syndrome::Nak(Nak::Sequence)),
            true => (self.last_placed.max(self.psn - OLDEST_ACK), Syndrome::Ack),
            false => (self.last_placed, Syndrome::Ack),
        };
        let has_news =
            self.reassembly.is_some() || self.has_had_duplicate || self.socket.wait >= NOTABLE_WAIT;
        let report = (has_news && cx.path.is_selective()).then(|| self.report(qp));
        self.has_had_duplicate = false;
        self.responses.acknowledge(Psn::new(psn as u32), syndrome, self.executor.msn(), report, cx);
    }

    #[inline(never)]
    fn report(&self, qp: &QpContext) -> Report {
        let mut report = Report {
            wait: self.socket.wait,
            has_overflowed: self.socket.has_overflowed,
            is_for_duplicate: self.has_had_duplicate,
            ..Report::default()
        };
        if let Some(reassembly) = &self.reassembly {
            reassembly.describe(self.psn, qp.attr.path_mtu, &mut report);
        }
        report
    }

    /// Reports a READ's wait in the socket ahead of its responses, so that the requester does not mistake
    /// that for path delay.
    #[inline]
    pub(super) fn report_wait(&mut self, qp: &QpContext, cx: &mut Cx<'_>) {
        if self.socket.wait >= NOTABLE_WAIT
            && self.next_wait_report <= cx.now
            && cx.path.is_selective()
            && self.reassembly.is_none()
        {
            self.next_wait_report = cx.now + READ_REPORT_INTERVAL;
            self.acknowledge(qp, cx);
        }
    }
}
