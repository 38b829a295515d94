//! Handles requests that are not the expected one: those after a gap, and duplicates.

use super::{Expected, Responder};
use crate::qp::{Cx, Failed, Packet, QpContext};
use crate::wire::{Body, Header, Nak, Syndrome};
use crate::{Instant, Interval, Ping, Psn};

/// Packets of a QP's previous connection may still arrive for this long. If they were buffered until the new
/// connection reached their PSNs, they would be executed as its own. So during this time out-of-order
/// requests are buffered only briefly.
pub(super) const QUIET_TIME: Interval = Interval::from_millis(1000);

/// Early requests.
impl Responder {
    #[cold]
    pub(super) fn keep(&mut self, psn: u64, packet: &Packet<'_>, qp: &QpContext, cx: &mut Cx<'_>) {
        if cx.path.is_selective() && !self.reorder.has_gap() && self.selective_from <= cx.now {
            if self.reassembly.get_or_insert_default().keep(psn, self.psn, packet, qp.attr.path_mtu, cx) {
                self.note_duplicate(psn, cx);
            }
        } else {
            self.reorder.keep(psn, self.psn, packet, cx);
            greet(qp, cx);
        }
    }

    /// Executes the buffered requests that are now in sequence. `is_asked` is true if the latest packet
    /// requested an answer.
    #[inline(never)]
    pub(super) fn take_early(
        &mut self,
        is_asked: bool,
        qp: &QpContext,
        cx: &mut Cx<'_>,
    ) -> Result<(), Failed> {
        while let Some(early) = self.reorder.next(self.psn, cx) {
            // Skip a request for the end of a READ, which the READ itself has covered.
            if early.header.psn == self.expected_psn() {
                self.check_psn(&early.packet(), qp, cx)?;
            }
        }
        let start = self.psn;
        while self.expected == Expected::Awaited
            && let Some(early) = self.reassembly.as_mut().and_then(|it| it.next(self.psn, cx.now))
        {
            self.check_psn(&early.packet(), qp, cx)?;
        }
        let Some(reassembly) = &mut self.reassembly else { return Ok(()) };
        let (has_gap, has_loss) = (reassembly.settle(self.psn, cx), reassembly.has_loss(self.psn));
        if !has_gap {
            self.reassembly = None;
        }
        if (self.psn > start || is_asked && has_loss) && self.may_answer() {
            self.acknowledge(qp, cx);
        }
        Ok(())
    }

    fn may_answer(&self) -> bool {
        self.expected == Expected::Awaited && !self.responses.is_closed()
    }

    #[inline]
    pub(super) fn gap_deadline(&self) -> Instant {
        match (self.expected, &self.reassembly) {
            (Expected::Persisting, _) => Instant::NEVER,
            (_, Some(reassembly)) => reassembly.deadline(),
            (_, None) => self.reorder.deadline(),
        }
    }

    /// Reports a gap that has outlasted the reorder window.
    pub(super) fn expire_gap(&mut self, until: Instant, qp: &QpContext, cx: &mut Cx<'_>) {
        if self.gap_deadline() > until || self.reassembly.take_if(|it| it.is_stale(until)).is_some() {
            return;
        }
        if let Some(reassembly) = &mut self.reassembly {
            let Some(hole) = reassembly.expire(until, self.psn, cx) else { return };
            self.reported = Some(hole);
            if self.may_answer() {
                self.acknowledge(qp, cx);
            }
        } else if self.reorder.expire(until, cx) && !self.responses.is_closed() {
            // A gap in the PSNs gets one sequence error NAK, which names the expected PSN.
            let nak = Syndrome::Nak(Nak::Sequence);
            self.responses.acknowledge(self.expected_psn(), nak, self.executor.msn(), None, cx);
        }
    }
}

/// Duplicates.
impl Responder {
    /// A duplicate is answered again and changes nothing. Only a READ is executed again.
    pub(super) fn on_duplicate(
        &mut self,
        place: u64,
        packet: &Packet<'_>,
        qp: &QpContext,
        cx: &mut Cx<'_>,
    ) -> Result<(), Failed> {
        cx.out.counters.duplicate_request += 1;
        self.reorder.note_duplicate(place, cx);
        let (Header { psn, body, ack_request, .. }, msn) = (packet.header, self.executor.msn());
        match body {
            // A duplicate READ must not extend to PSNs that are new.
            Body::ReadRequest(reth)
                if place + u64::from(qp.attr.path_mtu.packets(reth.length)) <= self.psn =>
            {
                if let Ok(by) = self.executor.may_read(packet, qp) {
                    if !cx.path.is_selective() {
                        self.go_back_to(
                            place,
                            place + u64::from(qp.attr.path_mtu.packets(reth.length)),
                            qp,
                            cx,
                        );
                    }
                    self.responses.read_again(psn, reth, by, msn);
                    self.respond(qp, cx)?;
                }
            }
            Body::ReadRequest(_) => {}
            // An atomic gets its saved result, or no answer.
            Body::Atomic(..) => {
                if let Some(original) = self.executor.saved_atomic(psn) {
                    self.responses.atomic(psn, original, msn);
                }
            }
            Body::AtomicWrite(_) | Body::Flush(..) => self.responses.empty(psn, msn),
            _ if place <= self.last_placed => {
                self.note_duplicate(place, cx);
                if ack_request && (cx.path.is_selective() || self.duplicate_acks.allow(place, cx.now)) {
                    self.acknowledge(qp, cx);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn note_duplicate(&mut self, psn: u64, cx: &mut Cx<'_>) {
        self.has_had_duplicate = true;
        // A request that was reported as lost has come twice, so it was only late.
        if self.reported.take_if(|hole| hole.contains(&psn)).is_some() {
            cx.path.reorder_window.undo(Interval::ZERO);
        }
    }

    /// Handles another stack's repeated request for the responses from `start` to `end`. It will repeat all
    /// later requests too.
    fn go_back_to(&mut self, start: u64, end: u64, qp: &QpContext, cx: &mut Cx<'_>) {
        self.duplicate_acks.note_repeated_read();
        self.responses.cancel_reads_from(Psn::new(start as u32), qp.attr.path_mtu);
        // Later READs in the same go-back-N pass indicate no further loss.
        if start < std::mem::replace(&mut self.repeated_until, end) {
            slow_responses(qp, cx);
            greet(qp, cx);
        }
    }

    /// A CNP may be for responses as well as for requests.
    pub fn on_cnp(&self, qp: &QpContext, cx: &mut Cx<'_>) {
        if self.repeated_until > 0 && !cx.path.is_selective() {
            slow_responses(qp, cx);
        }
    }
}

fn slow_responses(qp: &QpContext, cx: &mut Cx<'_>) {
    cx.path.note_lost_responses();
    if let Some(flight) = cx.path.with_peer(|peer| peer.responses_congested(cx.now)).flatten() {
        qp.send_ping(|own, peer| Ping::new(own, peer, flight), cx);
    }
}

/// Sends a hello if one is due. The peer's own hello is ignored if it arrives before we have a QP connected
/// to it, so a responder sends one when loss makes it matter.
fn greet(qp: &QpContext, cx: &mut Cx<'_>) {
    if !cx.path.is_selective() && cx.path.with_peer(|peer| peer.take_hello(cx.now)) == Some(true) {
        qp.send_hello(cx);
    }
}
