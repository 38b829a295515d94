//! Making a queue pair.

use std::sync::Arc;

use super::responder::Receives;
use super::{Qp, QpAttr, QpCapacity, QpContext, QpType, ReceiveSource, Reporter, Requester, Responder};
use crate::queue::{RecvLoans, RecvQueue, SendLoans, SendQueue};
use crate::worst_case::granted;
use crate::{Cq, EventHandler, Keys, Limits, PdId, Psn, Qpn, Result, Route, Srq, Xrcd, ensure};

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
    pub block_own_multicast: bool,
    pub events: EventHandler,
}

impl QpParts {
    pub(crate) fn assemble(self, qpn: Qpn, limits: &Limits, keys: &Arc<Keys>) -> Result<Qp> {
        let Self {
            kind,
            pd,
            send_cq,
            recv_cq,
            srq,
            xrcd,
            mut capacity,
            signal_all,
            block_own_multicast,
            events,
        } = self;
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
        for depth in [&mut capacity.max_send_wr, &mut capacity.max_recv_wr] {
            *depth = granted(*depth, limits.work_requests, limits);
        }
        let source = match (srq, xrcd) {
            (_, Some(xrcd)) if !sends => ReceiveSource::Xrc(xrcd),
            _ if !has_rq => ReceiveSource::None,
            (Some(srq), _) => ReceiveSource::Shared(srq),
            (None, _) => {
                let loans = RecvLoans::new(keys, pd, Some(qpn));
                ReceiveSource::Own(RecvQueue::new(capacity.max_recv_wr, capacity.max_recv_sge.max(1), loans))
            }
        };
        let (attr, route, is_strict) = (QpAttr::new(capacity), Route::default(), limits.strict);
        let mut qp = Qp {
            context: QpContext { qpn, kind, pd, attr, route, subnet: None, is_strict },
            sq: SendQueue::new(signal_all, is_strict, SendLoans::new(keys)),
            requester: Requester::default(),
            completer: Box::default(),
            responder: Box::new(Responder::new(Receives::new(source))),
            reporter: Reporter::new(send_cq, recv_cq, events),
            flush_log: Default::default(),
            own_multicast: block_own_multicast.then(Box::default),
        };
        qp.start_send_queue(Psn::default().first());
        Ok(qp)
    }
}
