//! The responder takes the peer's requests in PSN order, has them executed, and decides what to answer.

mod executor;
mod receives;
mod responses;

use executor::{Executed, Executor, Filled, Refusal, Violated};
pub(super) use receives::{ReceiveSource, Receives};
use responses::Responses;

use super::reorder::Reorder;
use super::{Cx, Failed, Packet, QpContext, QpState, QpType};
use crate::wire::{Body, Header, Nak, Service, Syndrome};
use crate::{EventKind, Instant, Interval, Psn, Status};

/// The least time between two congestion notifications of one QP.
const CNP_INTERVAL: Interval = Interval::from_micros(50);

/// How long at most the ACK of a message that has asked for none waits for others to cover.
const ACK_DELAY: Interval = Interval::from_millis(2);
/// Such ACKs fall due on ticks this far apart, so that those of many QPs share a GSO send.
const ACK_TICK: Interval = Interval::from_millis(1);

/// What has become of the request with the expected PSN.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Expected {
    #[default]
    Awaited,
    /// It has had an RNR NAK.
    Refused,
    /// It is a FLUSH, whose memory is being written back.
    Persisting,
}

pub(super) struct Responder {
    /// The PSN of the next request, extended to 64 bits.
    psn: u64,
    /// The PSN of the latest SEND or WRITE packet that was executed.
    last_placed: u64,
    expected: Expected,
    /// Requests that have overtaken the expected one.
    reorder: Reorder,
    executor: Executor,
    responses: Responses,
    /// When the delayed ACK is due.
    ack_at: Option<Instant>,
    is_established: bool,
    next_cnp: Instant,
}

/// Requests.
impl Responder {
    pub fn new(receives: Receives) -> Self {
        let (psn, expected, reorder, responses, ack_at, is_established, next_cnp) = Default::default();
        Self {
            psn,
            last_placed: 0,
            expected,
            reorder,
            executor: Executor::new(receives),
            responses,
            ack_at,
            is_established,
            next_cnp,
        }
    }

    /// Begins a connection.
    pub fn start(&mut self, psn: Psn) {
        (self.psn, self.last_placed, self.is_established) = (psn.first(), psn.first() - 1, false);
        self.executor.start();
    }

    #[inline]
    pub fn receive(&mut self, packet: &Packet<'_>, qp: &QpContext, cx: &mut Cx<'_>) -> Result<(), Failed> {
        // The first packet that a connected QP gets in RTR raises Communication Established.
        if qp.attr.state == QpState::Rtr && qp.kind != QpType::Ud && !self.is_established {
            self.is_established = true;
            qp.raise(EventKind::CommunicationEstablished, cx);
        }
        match packet.header.service {
            Service::Rc | Service::Xrc { .. } => {
                if packet.route.met_congestion() {
                    self.notify_congestion(qp, cx);
                }
                self.check_psn(packet, qp, cx)?;
                self.take_early(qp, cx)
            }
            // A datagram must bring the QP's Q_Key, or is dropped in silence.
            Service::Ud { qkey, .. } if qkey != qp.attr.qkey => {
                cx.out.counters.qkey_violations += 1;
                tracing::info!(
                    "QP {} drops a datagram: its Q_Key is {qkey:#x}, not {:#x}",
                    qp.qpn,
                    qp.attr.qkey
                );
                Ok(())
            }
            Service::Uc | Service::Ud { .. } => self.execute_unreliably(packet, qp, cx),
        }
    }

    /// The PSN check: of all PSNs, the half before the expected one are duplicates, and the rest are early.
    #[inline]
    fn check_psn(&mut self, packet: &Packet<'_>, qp: &QpContext, cx: &mut Cx<'_>) -> Result<(), Failed> {
        let psn = packet.header.psn.extend(self.psn);
        match self.expected {
            _ if self.responses.is_closed() => {}
            _ if psn < self.psn => return self.on_duplicate(psn, packet, qp, cx),
            Expected::Persisting if psn == self.psn => {}
            _ if psn == self.psn => return self.execute(packet, qp, cx),
            // After an RNR NAK, later requests are dropped with no NAK of their own.
            Expected::Refused => cx.out.counters.out_of_seq_request += 1,
            Expected::Awaited | Expected::Persisting => {
                cx.out.counters.out_of_seq_request += u64::from(self.expected == Expected::Awaited);
                self.reorder.keep(psn, self.psn, packet, cx);
            }
        }
        Ok(())
    }

    /// Executes the early requests whose turn has come.
    #[inline]
    fn take_early(&mut self, qp: &QpContext, cx: &mut Cx<'_>) -> Result<(), Failed> {
        while self.reorder.has_gap()
            && let Some(early) = self.reorder.next(self.psn, cx)
        {
            // A probe for the end of a READ is covered by the READ itself.
            if early.packet().header.psn == self.expected_psn() {
                self.check_psn(&early.packet(), qp, cx)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn execute(&mut self, packet: &Packet<'_>, qp: &QpContext, cx: &mut Cx<'_>) -> Result<(), Failed> {
        let psn = packet.header.psn;
        self.expected = Expected::Awaited;
        let executed = match self.executor.execute(packet, qp, cx) {
            Ok(executed) => executed,
            Err(refusal) => return self.refuse(refusal, qp, cx),
        };
        let msn = self.executor.msn();
        // Any answer covers the messages before it.
        let ack_at = self.ack_at.take();
        if let Executed::Placed(_) = executed {
            self.last_placed = self.psn;
        }
        match executed {
            // A request that asks for an ACK gets one, and its receive completes only behind that.
            Executed::Placed(filled)
                if packet.header.ack_request || filled.is_some() && !self.may_delay(cx) =>
            {
                if let Some(finished) = filled.and_then(|it| self.executor.finish_receive(it, packet, qp, cx))
                {
                    self.responses.hold(finished);
                }
                self.responses.acknowledge(psn, Syndrome::Ack, msn, cx);
            }
            // The responder may acknowledge any other message when it likes.
            Executed::Placed(filled) => {
                filled.into_iter().for_each(|filled| self.complete_receive(filled, packet, qp, cx));
                let due = || (cx.now + ACK_DELAY).round_down(ACK_TICK);
                self.ack_at = ack_at.or_else(|| (!self.executor.is_in_message()).then(due));
            }
            // A READ takes one PSN for each response, and must not see what a later request changes.
            Executed::Read(reth, by) => {
                self.responses.read(psn, reth, by, msn);
                self.psn += u64::from(qp.attr.path_mtu.packets(reth.length));
                return self.respond(qp, cx).map(drop);
            }
            Executed::Atomic(original) => self.responses.atomic(psn, original, msn),
            Executed::Empty => self.responses.empty(psn, msn),
            // Requests behind a FLUSH wait for it.
            Executed::Persist(persist) => {
                (self.expected, self.ack_at) = (Expected::Persisting, ack_at);
                cx.out.persists.push(*persist);
                return Ok(());
            }
        }
        self.psn += 1;
        Ok(())
    }

    #[inline]
    fn complete_receive(&mut self, filled: Filled, packet: &Packet<'_>, qp: &QpContext, cx: &mut Cx<'_>) {
        if let Some(finished) = self.executor.finish_receive(filled, packet, qp, cx) {
            cx.out.complete(finished);
        }
    }

    /// A receive must not overtake those that wait for their ACKs.
    #[inline]
    fn may_delay(&self, cx: &Cx<'_>) -> bool {
        cx.out.delays_acks && !self.responses.holds_receives()
    }

    #[cold]
    fn refuse(&mut self, refusal: Refusal, qp: &QpContext, cx: &mut Cx<'_>) -> Result<(), Failed> {
        let (psn, msn) = (self.expected_psn(), self.executor.msn());
        (self.reorder, self.ack_at) = Default::default();
        match refusal {
            // With no receive posted, the answer is an RNR NAK with the QP's timer, and nothing changes.
            Refusal::NotReady => {
                cx.out.counters.send_rnr_err += 1;
                self.expected = Expected::Refused;
                self.responses.acknowledge(psn, Syndrome::Rnr(qp.attr.min_rnr_timer), msn, cx);
                Ok(())
            }
            // Any other NAK is fatal, once the requests before it have had their answers.
            Refusal::Fatal(violated) => {
                self.responses.acknowledge(psn, Syndrome::Nak(violated.nak), msn, cx);
                self.responses.fail_when_sent(violated);
                self.respond(qp, cx).map(drop)
            }
        }
    }

    /// The memory of the FLUSH at `psn` has been written back, or could not be.
    pub fn persisted(
        &mut self,
        psn: Psn,
        is_done: bool,
        qp: &QpContext,
        cx: &mut Cx<'_>,
    ) -> Result<(), Failed> {
        if (self.expected, self.expected_psn()) != (Expected::Persisting, psn) {
            return Ok(());
        }
        self.expected = Expected::Awaited;
        if !is_done {
            return self.refuse(Refusal::access("the memory of a FLUSH cannot be written back"), qp, cx);
        }
        self.responses.empty(psn, self.executor.msn());
        self.psn += 1;
        self.reorder.restart(cx.now);
        self.take_early(qp, cx)
    }

    /// A duplicate is answered again and changes nothing. Only a READ is executed again.
    fn on_duplicate(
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
            // It must ask for no PSN that is new.
            Body::ReadRequest(reth)
                if place + u64::from(qp.attr.path_mtu.packets(reth.length)) <= self.psn =>
            {
                if let Ok(by) = self.executor.may_read(packet, qp) {
                    self.responses.read_again(psn, reth, by, msn, qp.attr.path_mtu);
                    self.respond(qp, cx)?;
                }
            }
            Body::ReadRequest(_) => {}
            // An atomic gets its saved result, or no answer.
            Body::Atomic(..) => self
                .executor
                .saved_atomic(psn)
                .into_iter()
                .for_each(|old| self.responses.atomic(psn, old, msn)),
            Body::AtomicWrite(_) | Body::Flush(..) => self.responses.empty(psn, msn),
            // An ACK never carries the PSN of a request that has a response of its own: kernel rxe
            // would complete that request, a READ too, with no data.
            _ if ack_request && place <= self.last_placed => {
                self.responses.acknowledge(Psn::new(self.last_placed as u32), Syndrome::Ack, msn, cx)
            }
            _ => {}
        }
        Ok(())
    }

    /// UC and UD: nothing is answered, and what cannot be executed is dropped with the rest of its message.
    fn execute_unreliably(
        &mut self,
        packet: &Packet<'_>,
        qp: &QpContext,
        cx: &mut Cx<'_>,
    ) -> Result<(), Failed> {
        let (Body::Send(position, _) | Body::Write(position, ..)) = packet.header.body else { return Ok(()) };
        let continues = packet.header.psn == self.expected_psn() && self.executor.is_in_message();
        self.psn = packet.header.psn.first() + 1;
        // A First or Only packet starts a new message, whatever its PSN. Any other must be the next of the old one.
        if position.starts() || !continues {
            self.executor.drop_message();
        }
        if !(position.starts() || continues) {
            cx.out.counters.out_of_seq_request += 1;
            return Ok(());
        }
        match self.executor.execute(packet, qp, cx) {
            Ok(Executed::Placed(Some(filled))) => self.complete_receive(filled, packet, qp, cx),
            Ok(_) => {}
            Err(refusal) => {
                self.executor.drop_message();
                let Refusal::Fatal(violated) = refusal else {
                    cx.out.counters.out_of_buffer += 1;
                    return Ok(());
                };
                // Anyone can send a datagram that is too long, so only strict mode lets that fail the QP.
                if violated.status == Status::LocalProtectionError
                    || violated.status == Status::LocalLengthError && qp.is_strict
                {
                    return Err(self.report(&violated, qp, cx));
                }
                tracing::info!("QP {} drops a message: {}", qp.qpn, violated.reason);
            }
        }
        Ok(())
    }

    /// RoCEv2 congestion management: a packet that a switch has marked is answered with a CNP.
    fn notify_congestion(&mut self, qp: &QpContext, cx: &mut Cx<'_>) {
        if cx.now >= self.next_cnp {
            self.next_cnp = cx.now + CNP_INTERVAL;
            cx.out.counters.cnp_sent += 1;
            let header = Header::new(Service::Rc, qp.attr.dest_qpn, Psn::default(), Body::Cnp);
            cx.out.send_bytes(cx.wire, qp.qpn, &qp.route, &header, &[]);
        }
    }
}

/// Answers and timers.
impl Responder {
    #[inline]
    pub fn owes_response(&self) -> bool {
        !self.responses.is_empty()
    }

    /// Sends a burst of answers, and counts the packets.
    #[inline]
    pub fn respond(&mut self, qp: &QpContext, cx: &mut Cx<'_>) -> Result<u32, Failed> {
        self.responses.send(qp, cx).map_err(|violated| self.report(&violated, qp, cx))
    }

    #[inline]
    pub fn deadline(&self) -> Instant {
        self.gap_deadline().min(self.ack_at.unwrap_or(Instant::NEVER))
    }

    #[inline]
    fn gap_deadline(&self) -> Instant {
        if self.expected == Expected::Persisting { Instant::NEVER } else { self.reorder.deadline() }
    }

    /// Queues the delayed ACK, if it is due by `until`.
    pub fn end_ack_delay(&mut self, until: Instant, cx: &mut Cx<'_>) {
        if self.ack_at.take_if(|at| *at <= until).is_some() {
            self.responses.acknowledge(
                self.expected_psn().previous(),
                Syndrome::Ack,
                self.executor.msn(),
                cx,
            );
        }
    }

    pub fn expire(&mut self, until: Instant, cx: &mut Cx<'_>) {
        self.end_ack_delay(until, cx);
        // A gap in the PSNs gets one sequence error NAK, which names the expected PSN.
        if self.gap_deadline() <= until && self.reorder.expire(until, cx) && !self.responses.is_closed() {
            self.responses.acknowledge(
                self.expected_psn(),
                Syndrome::Nak(Nak::Sequence),
                self.executor.msn(),
                cx,
            );
        }
    }

    /// An error is reported through the receive in use, or as an asynchronous event if there is none.
    #[cold]
    fn report(
        &mut self,
        Violated { nak, status, reason }: &Violated,
        qp: &QpContext,
        cx: &mut Cx<'_>,
    ) -> Failed {
        self.stop(qp, cx);
        if let Some(finished) = self.receives_mut().fail_current(*status, qp.qpn, cx.now) {
            tracing::info!(
                "QP {} receive {} fails with {status:?}: {reason}",
                qp.qpn,
                finished.completion.wr_id
            );
            cx.out.complete(finished);
        } else {
            tracing::info!("QP {} fails on a request from {}: {reason}", qp.qpn, qp.route.destination);
            qp.raise(
                if *nak == Nak::RemoteAccess { EventKind::QpAccessError } else { EventKind::QpRequestError },
                cx,
            );
        }
        Failed
    }

    /// Sends the answers that are owed, apart from the rest of any READ, and executes no more.
    pub fn stop(&mut self, qp: &QpContext, cx: &mut Cx<'_>) {
        self.end_ack_delay(Instant::NEVER, cx);
        self.responses.send_last(qp, cx);
        (self.reorder, self.expected) = Default::default();
    }

    pub fn expected_psn(&self) -> Psn {
        Psn::new(self.psn as u32)
    }

    /// Whether the peer has been told that no receive is posted, and has not got through since.
    pub fn is_not_ready(&self) -> bool {
        self.expected == Expected::Refused
    }

    #[inline]
    pub fn receives(&self) -> &Receives {
        &self.executor.receives
    }

    #[inline]
    pub fn receives_mut(&mut self) -> &mut Receives {
        &mut self.executor.receives
    }
}
