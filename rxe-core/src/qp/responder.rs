//! The responder takes the peer's requests in PSN order, has them executed, and decides what to answer.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::execute::{Message, Refusal};
use super::response::Responses;
use super::{Cx, Packet, Qp, QpState, QpType, Receives};
use crate::outbox::{Outcome, Received};
use crate::queue::RecvWqe;
use crate::wire::{Body, Header, Nak, Position, Service, Syndrome};
use crate::{Completion, CompletionKind, EventKind, Instant, Limits, Psn, Sge, Srq, Status};

/// The least time between two congestion notifications of one QP.
const CNP_INTERVAL: Duration = Duration::from_micros(50);

/// Whether requests are arriving in order.
#[derive(Clone, Copy, Default)]
enum Sequence {
    #[default]
    InOrder,
    /// A NAK went out when this PSN came in place of the expected one.
    Gap(Psn),
    /// An RNR NAK went out.
    NotReady,
}

#[derive(Default)]
pub(super) struct Responder {
    pub expected: Psn,
    /// How many messages have been executed.
    pub msn: u32,
    sequence: Sequence,
    pub message: Message,
    /// The receive that the message under way goes to, with its SRQ on XRC.
    pub receive: Option<(RecvWqe, Option<Arc<Srq>>)>,
    /// That receive's scatter list.
    pub sges: Vec<Sge>,
    pub responses: Responses,
    /// The answers of the latest atomics, for their duplicates.
    atomics: VecDeque<(Psn, u64)>,
    established: bool,
    next_cnp: Instant,
}

impl Responder {
    pub fn new(expected: Psn) -> Self {
        Self { expected, ..Self::default() }
    }

    /// Whether the peer has been told that no receive is posted, and has not got through since.
    pub fn is_not_ready(&self) -> bool {
        matches!(self.sequence, Sequence::NotReady)
    }

    pub fn save_atomic(&mut self, psn: Psn, original: u64) {
        if self.atomics.len() == Limits::MOST_RD_ATOMIC.into() {
            self.atomics.pop_front();
        }
        self.atomics.push_back((psn, original));
    }
}

impl Qp {
    #[inline]
    pub(super) fn respond_to(&mut self, packet: &Packet<'_>, cx: &mut Cx<'_>) {
        if self.attr.state == QpState::Rtr && self.kind != QpType::Ud && !self.responder.established {
            self.responder.established = true;
            self.raise(EventKind::CommunicationEstablished, cx);
        }
        match packet.header.service {
            Service::Rc | Service::Xrc { .. } => self.respond_reliably(packet, cx),
            Service::Uc => self.respond_unreliably(packet, cx),
            Service::Ud { qkey, .. } if qkey == self.attr.qkey => self.respond_unreliably(packet, cx),
            Service::Ud { qkey, .. } => {
                cx.out.counters.qkey_violations += 1;
                tracing::info!(
                    "QP {} drops a datagram: its Q_Key is {qkey:#x}, not {:#x}",
                    self.qpn,
                    self.attr.qkey
                );
            }
        }
    }

    #[inline]
    fn respond_reliably(&mut self, packet: &Packet<'_>, cx: &mut Cx<'_>) {
        let psn = packet.header.psn;
        if packet.route.met_congestion() {
            self.notify_congestion(cx);
        }
        if self.responder.responses.is_closed() {
            return;
        }
        match psn.since(self.responder.expected) {
            0 => {}
            1.. => return self.on_early(psn, cx),
            _ => return self.on_duplicate(packet, cx),
        }
        self.responder.sequence = Sequence::InOrder;
        match self.execute(packet, cx) {
            Ok(psns) => self.responder.expected = psn + psns,
            Err(Refusal::NotReady) => {
                cx.out.counters.send_rnr_err += 1;
                self.responder.sequence = Sequence::NotReady;
                self.acknowledge_with(Syndrome::Rnr(self.attr.min_rnr_timer), psn, cx);
            }
            Err(Refusal::Fatal { nak, status, reason }) => {
                self.acknowledge_with(Syndrome::Nak(nak), psn, cx);
                self.fail_once_answered(nak, status, reason, cx);
            }
        }
        // Before the next request can change what a READ is to see.
        if matches!(packet.header.body, Body::ReadRequest(_)) {
            self.respond(cx);
        }
    }

    fn on_early(&mut self, psn: Psn, cx: &mut Cx<'_>) {
        cx.out.counters.out_of_seq_request += 1;
        match self.responder.sequence {
            Sequence::NotReady => {}
            // One NAK for each pass of the requester's: PSNs that go back mean that its retry was lost too.
            Sequence::Gap(first) if psn.since(first) > 0 => {}
            Sequence::Gap(_) | Sequence::InOrder => {
                self.responder.sequence = Sequence::Gap(psn);
                self.acknowledge_with(Syndrome::Nak(Nak::Sequence), self.responder.expected, cx);
            }
        }
    }

    /// Answers a request again, and changes nothing.
    fn on_duplicate(&mut self, packet: &Packet<'_>, cx: &mut Cx<'_>) {
        cx.out.counters.duplicate_request += 1;
        let Header { psn, body, ack_request, .. } = packet.header;
        let expected = self.responder.expected;
        match body {
            Body::ReadRequest(reth) => {
                let is_past = u64::from(self.attr.path_mtu.packets(reth.length))
                    <= psn.since(expected).unsigned_abs().into();
                if let (true, Ok(by)) = (is_past, self.may_read(packet)) {
                    self.replay_read(psn, reth, by, cx);
                }
            }
            Body::Atomic(..) => {
                if let Some(&(_, original)) = self.responder.atomics.iter().rfind(|(saved, _)| *saved == psn)
                {
                    self.answer(psn, Body::AtomicAck(self.aeth(Syndrome::Ack), original));
                }
            }
            Body::AtomicWrite(_) | Body::Flush(..) => self.answer_empty(psn),
            _ if ack_request => self.acknowledge_with(Syndrome::Ack, expected.previous(), cx),
            _ => {}
        }
    }

    /// UC and UD: what cannot be executed is dropped, with the rest of its message.
    fn respond_unreliably(&mut self, packet: &Packet<'_>, cx: &mut Cx<'_>) {
        let (Body::Send(position, _) | Body::Write(position, ..)) = packet.header.body else { return };
        let responder = &mut self.responder;
        let continues = packet.header.psn == responder.expected && responder.message != Message::None;
        responder.expected = packet.header.psn + 1;
        if position.starts() || !continues {
            responder.message = Message::None;
        }
        if matches!(position, Position::Middle | Position::Last) && !continues {
            cx.out.counters.out_of_seq_request += 1;
            return;
        }
        let Err(refusal) = self.execute(packet, cx) else { return };
        self.responder.message = Message::None;
        match refusal {
            Refusal::NotReady => cx.out.counters.out_of_buffer += 1,
            // Anyone can send a datagram that is too long, so only strict mode lets that fail the QP.
            Refusal::Fatal { nak, status, reason }
                if status == Status::LocalProtectionError
                    || status == Status::LocalLengthError && self.audit.is_some() =>
            {
                self.fail_responder(nak, status, &reason, cx);
            }
            Refusal::Fatal { reason, .. } => tracing::info!("QP {} drops a message: {reason}", self.qpn),
        }
    }

    fn notify_congestion(&mut self, cx: &mut Cx<'_>) {
        if cx.now >= self.responder.next_cnp {
            self.responder.next_cnp = cx.now + CNP_INTERVAL;
            cx.out.counters.cnp_sent += 1;
            let header = Header::new(Service::Rc, self.attr.dest_qpn, Psn::default(), Body::Cnp);
            cx.out.send_bytes(self.qpn, &self.route, &header, &[]);
        }
    }

    /// Reports the error through the receive in use, or as an event if there is none.
    pub(super) fn fail_responder(&mut self, nak: Nak, status: Status, reason: &str, cx: &mut Cx<'_>) {
        self.stop_responding(cx);
        if let Some((wqe, srq)) = self.responder.receive.take() {
            tracing::info!("QP {} receive {} fails with {status:?}: {reason}", self.qpn, wqe.wr_id);
            self.report_failed_receive(wqe, srq, status, cx);
        } else {
            tracing::info!("QP {} fails on a request from {}: {reason}", self.qpn, self.route.destination);
            self.raise(
                if nak == Nak::RemoteAccess { EventKind::QpAccessError } else { EventKind::QpRequestError },
                cx,
            );
        }
        self.fail(cx);
    }

    /// The receive in use, and then those of the QP's own queue. An SRQ keeps the rest of its own.
    pub(super) fn take_unfinished_receive(&mut self) -> Option<(RecvWqe, Option<Arc<Srq>>)> {
        self.responder.receive.take().or_else(|| match &mut self.receives {
            Receives::Own(queue) => Some((queue.pop(&mut self.responder.sges)?, None)),
            _ => None,
        })
    }

    pub(super) fn flush_receives(&mut self, cx: &mut Cx<'_>) {
        while let Some((wqe, srq)) = self.take_unfinished_receive() {
            tracing::info!("QP {} receive {} is flushed: the QP is in Error", self.qpn, wqe.wr_id);
            self.report_failed_receive(wqe, srq, Status::Flushed, cx);
        }
    }

    fn report_failed_receive(&self, wqe: RecvWqe, srq: Option<Arc<Srq>>, status: Status, cx: &mut Cx<'_>) {
        let completion = Completion::new(wqe.wr_id, status, CompletionKind::Receive, self.qpn, cx.now);
        cx.out.outcomes.push((self.qpn, Outcome::Received(Received { completion, solicited: false, srq })));
    }
}
