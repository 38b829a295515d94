//! The checks that a send work request must pass to be posted.

use crate::operands::total_length;
use crate::qp_context::QpContext;
use crate::{Extra, Limits, Operation, Payload, QpState, QpType, Result, SendWr, Target, ensure};

/// Validates a request, and returns the length of its message.
#[inline]
pub(super) fn checked_length(wr: &SendWr<'_>, qp: &QpContext, limits: &Limits) -> Result<u32> {
    let (qpn, kind, state, capacity) = (qp.qpn, qp.kind, qp.attr.state, &qp.attr.capacity);
    let ready = !matches!(state, QpState::Reset | QpState::Init | QpState::Rtr);
    ensure!(ready, EINVAL, "QP {qpn} is in {state:?}, and sends need Rts");
    ensure!(
        kind.allows(&wr.operation),
        EINVAL,
        "QP {qpn} is of type {kind:?}, which has no {:?}",
        wr.operation
    );
    let addressed = match kind {
        QpType::Ud => matches!(wr.target, Target::Datagram(_)),
        QpType::XrcSend => matches!(wr.target, Target::Srq(_)) || wr.operation.is_local(),
        _ => wr.target == Target::Peer,
    };
    ensure!(addressed, EINVAL, "QP {qpn} is of type {kind:?}, which cannot send to {:?}", wr.target);

    let length = match wr.payload {
        Payload::Sges(sges) => {
            let (count, most) = (sges.len(), capacity.max_send_sge.max(1));
            ensure!(
                count <= most as usize,
                EINVAL,
                "send {} has {count} SGEs, and max_send_sge is {most}",
                wr.wr_id
            );
            total_length(sges)
        }
        Payload::Inline(bytes) => {
            let (len, most) = (bytes.len(), capacity.max_inline_data);
            let takes_data = matches!(wr.operation, Operation::Read(_) | Operation::Atomic(..));
            ensure!(!takes_data, EINVAL, "send {} is a read or an atomic, so it cannot be inline", wr.wr_id);
            ensure!(
                len <= most as usize,
                EINVAL,
                "send {} has {len} bytes inline, and max_inline_data is {most}",
                wr.wr_id
            );
            len as u64
        }
    };
    let most = limits.message;
    ensure!(length <= most.into(), EINVAL, "send {} has {length} bytes, and the most is {most}", wr.wr_id);
    let length = match wr.operation {
        Operation::Send(_) | Operation::Write(..) | Operation::Read(_) => length as u32,
        Operation::Atomic(..) => {
            ensure!(length >= 8, EINVAL, "atomic {} has room for {length} bytes of its 8", wr.wr_id);
            8
        }
        _ => 0,
    };
    Ok(length)
}

impl QpType {
    fn allows(self, operation: &Operation) -> bool {
        match (self, operation) {
            (Self::XrcRecv, _) => false,
            (Self::Rc | Self::XrcSend, _) => true,
            (_, Operation::Send(extra)) => !matches!(extra, Extra::Invalidate(_)),
            (Self::Uc, _) => !operation.wants_response(),
            (Self::Ud, _) => false,
        }
    }
}
