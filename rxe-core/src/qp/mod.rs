//! A queue pair. Its three pipelines are the [`requester`], which sends requests, the [`completer`], which
//! processes their answers, and the [`responder`], which executes the peer's requests. [`Qp`] only dispatches
//! each post, packet, turn and deadline to the right one.

mod completer;
mod context;
mod early;
mod flush_log;
mod inspect;
mod own_multicast;
mod parts;
mod read_pieces;
mod reorder;
mod reporter;
mod request;
mod requester;
mod responder;
mod transition;

use std::iter::from_fn;
use std::ops::Range;
use std::sync::Arc;

use completer::{Completer, Next, Probe, Requests};
pub(crate) use context::Cx;
use context::Failed;
pub use context::{Packet, SocketState};
use flush_log::{FlushLog, Flushed};
use own_multicast::OwnMulticast;
pub use parts::QpParts;
use reporter::Reporter;
use requester::{Requester, Turn};
use responder::{ReceiveSource, Responder};

use crate::outbox::Outcome;
use crate::peer::{Class, Demand, Grant, Load, Size};
use crate::qp_attr::{QpAttr, QpCapacity, QpChange, QpState, QpType};
use crate::qp_context::QpContext;
use crate::queue::{Finished, Published, SendQueue};
pub(crate) use crate::route::PortView;
use crate::strict::Misuse;
use crate::wire::{Body, Service};
use crate::worst_case::{Delay, WorstCase};
use crate::{
    Cq, Error, EventKind, Instant, Limits, Lkey, Ping, Psn, RecvWr, Result, Route, SendWr, Sge, Srq, Status,
    ensure,
};

pub(crate) struct Qp {
    context: QpContext,
    sq: SendQueue,
    requester: Requester,
    /// These two are boxed, since a QP is built on the caller's stack, which may be only 32 KiB.
    completer: Box<Completer>,
    responder: Box<Responder>,
    reporter: Reporter,
    flush_log: FlushLog,
    /// Only a QP that blocks the loopback of its own multicast has this.
    own_multicast: Option<Box<OwnMulticast>>,
}

/// Posts.
impl Qp {
    /// Checks a request as if `ahead` others were posted before it.
    #[inline]
    pub fn check_send(&mut self, wr: &SendWr<'_>, ahead: u32, limits: &Limits) -> Result<()> {
        self.sq.prepare(wr, ahead, &self.context, limits)
    }

    #[inline]
    pub fn post_send(&mut self, wr: SendWr<'_>, limits: &Limits) -> Result<()> {
        self.responder.note_post();
        if let Some(own) = &mut self.own_multicast {
            own.note(&wr.target);
        }
        self.sq.post(wr, &self.context, limits)
    }

    #[inline]
    pub fn post_recv(&mut self, wr: RecvWr<'_>) -> Result<()> {
        let qpn = self.context.qpn;
        ensure!(self.state() != QpState::Reset, EINVAL, "QP {qpn} is in Reset, and receives need Init");
        match &mut self.responder.receives_mut().source {
            ReceiveSource::Own(queue) => queue.push(wr),
            _ => Err(Error::new(
                libc::EINVAL,
                format!("QP {qpn} has no receive queue of its own; post to the SRQ"),
            )),
        }
    }

    /// With `--worst-case`, may delay the start of the request just posted, and so of any that follow it.
    #[cold]
    pub fn hold_newest(&mut self, worst_case: &mut WorstCase) {
        let Range { start, end } = self.sq.numbers();
        let is_next = end - start == 1 || self.requester.has_begun(end - 2);
        if is_next
            && self.state() == QpState::Rts
            && let Some(time) = worst_case.delay(Delay::Request)
        {
            self.sq.hold(time);
        }
    }

    /// Returns true if a message could arrive now and would find no receive.
    pub fn lacks_receives(&self) -> bool {
        matches!(self.state(), QpState::Rtr | QpState::Rts)
            && matches!(&self.responder.receives().source, ReceiveSource::Own(queue) if queue.len() == 0)
    }

    #[inline]
    pub fn may_gather(&self) -> bool {
        self.requester.may_gather(&self.context, &self.sq)
    }

    /// Makes the newest request fail once the earlier ones have completed, which also fails the QP.
    pub fn fail_newest(&mut self, cx: &mut Cx<'_>) {
        if matches!(self.state(), QpState::Rts | QpState::Sqd) {
            let newest = self.sq.numbers().end.saturating_sub(1);
            self.sq.fail(
                newest,
                Status::LocalQpOperationError,
                self.context.qpn,
                &"the fault fail-qp was injected",
            );
            self.complete(cx, Completer::retire);
        }
    }
}

/// Packets.
impl Qp {
    #[inline]
    pub fn receive(&mut self, packet: &Packet<'_>, cx: &mut Cx<'_>) {
        let qpn = self.context.qpn;
        if self.own_multicast.as_ref().is_some_and(|own| own.includes(packet, qpn)) {
            return;
        }
        if let Err(reason) = self.admit(packet) {
            cx.out.counters.stray_pkts += 1;
            crate::history::of::packet_ignored(qpn, &packet.header, cx.now);
            return tracing::debug!("QP {qpn} drops a packet from {}: {reason}", packet.route.source);
        }
        crate::history::of::packet_received(qpn, &packet.header, cx.now);
        cx.out.counters.rcvd_pkts += 1;
        cx.out.counters.totals.rcvd_bytes += packet.len as u64;
        tracing::trace!("QP {qpn} gets {:?} with {} bytes", packet.header, packet.payload.len());
        match packet.header.body {
            Body::Cnp => {
                cx.out.counters.cnp_handled += 1;
                cx.path.with_peer(|peer| peer.marked(Load::Requests));
                self.responder.on_cnp(&self.context, cx);
            }
            body if body.is_response() => {
                self.complete(cx, |completer, requests, cx| completer.receive(packet, requests, cx))
            }
            _ => {
                self.requester.end_burst();
                self.respond(cx, |responder, qp, cx| responder.receive(packet, qp, cx));
            }
        }
    }

    #[inline]
    fn admit(&self, Packet { header, route, .. }: &Packet<'_>) -> Result<(), &'static str> {
        let kind = self.context.kind;
        let fits = match (kind, header.service) {
            _ if header.body == Body::Cnp => kind.is_reliable(),
            (QpType::Rc, Service::Rc) | (QpType::Uc, Service::Uc) | (QpType::Ud, Service::Ud { .. }) => true,
            (QpType::XrcSend, Service::Xrc { .. }) => header.body.is_response(),
            (QpType::XrcRecv, Service::Xrc { .. }) => !header.body.is_response(),
            _ => false,
        };
        match self.state() {
            QpState::Reset | QpState::Init | QpState::Error => Err("it is not ready to receive"),
            _ if !fits => Err("the packet is for another type of QP"),
            _ if kind != QpType::Ud && route.source != self.context.route.destination => {
                Err("that is not its peer")
            }
            _ => Ok(()),
        }
    }

    pub fn persisted(&mut self, psn: Psn, is_done: bool, cx: &mut Cx<'_>) {
        self.respond(cx, |responder, qp, cx| responder.persisted(psn, is_done, qp, cx));
    }

    /// The kernel has refused a packet as too large for its path. No retry would help.
    pub fn on_oversized(&mut self, cx: &mut Cx<'_>) {
        cx.out.counters.send_err += 1;
        let (qpn, mtu) = (self.context.qpn, self.context.attr.path_mtu.bytes());
        tracing::warn!("the route of QP {qpn} cannot carry its path MTU of {mtu}; use a smaller one");
        if self.context.kind.is_reliable() && self.is_under_way() {
            let reason = "a packet is too large for its route";
            self.complete(cx, |completer, requests, cx| {
                completer.fail_oldest(Status::LocalLengthError, &reason, requests, cx)
            });
        } else if self.context.kind.is_reliable() {
            self.fail_fatally(cx);
        }
    }

    /// Calls `work` on the completer, and then passes its progress to the requester.
    #[inline]
    fn complete(
        &mut self,
        cx: &mut Cx<'_>,
        work: impl FnOnce(&mut Completer, &mut Requests<'_>, &mut Cx<'_>) -> Result<(), Failed>,
    ) {
        let mut requests = Requests { qp: &self.context, sq: &mut self.sq, requester: &self.requester };
        if work(&mut self.completer, &mut requests, cx).is_err() {
            return self.fail_send_queue(cx);
        }
        self.requester.follow(self.completer.progress(cx), &self.sq);
    }

    /// Calls `work` on the responder, and fails the QP if it returns an error.
    #[inline]
    fn respond<R: Default>(
        &mut self,
        cx: &mut Cx<'_>,
        work: impl FnOnce(&mut Responder, &QpContext, &mut Cx<'_>) -> Result<R, Failed>,
    ) -> R {
        work(&mut self.responder, &self.context, cx).unwrap_or_else(|Failed| {
            self.fail(cx);
            R::default()
        })
    }
}

/// What a QP waits for.
pub(crate) struct Wants {
    /// True if the QP has answers to send or local requests to carry out, which no window holds back.
    pub service: bool,
    pub turn: Option<Class>,
    pub deadline: Instant,
}

/// Turns and deadlines.
impl Qp {
    /// Finishes a batch of posts, packets or other calls, and returns what the QP now waits for.
    #[inline]
    pub fn settle(&mut self, cx: &mut Cx<'_>) -> Wants {
        self.end_batch(cx);
        if self.has_failed() {
            self.flush(cx);
        } else if self.context.attr.draining && !self.is_under_way() {
            self.context.attr.draining = false;
            if self.context.attr.notify_drained {
                self.context.raise(EventKind::SendQueueDrained, cx);
            }
        }
        let turn = self.class();
        if turn.is_some() {
            self.wait_for_turn(cx.now);
        }
        let deadline =
            self.completer.deadline().min(self.responder.deadline()).min(self.sq.held_until(cx.now));
        Wants { service: self.needs_service(), turn, deadline }
    }

    /// Frees the window space of the requests that this batch has answered.
    #[inline]
    pub fn end_batch(&mut self, cx: &mut Cx<'_>) {
        self.completer.end_batch(&self.requester, &self.context, cx);
    }

    #[inline]
    pub fn wait_for_turn(&mut self, now: Instant) {
        if self.context.kind.is_reliable() {
            self.completer.wait_for_turn(now, &self.context);
        }
    }

    #[inline]
    pub fn needs_service(&self) -> bool {
        self.responder.owes_response() || self.has_local_request() && self.completer.is_open()
    }

    #[inline]
    fn has_local_request(&self) -> bool {
        self.sq.has_had_local_requests()
            && self.requester.ready(&self.context, &self.sq).is_some_and(|wqe| wqe.operation.is_local())
    }

    /// Returns the class in which the QP wants a turn, if it wants one.
    #[inline]
    pub fn class(&self) -> Option<Class> {
        if !self.completer.is_open() {
            return self.completer.retry_class();
        }
        let wqe = self.requester.ready(&self.context, &self.sq).filter(|wqe| !wqe.operation.is_local())?;
        Some(Class::of(wqe.load(), self.requester.demand(wqe, &self.sq)))
    }

    #[inline]
    pub fn demand(&self) -> Demand {
        let (mtu, next) = (self.context.attr.path_mtu, self.requester.ready(&self.context, &self.sq));
        match next.filter(|_| self.completer.is_open()) {
            Some(wqe) => Demand { size: self.requester.demand(wqe, &self.sq), packet: wqe.packet, mtu },
            None => {
                let packet = self.sq.oldest().map_or(Size::LEAST, |wqe| wqe.packet);
                Demand { size: packet, packet, mtu }
            }
        }
    }

    /// Sends answers and carries out local requests, which need no turn. Returns the number of steps.
    #[inline]
    pub fn serve(&mut self, cx: &mut Cx<'_>) -> u32 {
        let mut steps = self.respond(cx, Responder::respond);
        if self.has_local_request() {
            steps += self.requester.send(Turn::LOCAL, &self.context, &mut self.sq, cx).steps;
            self.complete(cx, Completer::retire);
        }
        steps
    }

    /// Uses a turn. Returns the number of steps, and whether the QP used the whole turn.
    #[inline]
    pub fn send(&mut self, grant: &Grant, cx: &mut Cx<'_>) -> (u32, bool) {
        let Self { context: qp, sq, requester, completer, .. } = self;
        let sent = match completer.next() {
            Next::Requests => requester.send(Turn::new(grant, qp, sq, cx), qp, sq, cx),
            Next::RnrRetry => requester.send(Turn::ONE_PACKET, qp, sq, cx),
            Next::Probe(probe) => {
                cx.out.counters.loss_probes += u64::from(probe != Probe::Retry);
                requester.repeat(completer.psn_of(probe, sq), qp, sq, cx)
            }
        };
        if qp.kind.is_reliable() {
            completer.sent(&sent, grant, qp, cx);
        } else {
            completer.sent_unreliably(requester.unsent());
        }
        // A new reliable request completes only when it is answered, so there is usually nothing to retire.
        if !qp.kind.is_reliable() || sent.is_repeat || sq.has_had_local_requests() || sq.has_failures() {
            self.complete(cx, Completer::retire);
        }
        (sent.steps, !sent.size.is_below(grant.turn))
    }

    /// Sends the delayed ACK now, if there is one.
    pub fn send_delayed_ack(&mut self, cx: &mut Cx<'_>) {
        self.responder.end_ack_delay(Instant::NEVER, &self.context, cx);
        self.respond(cx, Responder::respond);
    }

    /// Releases the QP's flights before it moves to another path, whose window does not count them.
    pub fn leave_path(&mut self, cx: &mut Cx<'_>) {
        self.completer.stop(cx);
    }

    /// Handles every deadline up to `until`.
    pub fn expire(&mut self, until: Instant, cx: &mut Cx<'_>) {
        self.sq.end_hold(until);
        self.responder.expire(until, &self.context, cx);
        self.complete(cx, |completer, requests, cx| completer.expire(until, requests, cx));
    }
}

/// States.
impl Qp {
    #[inline]
    pub fn context(&self) -> &QpContext {
        &self.context
    }

    #[inline]
    fn state(&self) -> QpState {
        self.context.attr.state
    }

    /// Returns true in the states that flush posted requests.
    #[inline]
    pub fn has_failed(&self) -> bool {
        matches!(self.state(), QpState::Sqe | QpState::Error)
    }

    fn is_under_way(&self) -> bool {
        self.requester.has_begun(self.sq.numbers().start)
    }

    /// Returns the attributes, with the current PSNs.
    pub fn query(&self) -> QpAttr {
        QpAttr {
            sq_psn: self.requester.next_new_psn(),
            rq_psn: self.responder.expected_psn(),
            ..self.context.attr
        }
    }

    /// Applies a change of state or attributes. On an error nothing has changed.
    pub fn modify(
        &mut self,
        change: &QpChange,
        port: PortView<'_>,
        limits: &Limits,
        cx: &mut Cx<'_>,
    ) -> Result<()> {
        let (from, to) = (self.state(), change.state.unwrap_or(self.state()));
        transition::apply(change, port, limits, &mut self.context)?;
        crate::history::of::move_by_program(self.context.qpn, from, to);
        match (from, to) {
            (_, QpState::Error) => self.fail(cx),
            (_, QpState::Reset) => self.reset(cx),
            (QpState::Init, QpState::Rtr) => {
                self.responder.start(self.context.attr.rq_psn);
                cx.out.counters.totals.connections += u64::from(self.context.kind != QpType::Ud);
                cx.out.outcomes.push((self.context.qpn, Outcome::Connected));
            }
            (QpState::Rtr, QpState::Rts) => self.start_send_queue(self.context.attr.sq_psn.first()),
            _ => {}
        }
        self.context.attr.state = to;
        if !self.has_failed() {
            self.flush_log = FlushLog::default();
        }
        Ok(())
    }

    /// Restarts the send side at `psn`. The send queue must be empty.
    fn start_send_queue(&mut self, psn: u64) {
        self.sq.set_psn(psn);
        (self.requester, *self.completer) = (Requester::new(&self.sq), Completer::new(psn));
    }

    /// An error in the send queue takes a reliable QP to Error, and any other to SQE.
    #[cold]
    fn fail_send_queue(&mut self, cx: &mut Cx<'_>) {
        if self.context.kind.is_reliable() {
            return self.fail(cx);
        }
        (self.context.attr.state, self.context.attr.draining) = (QpState::Sqe, false);
        crate::history::of::failure(self.context.qpn, QpState::Sqe);
        self.flush(cx);
    }

    /// Fails the QP for a reason that no completion reports, and raises `QpFatal`.
    pub fn fail_fatally(&mut self, cx: &mut Cx<'_>) {
        if !matches!(self.state(), QpState::Reset | QpState::Error) {
            self.context.raise(EventKind::QpFatal, cx);
            self.fail(cx);
        }
    }

    #[cold]
    fn fail(&mut self, cx: &mut Cx<'_>) {
        if self.state() != QpState::Error {
            (self.context.attr.state, self.context.attr.draining) = (QpState::Error, false);
            crate::history::of::failure(self.context.qpn, QpState::Error);
            self.responder.stop(&self.context, cx);
            self.completer.stop(cx);
            self.flush(cx);
            if self.responder.receives().is_shared() {
                cx.out.outcomes.push((self.context.qpn, Outcome::LastWqe));
            }
        }
    }

    #[cold]
    fn flush(&mut self, cx: &mut Cx<'_>) {
        let (qpn, state) = (self.context.qpn, self.state());
        let sends = from_fn(|| self.sq.finish_oldest(Status::Flushed, qpn, cx.now));
        let sends = Flushed::complete("send", sends, cx.out);
        let receives = from_fn(|| {
            (state == QpState::Error).then(|| self.responder.receives_mut().flush_next(qpn, cx.now))?
        });
        let receives = Flushed::complete("receive", receives, cx.out);
        self.flush_log.note([sends, receives], qpn, state);
        self.start_send_queue(self.requester.unsent());
    }

    /// Resets the QP. The work in its own queues is discarded, and a receive that it took from an SRQ is
    /// flushed.
    fn reset(&mut self, cx: &mut Cx<'_>) {
        let qpn = self.context.qpn;
        self.responder.stop(&self.context, cx);
        self.completer.stop(cx);
        crate::history::of::discarded_sends(qpn, self.sq.wr_ids());
        cx.out.counters.discarded_wrs += self.sq.discard();
        let receives = self.responder.receives_mut();
        while let Some(finished) = receives.flush_next(qpn, cx.now) {
            if let ReceiveSource::Own(queue) = &receives.source {
                crate::history::of::discard(qpn, crate::inspect::Queue::Recv, finished.completion.wr_id);
                queue.slots.free(1);
                cx.out.counters.discarded_wrs += 1;
            } else {
                cx.out.complete(finished);
            }
        }
        cx.out.outcomes.push((qpn, Outcome::Reset));
        (self.context.attr, self.context.route) =
            (QpAttr::new(self.context.attr.capacity), Default::default());
        self.responder.start(Psn::default());
        self.start_send_queue(Psn::default().first());
    }
}

/// Completions.
impl Qp {
    /// Publishes an outcome to the program. `run` holds its completions.
    #[inline]
    pub fn publish(&mut self, outcome: Outcome, run: &mut [Finished]) -> Published {
        self.reporter.publish(outcome, run, &self.sq.slots, self.responder.receives())
    }

    pub fn cqs(&self) -> impl Iterator<Item = &Arc<Cq>> {
        self.reporter.cqs().into_iter().flatten()
    }

    pub fn srq(&self) -> Option<&Arc<Srq>> {
        self.responder.receives().srq()
    }

    #[inline]
    pub fn take_read_depth(&mut self) -> Option<u8> {
        self.sq.take_read_depth()
    }

    /// In strict mode, reports a peer that has more READs and atomics in flight than this QP allows.
    pub fn check_read_depth(&self, route: &Route, Ping { sender, read_depth, .. }: Ping) {
        let QpContext { qpn, attr, is_strict, .. } = &self.context;
        let is_from_peer = route.source == self.context.route.destination && sender == attr.dest_qpn;
        let most = attr.max_dest_rd_atomic;
        if *is_strict && is_from_peer && read_depth > most {
            Misuse::ReadDepth.report(format_args!(
                "QP {qpn}: its peer has {read_depth} READs and atomics in flight, and its max_dest_rd_atomic is {most}; lower the peer's max_rd_atomic"
            ));
        }
    }

    /// Returns the `wr_id` of one of the QP's unfinished requests that uses the region `key`.
    pub fn request_using(&self, key: Lkey) -> Option<u64> {
        let uses = |sges: &[Sge]| key.is_used_by(sges);
        self.sq.find_wr_id(uses).or_else(|| self.responder.receives().find(uses))
    }
}
