//! Showing the program what has finished. Every completion takes this way.

use std::sync::Arc;

use super::Lane;
use crate::outbox::Outcome;
use crate::qp::Qp;
use crate::queue::Slots;
use crate::{Cq, Qpn};

impl Lane {
    /// Sends the batch, and only then lets its effects be seen.
    pub fn publish(&mut self) {
        self.out.wire.flush();
        while let Some(qpn) = self.out.wire.take_oversized() {
            self.with(qpn, Qp::on_oversized);
            self.out.wire.flush();
        }
        if self.is_strict {
            return self.publish_strictly();
        }
        for run in self.out.outcomes.chunk_by(same_queue) {
            let Some((qpn, first)) = run.first() else { continue };
            let Some(qp) = self.seats.get(qpn).map(|seat| &seat.qp) else { continue };
            let Some((cq, slots)) = qp.deliver(first) else { continue };
            let completions = run.iter().filter_map(|(_, outcome)| outcome.completion());
            let published = cq.publish(completions, slots, &qp.ledger);
            self.out.counters.cq_stalls += published.stalled;
            self.moderated.extend(published.expire_after.map(|period| (self.now + period, cq.clone())));
        }
        self.out.outcomes.clear();
    }
}

impl Qp {
    /// Raises `outcome` if it is an event. For a completion, gives its CQ and the slots that it came from.
    #[inline]
    pub(super) fn deliver<'a>(&'a self, outcome: &'a Outcome) -> Option<(&'a Arc<Cq>, &'a Arc<Slots>)> {
        match outcome {
            Outcome::Sent(_) => return Some((self.send_cq.as_ref()?, &self.sq.slots)),
            Outcome::Received(received) => {
                let srq = received.srq.as_ref();
                return srq.map_or(self.recv_cq.as_ref(), |srq| srq.cq.as_ref()).zip(self.receive_slots(srq));
            }
            Outcome::Event(event) => (self.ledger.events)(*event),
            Outcome::LastWqe => self.ledger.owe_last_wqe(),
        }
        None
    }
}

/// Whether two outcomes are completions of one work queue, and so can share a lock of its CQ.
fn same_queue((a_qpn, a): &(Qpn, Outcome), (b_qpn, b): &(Qpn, Outcome)) -> bool {
    a_qpn == b_qpn
        && match (a, b) {
            (Outcome::Sent(_), Outcome::Sent(_)) => true,
            (Outcome::Received(a), Outcome::Received(_)) => a.srq.is_none(),
            _ => false,
        }
}
