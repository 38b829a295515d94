//! A queue pair. Its three pipelines are the [`requester`], which sends requests, the
//! [`completer`], which takes their answers, and the [`responder`], which executes the peer's.

mod attr;
mod completer;
mod execute;
mod fault;
mod inspect;
mod post;
mod requester;
mod responder;
mod response;
mod transition;

use std::sync::Arc;

pub use attr::{QpAttr, QpCapacity, QpChange, QpState, QpType};
use requester::Requester;
use responder::Responder;
pub use transition::PortView;

use crate::congestion::Path;
use crate::memory::{Accessor, KeyCache, PdId};
use crate::outbox::{Outbox, Outcome};
use crate::queue::{Ledger, RecvQueue, SendQueue, Slots};
use crate::strict::Audit;
use crate::wire::{Body, Header, Service};
use crate::{Cq, EventHandler, EventKind, Instant, Limits, Lkey, Qpn, Result, Route, Sge, Srq, Xrcd, ensure};

/// What a QP works with.
pub struct Cx<'a> {
    pub now: Instant,
    pub keys: &'a mut KeyCache,
    pub out: &'a mut Outbox,
    pub path: &'a mut Path,
}

/// A packet whose ICRC is right.
pub struct Packet<'a> {
    pub route: &'a Route,
    pub identification: u16,
    /// Of the whole UDP payload.
    pub len: usize,
    pub header: Header,
    pub payload: &'a [u8],
}

/// What a QP is made of. Which parts it needs depends on its type.
pub struct QpParts {
    pub kind: QpType,
    pub pd: PdId,
    pub send_cq: Option<Arc<Cq>>,
    pub recv_cq: Option<Arc<Cq>>,
    pub srq: Option<Arc<Srq>>,
    pub xrcd: Option<Arc<Xrcd>>,
    pub capacity: QpCapacity,
    pub signal_all: bool,
    pub events: EventHandler,
}

/// Where a QP's receives come from.
enum Receives {
    None,
    Own(RecvQueue),
    Shared(Arc<Srq>),
    Xrc(Arc<Xrcd>),
}

pub struct Qp {
    pub qpn: Qpn,
    pub kind: QpType,
    pd: PdId,
    pub attr: QpAttr,
    pub route: Route,
    signal_all: bool,
    pub sq: SendQueue,
    receives: Receives,
    pub send_cq: Option<Arc<Cq>>,
    pub recv_cq: Option<Arc<Cq>>,
    pub ledger: Arc<Ledger>,
    /// Whether failed completions of an earlier connection may still be in its CQs.
    has_failed: bool,
    /// In strict mode.
    pub audit: Option<Box<Audit>>,
    requester: Requester,
    responder: Responder,
}

impl Qp {
    pub fn new(qpn: Qpn, parts: QpParts, limits: &Limits) -> Result<Self> {
        let QpParts { kind, pd, send_cq, recv_cq, srq, xrcd, mut capacity, signal_all, events } = parts;
        let (sends, has_rq) = (kind != QpType::XrcRecv, !matches!(kind, QpType::XrcSend | QpType::XrcRecv));
        ensure!(send_cq.is_some() || !sends, EINVAL, "a QP of type {kind:?} needs a send CQ");
        ensure!(recv_cq.is_some() || !has_rq, EINVAL, "a QP of type {kind:?} needs a receive CQ");
        ensure!(xrcd.is_some() || sends, EINVAL, "a receiving XRC QP needs an XRC domain");
        ensure!(
            srq.as_ref().is_none_or(|srq| srq.cq.is_none()),
            EINVAL,
            "an XRC SRQ is not attached to a QP"
        );
        if !sends {
            capacity = QpCapacity::default();
        }
        if !has_rq || srq.is_some() {
            (capacity.max_recv_wr, capacity.max_recv_sge) = (0, 0);
        }
        capacity.check(limits)?;
        let receives = match (srq, xrcd) {
            (_, Some(xrcd)) if !sends => Receives::Xrc(xrcd),
            _ if !has_rq => Receives::None,
            (Some(srq), _) => Receives::Shared(srq),
            (None, _) => Receives::Own(RecvQueue::new(capacity.max_recv_wr, capacity.max_recv_sge.max(1))),
        };
        let (attr, ledger) = (QpAttr::new(capacity), Ledger::new(events));
        let (route, sq, has_failed, audit, requester, responder) = Default::default();
        Ok(Self {
            qpn,
            kind,
            pd,
            attr,
            route,
            signal_all,
            sq,
            receives,
            send_cq,
            recv_cq,
            ledger,
            has_failed,
            audit,
            requester,
            responder,
        })
    }

    /// The attributes, with the PSNs as they are now.
    pub fn query(&self) -> QpAttr {
        QpAttr { sq_psn: self.requester.next_new_psn(), rq_psn: self.responder.expected, ..self.attr }
    }

    /// Hands a packet to the pipeline that it is for.
    #[inline]
    pub fn receive(&mut self, packet: &Packet<'_>, cx: &mut Cx<'_>) {
        if let Err(reason) = self.admit(packet) {
            cx.out.counters.stray_pkts += 1;
            return tracing::debug!("QP {} drops a packet from {}: {reason}", self.qpn, packet.route.source);
        }
        cx.out.counters.rcvd_pkts += 1;
        tracing::trace!("QP {} gets {:?} with {} bytes", self.qpn, packet.header, packet.payload.len());
        match packet.header.body {
            Body::Cnp => {
                cx.out.counters.cnp_handled += 1;
                cx.path.congested(cx.now);
            }
            body if body.is_response() => self.complete(packet, cx),
            _ => self.respond_to(packet, cx),
        }
    }

    fn admit(&self, Packet { header, route, .. }: &Packet<'_>) -> Result<(), &'static str> {
        let fits = match (self.kind, header.service) {
            _ if header.body == Body::Cnp => self.kind.is_reliable(),
            (QpType::Rc, Service::Rc) | (QpType::Uc, Service::Uc) | (QpType::Ud, Service::Ud { .. }) => true,
            (QpType::XrcSend, Service::Xrc { .. }) => header.body.is_response(),
            (QpType::XrcRecv, Service::Xrc { .. }) => !header.body.is_response(),
            _ => false,
        };
        match self.attr.state {
            QpState::Reset | QpState::Init | QpState::Error => Err("it is not ready to receive"),
            _ if !fits => Err("the packet is for another type of QP"),
            _ if self.kind != QpType::Ud && route.source != self.route.destination => {
                Err("that is not its peer")
            }
            _ => Ok(()),
        }
    }

    /// Goes to the error state, and flushes all work.
    pub fn fail(&mut self, cx: &mut Cx<'_>) {
        if self.attr.state == QpState::Error {
            return;
        }
        (self.attr.state, self.attr.draining) = (QpState::Error, false);
        self.has_failed = true;
        self.stop_responding(cx);
        self.flush_sends(cx);
        self.flush_receives(cx);
        if matches!(self.receives, Receives::Shared(_) | Receives::Xrc(_)) {
            cx.out.outcomes.push((self.qpn, Outcome::LastWqe));
        }
    }

    /// The slots that a finished receive occupies. `srq` is where an XRC QP took it from.
    pub fn receive_slots<'a>(&'a self, srq: Option<&'a Arc<Srq>>) -> Option<&'a Arc<Slots>> {
        match &self.receives {
            Receives::Own(queue) => Some(&queue.slots),
            Receives::Shared(srq) => Some(&srq.slots),
            Receives::Xrc(_) | Receives::None => srq.map(|srq| &srq.slots),
        }
    }

    /// Every CQ that its completions may go to.
    pub fn cqs(&self) -> Vec<Arc<Cq>> {
        match &self.receives {
            Receives::Xrc(xrcd) => xrcd.cqs(),
            _ => self.send_cq.iter().chain(&self.recv_cq).cloned().collect(),
        }
    }

    /// The `wr_id` of an unfinished request that uses the region `key`.
    pub fn request_using(&self, key: Lkey) -> Option<u64> {
        let uses = |sges: &[Sge]| sges.iter().any(|sge| sge.lkey == key && sge.length > 0);
        let send = self.sq.wqes.iter().find(|wqe| uses(self.sq.sges(wqe))).map(|wqe| wqe.wr_id);
        let filling = self.responder.receive.as_ref().filter(|_| uses(&self.responder.sges));
        send.or(filling.map(|(wqe, _)| wqe.wr_id)).or_else(|| match &self.receives {
            Receives::Own(queue) => queue.find(uses),
            Receives::Shared(srq) if self.attr.state != QpState::Error => srq.find(uses),
            _ => None,
        })
    }

    fn accessor(&self) -> Accessor {
        Accessor { pd: self.pd, qpn: self.qpn }
    }

    pub fn raise(&self, event: EventKind, cx: &mut Cx<'_>) {
        cx.out.outcomes.push((self.qpn, Outcome::Event(event)));
    }
}
