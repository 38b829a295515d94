//! A snapshot of a queue pair.

use super::requester::Phase;
use super::{Qp, QpState, QpType, Receives};
use crate::Psn;
use crate::inspect::{Ids, Peer, QpSnapshot, Stall, Use};

/// One probe is the ordinary answer to a lost packet.
const PROBES_OF_SILENCE: u8 = 2;

impl Qp {
    pub fn inspect(&self, ids: &Ids) -> QpSnapshot {
        let attr = self.query();
        let (rq, srq) = match &self.receives {
            Receives::Own(queue) => (Some(Use { used: queue.slots.used(), capacity: queue.max_wr }), None),
            Receives::Shared(srq) => (None, Some(srq)),
            Receives::Xrc(_) | Receives::None => (None, None),
        };
        let address = self.route.destination;
        QpSnapshot {
            qpn: self.qpn.get(),
            kind: type_name(self.kind).into(),
            state: state_name(attr.state).into(),
            peer: (!address.is_unspecified()).then_some(Peer { address, qpn: attr.dest_qpn.get() }),
            path_mtu: attr.path_mtu.bytes(),
            sq_psn: attr.sq_psn.get(),
            unacked_psn: Psn::new(self.requester.unacked as u32).get(),
            rq_psn: attr.rq_psn.get(),
            sq: Use { used: self.sq.slots.used(), capacity: attr.capacity.max_send_wr },
            rq,
            send_cq: ids.of(self.send_cq.as_ref()),
            recv_cq: ids.of(self.recv_cq.as_ref()),
            srq: ids.of(srq),
            oldest_wr_id: self.sq.wqes.front().map(|wqe| wqe.wr_id),
            stalls: self.stalls(),
        }
    }

    fn stalls(&self) -> Vec<Stall> {
        let (requester, is_held_up) = (&self.requester, self.ledger.waiting() > 0);
        let is_silent = requester.probes >= PROBES_OF_SILENCE;
        // Only a retry after an RNR NAK sends a packet again without counting as a probe.
        let is_refused = match requester.phase {
            Phase::Streaming => false,
            Phase::NotReady { .. } => true,
            Phase::ProbeDue | Phase::Probing(_) => {
                requester.probes == 0 && requester.unacked < requester.fresh
            }
        };
        let used = self.sq.slots.used();
        let is_clogged = used > 0 && used >= self.attr.capacity.max_send_wr && self.sq.wqes.is_empty();
        [
            (Stall::CqFull, is_held_up),
            (Stall::PeerNotReady, is_refused),
            (Stall::PeerSilent, is_silent),
            (Stall::NoReceive, self.responder.is_not_ready() && self.attr.state != QpState::Error),
            (Stall::SqFull, is_clogged && !is_held_up),
        ]
        .into_iter()
        .filter_map(|(stall, applies)| applies.then_some(stall))
        .collect()
    }
}

/// As libibverbs spells them.
fn type_name(kind: QpType) -> &'static str {
    match kind {
        QpType::Rc => "RC",
        QpType::Uc => "UC",
        QpType::Ud => "UD",
        QpType::XrcSend => "XRC_SEND",
        QpType::XrcRecv => "XRC_RECV",
    }
}

fn state_name(state: QpState) -> &'static str {
    ["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"][state as usize]
}
