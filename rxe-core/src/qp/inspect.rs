//! A snapshot of a queue pair.

use super::{Qp, QpState, QpType, ReceiveSource};
use crate::inspect::{Ids, QpSnapshot, RemoteQp, Stall, Use};
use crate::peer::Path;
use crate::{Instant, Interval, Psn};

/// The unanswered probes after which a peer is reported as silent. One probe is normal after a lost packet.
const PROBES_OF_SILENCE: u8 = 2;
/// The same threshold as a time, for a QP that is waiting for the window and so sends no probes.
const SILENCE: Interval = Interval::from_millis(90);

impl Qp {
    pub fn inspect(&self, ids: &Ids, path: &Path, now: Instant) -> QpSnapshot {
        let attr = self.query();
        let rq = match &self.responder.receives().source {
            ReceiveSource::Own(queue) => Some(Use { used: queue.slots.used(), capacity: queue.max_wr }),
            _ => None,
        };
        let (address, [send_cq, recv_cq]) = (self.context.route.destination, self.reporter.cqs());
        QpSnapshot {
            qpn: self.context.qpn.get(),
            kind: type_name(self.context.kind).into(),
            state: state_name(attr.state).into(),
            pd: self.context.pd.0,
            peer: (!address.is_unspecified()).then_some(RemoteQp { address, qpn: attr.dest_qpn.get() }),
            path_mtu: attr.path_mtu.bytes(),
            sq_psn: attr.sq_psn.get(),
            unacked_psn: Psn::new(self.completer.unacked() as u32).get(),
            rq_psn: attr.rq_psn.get(),
            sq: Use { used: self.sq.slots.used(), capacity: attr.capacity.max_send_wr },
            rq,
            send_cq: ids.of(send_cq),
            recv_cq: ids.of(recv_cq),
            srq: ids.of(self.srq()),
            oldest_wr_id: self.sq.find_wr_id(|_| true),
            stalls: self.stalls(path, now),
        }
    }

    fn stalls(&self, path: &Path, now: Instant) -> Vec<Stall> {
        let ((probes, rnr_naks), is_held_up) =
            (self.completer.retry_counts(), self.reporter.waits_for_room());
        let is_silent =
            probes >= PROBES_OF_SILENCE || self.class().is_some() && path.silent_for(now) >= SILENCE;
        let is_refused = rnr_naks > 0 && !is_silent;
        let used = self.sq.slots.used();
        let is_clogged =
            used > 0 && used >= self.context.attr.capacity.max_send_wr && self.sq.oldest().is_none();
        [
            (Stall::CqFull, is_held_up),
            (Stall::PeerNotReady, is_refused),
            (Stall::PeerSilent, is_silent),
            (Stall::NoReceive, self.responder.is_not_ready()),
            (Stall::SqFull, is_clogged && !is_held_up),
        ]
        .into_iter()
        .filter_map(|(stall, applies)| applies.then_some(stall))
        .collect()
    }
}

/// Returns the type's name as libibverbs spells it.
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
