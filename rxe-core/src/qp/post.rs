//! Posting work requests.

use super::{Cx, Qp, QpState, QpType, Receives};
use crate::congestion::packet_cost;
use crate::work::total_length;
use crate::{Error, Extra, Limits, Operation, Payload, RecvWr, Result, SendWr, Target, ensure};

impl Qp {
    /// Checks a request that would come behind `ahead` others not yet posted, and gives its length.
    #[inline]
    pub fn check_send(&self, wr: &SendWr<'_>, ahead: u32, limits: &Limits) -> Result<u32> {
        let (qpn, kind, state, capacity) = (self.qpn, self.kind, self.attr.state, &self.attr.capacity);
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
                ensure!(
                    !takes_data,
                    EINVAL,
                    "send {} is a read or an atomic, so it cannot be inline",
                    wr.wr_id
                );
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
        ensure!(
            length <= most.into(),
            EINVAL,
            "send {} has {length} bytes, and the most is {most}",
            wr.wr_id
        );
        let length = match wr.operation {
            Operation::Send(_) | Operation::Write(..) | Operation::Read(_) => length as u32,
            Operation::Atomic(..) => {
                ensure!(length >= 8, EINVAL, "atomic {} has room for {length} bytes of its 8", wr.wr_id);
                8
            }
            _ => 0,
        };
        if self.sq.slots.used() + ahead >= capacity.max_send_wr {
            return Err(self.full(wr));
        }
        Ok(length)
    }

    #[cold]
    fn full(&self, refused: &SendWr<'_>) -> Error {
        if let Some(audit) = &self.audit {
            let unsignaled =
                audit.uncovered as usize + self.sq.wqes.iter().filter(|wqe| !self.is_signaled(wqe)).count();
            let (qpn, wr_id, depth) = (self.qpn, refused.wr_id, self.attr.capacity.max_send_wr);
            if unsignaled >= depth.max(1) as usize {
                tracing::warn!(
                    "strict: QP {qpn} wr_id {wr_id}: all {depth} sends in the queue are unsignaled, so no slot will ever be freed"
                );
            }
        }
        Error::new(libc::ENOMEM, "the send queue is full; poll its CQ")
    }

    #[inline]
    pub fn post_send(&mut self, wr: SendWr<'_>, limits: &Limits) -> Result<()> {
        let length = self.check_send(&wr, 0, limits)?;
        let packets = match wr.operation {
            _ if wr.operation.is_local() => 0,
            _ if self.kind == QpType::Ud => 1,
            _ => self.attr.path_mtu.packets(length),
        };
        let by = self.accessor();
        self.audit.iter_mut().for_each(|audit| audit.posted(&wr, by));
        self.sq.push(wr, length, self.requester.assign(packets), packet_cost(self.attr.path_mtu, length));
        Ok(())
    }

    pub fn post_recv(&mut self, wr: RecvWr<'_>) -> Result<()> {
        let qpn = self.qpn;
        ensure!(self.attr.state != QpState::Reset, EINVAL, "QP {qpn} is in Reset, and receives need Init");
        match &mut self.receives {
            Receives::Own(queue) => queue.push(wr),
            _ => Err(Error::new(
                libc::EINVAL,
                format!("QP {qpn} has no receive queue of its own; post to the SRQ"),
            )),
        }
    }

    /// Flushes what was posted to a queue that has failed.
    pub fn flush_posted(&mut self, cx: &mut Cx<'_>) {
        if matches!(self.attr.state, QpState::Sqe | QpState::Error) {
            self.flush_sends(cx);
        }
        if self.attr.state == QpState::Error {
            self.flush_receives(cx);
        }
    }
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
