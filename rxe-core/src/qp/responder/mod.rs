//! The responder takes the peer's requests in PSN order, has them executed, and decides what to answer.

mod acks;
mod duplicate_acks;
mod executor;
mod gaps;
mod reassembly;
mod receives;
mod responses;
mod stalls;

use std::ops::Range;

use acks::PingPong;
use duplicate_acks::DuplicateAcks;
use executor::{Executed, Executor, Filled, Refusal, Violated};
use reassembly::Reassembly;
pub(super) use receives::{ReceiveSource, Receives};
use responses::Responses;

use super::reorder::Reorder;
use super::{Cx, Failed, Packet, QpContext, QpState, QpType, SocketState};
use crate::wire::{Body, Header, Nak, Service, Syndrome};
use crate::worst_case::Delay;
use crate::{EventKind, Instant, Interval, Psn, Status};

/// The least time between two congestion notifications of one QP.
const CNP_INTERVAL: Interval = Interval::from_micros(50);

/// The state of the request with the expected PSN.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Expected {
    #[default]
    Awaited,
    /// The request got an RNR NAK.
    Refused,
    /// The request is a FLUSH whose memory is being written back.
    Persisting,
}

pub(super) struct Responder {
    /// The PSN of the next request, extended to 64 bits.
    psn: u64,
    /// The PSN of the latest SEND or WRITE packet that was executed.
    last_placed: u64,
    duplicate_acks: DuplicateAcks,
    expected: Expected,
    /// Requests that have overtaken the expected one. `reorder` buffers them for a go-back-N peer, and
    /// `reassembly` for a peer that resends selectively.
    reorder: Reorder,
    reassembly: Option<Box<Reassembly>>,
    /// The end of the [`gaps::QUIET_TIME`] after the QP's previous connection.
    selective_from: Instant,
    /// The latest hole that was reported, kept until one of its requests arrives twice.
    reported: Option<Range<u64>>,
    /// True if a SEND or WRITE has arrived twice since the last ACK.
    has_had_duplicate: bool,
    /// The end PSN of the latest READ if that was a duplicate, `u64::MAX` after a new READ, and zero before
    /// any.
    repeated_until: u64,
    /// The state of the socket when the latest packet was read.
    socket: SocketState,
    executor: Executor,
    responses: Responses,
    /// When the delayed ACK is due.
    ack_at: Option<Instant>,
    ping_pong: PingPong,
    is_established: bool,
    next_cnp: Instant,
    next_wait_report: Instant,
}

/// Requests.
impl Responder {
    pub fn new(receives: Receives) -> Self {
        Self {
            psn: Psn::default().first(),
            last_placed: 0,
            duplicate_acks: DuplicateAcks::default(),
            expected: Expected::Awaited,
            reorder: Reorder::default(),
            reassembly: None,
            selective_from: Instant::default(),
            reported: None,
            has_had_duplicate: false,
            repeated_until: 0,
            socket: SocketState::default(),
            executor: Executor::new(receives),
            responses: Responses::default(),
            ack_at: None,
            ping_pong: PingPong::default(),
            is_established: false,
            next_cnp: Instant::default(),
            next_wait_report: Instant::default(),
        }
    }

    /// Begins a connection.
    pub fn start(&mut self, psn: Psn) {
        (self.psn, self.last_placed, self.is_established) = (psn.first(), psn.first() - 1, false);
        (self.reported, self.repeated_until, self.ping_pong) = (None, 0, PingPong::default());
        self.duplicate_acks = DuplicateAcks::default();
        self.executor.start();
    }

    /// The program has posted a send.
    #[inline]
    pub fn note_post(&mut self) {
        self.ping_pong.posted();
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
                self.socket = packet.socket;
                self.check_psn(packet, qp, cx)?;
                let has_gap = self.reorder.has_gap() || self.reassembly.is_some();
                if has_gap { self.take_early(packet.header.ack_request, qp, cx) } else { Ok(()) }
            }
            // A datagram with the wrong Q_Key is silently dropped.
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
                self.keep(psn, packet, qp, cx);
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
        match executed {
            Executed::Placed(filled) => {
                (self.last_placed, self.psn) = (self.psn, self.psn + 1);
                self.duplicate_acks = DuplicateAcks::Prompt;
                if cx.out.worst_case.is_some() {
                    self.stall_for_late_writes(cx);
                }
                self.answer_placed(filled, ack_at, packet, qp, cx);
                return Ok(());
            }
            // A READ takes one PSN for each response, and must not see what a later request changes.
            Executed::Read(reth, by) => {
                self.report_wait(qp, cx);
                if cx.out.worst_case.is_some() {
                    stalls::land_late_writes(cx);
                    self.stall(Delay::ReadResponse, cx);
                }
                self.responses.read(psn, reth, by, msn);
                let packets = qp.attr.path_mtu.packets(reth.length);
                self.duplicate_acks.note_read(packets);
                (self.psn, self.repeated_until) = (self.psn + u64::from(packets), u64::MAX);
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

    /// Acknowledges a SEND or WRITE packet that has been placed, now or later. `ack_at` is when the delayed
    /// ACK of earlier packets was due.
    #[inline]
    fn answer_placed(
        &mut self,
        filled: Option<Filled>,
        ack_at: Option<Instant>,
        packet: &Packet<'_>,
        qp: &QpContext,
        cx: &mut Cx<'_>,
    ) {
        if filled.is_some() {
            self.ping_pong.received();
        }
        // A request that asks for an ACK gets one, and its receive completes only after that is sent.
        if packet.header.ack_request || filled.is_some() && !self.may_delay(cx) {
            if let Some(finished) = filled.and_then(|it| self.executor.finish_receive(it, packet, qp, cx)) {
                if self.may_overtake() { cx.out.complete(finished) } else { self.responses.hold(finished) }
            }
            return self.acknowledge(qp, cx);
        }
        // The responder may delay the ACK of any other message.
        if let Some(filled) = filled {
            self.complete_receive(filled, packet, qp, cx);
        }
        self.ack_at =
            ack_at.or_else(|| (!self.executor.is_in_message()).then(|| Self::delayed_ack_time(cx.now)));
    }

    #[inline]
    fn complete_receive(&mut self, filled: Filled, packet: &Packet<'_>, qp: &QpContext, cx: &mut Cx<'_>) {
        if let Some(finished) = self.executor.finish_receive(filled, packet, qp, cx) {
            cx.out.complete(finished);
        }
    }

    #[cold]
    fn refuse(&mut self, refusal: Refusal, qp: &QpContext, cx: &mut Cx<'_>) -> Result<(), Failed> {
        let (psn, msn) = (self.expected_psn(), self.executor.msn());
        (self.reorder, self.reassembly, self.ack_at) = (Reorder::default(), None, None);
        match refusal {
            // With no receive posted, the answer is an RNR NAK with the QP's timer, and nothing changes.
            Refusal::NotReady => {
                cx.out.counters.send_rnr_err += 1;
                self.expected = Expected::Refused;
                self.responses.acknowledge(psn, Syndrome::Rnr(qp.attr.min_rnr_timer), msn, None, cx);
                Ok(())
            }
            // Any other NAK is fatal, once the requests before it have had their answers.
            Refusal::Fatal(violated) => {
                self.responses.acknowledge(psn, Syndrome::Nak(violated.nak), msn, None, cx);
                self.responses.fail_when_sent(violated);
                self.respond(qp, cx).map(drop)
            }
        }
    }

    /// Resumes after the memory of the FLUSH at `psn` has been written back, or has failed to be.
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
        if let Some(reassembly) = &mut self.reassembly {
            reassembly.restart(cx.now);
        }
        self.take_early(true, qp, cx)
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
            Ok(_) if cx.out.worst_case.is_some() => self.stall_for_late_writes(cx),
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
                    return Err(self.fail(&violated, qp, cx));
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
        self.responses.are_due()
    }

    /// Sends a burst of answers, and returns the number of packets.
    #[inline]
    pub fn respond(&mut self, qp: &QpContext, cx: &mut Cx<'_>) -> Result<u32, Failed> {
        self.responses.send(qp, cx).map_err(|violated| self.fail(&violated, qp, cx))
    }

    #[inline]
    pub fn deadline(&self) -> Instant {
        self.gap_deadline().min(self.ack_at.unwrap_or(Instant::NEVER)).min(self.responses.deadline())
    }

    pub fn expire(&mut self, until: Instant, qp: &QpContext, cx: &mut Cx<'_>) {
        self.end_ack_delay(until, qp, cx);
        self.expire_gap(until, qp, cx);
        let was_stalled = self.responses.is_stalled();
        self.responses.expire(until);
        if was_stalled && !self.responses.is_stalled() {
            stalls::land_late_writes(cx);
        }
    }

    /// An error is reported through the receive in use, or as an asynchronous event if there is none.
    #[cold]
    fn fail(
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

    /// Sends the pending answers, except the rest of any READ, and drops buffered requests.
    pub fn stop(&mut self, qp: &QpContext, cx: &mut Cx<'_>) {
        self.end_ack_delay(Instant::NEVER, qp, cx);
        stalls::land_late_writes(cx);
        self.responses.send_last(qp, cx);
        (self.reorder, self.reassembly, self.expected) = (Reorder::default(), None, Expected::Awaited);
        if !qp.route.destination.is_unspecified() {
            self.selective_from = cx.now + gaps::QUIET_TIME;
        }
    }

    pub fn expected_psn(&self) -> Psn {
        Psn::new(self.psn as u32)
    }

    /// Returns true if the expected request got an RNR NAK and has not been executed since.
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
