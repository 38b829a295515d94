//! Showing the program what has finished. Every completion takes this way.

use super::Lane;
use crate::Qpn;
use crate::outbox::Outcome;
use crate::qp::Qp;

impl Lane {
    /// Sends the batch, and only then lets its effects be seen.
    pub fn publish(&mut self) {
        self.out.wire.flush();
        while let Some(qpn) = self.out.wire.take_oversized() {
            self.with(qpn, Qp::on_oversized);
            self.out.wire.flush();
        }
        for run in self.out.outcomes.chunk_by(same_queue) {
            let Some((qpn, first)) = run.first() else { continue };
            let Some(qp) = self.seats.get(qpn).map(|seat| &seat.qp) else { continue };
            let (cq, slots) = match first {
                Outcome::Sent(_) => (qp.send_cq.as_ref(), Some(&qp.sq.slots)),
                Outcome::Received(received) => {
                    let srq = received.srq.as_ref();
                    (srq.map_or(qp.recv_cq.as_ref(), |srq| srq.cq.as_ref()), qp.receive_slots(srq))
                }
                Outcome::Event(event) => {
                    (qp.ledger.events)(*event);
                    continue;
                }
                Outcome::LastWqe => {
                    qp.ledger.owe_last_wqe();
                    continue;
                }
            };
            let (Some(cq), Some(slots)) = (cq, slots) else { continue };
            let completions = run.iter().filter_map(|(_, outcome)| match outcome {
                Outcome::Sent(completion) => Some((*completion, false)),
                Outcome::Received(received) => Some((received.completion, received.solicited)),
                _ => None,
            });
            let published = cq.publish(completions, slots, &qp.ledger);
            self.out.counters.cq_stalls += published.stalled;
            self.moderated.extend(published.expire_after.map(|period| (self.now + period, cq.clone())));
        }
        self.out.outcomes.clear();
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
