//! What a lane does only in strict mode. A strict device has one lane, so this sees every QP.

use std::sync::Arc;

use super::Lane;
use crate::outbox::Outcome;
use crate::strict::Receipt;
use crate::{Cq, EventKind, Lkey, QpState, Qpn};

impl Lane {
    pub(super) fn publish_strictly(&mut self) {
        while !self.out.outcomes.is_empty() {
            for (qpn, outcome) in std::mem::take(&mut self.out.outcomes) {
                if let Some(overrun) = self.show(qpn, &outcome) {
                    self.fail_users_of(&overrun);
                }
            }
            self.out.wire.flush();
        }
    }

    /// Gives the CQ if it has overrun.
    fn show(&mut self, qpn: Qpn, outcome: &Outcome) -> Option<Arc<Cq>> {
        let qp = &mut self.seats.get_mut(&qpn)?.qp;
        let receipt = match outcome {
            Outcome::Sent(_) => qp.audit.as_mut()?.receipts.pop_front()?,
            _ => Receipt::RECEIVE,
        };
        let (cq, slots) = qp.deliver(outcome)?;
        let Some(published) = cq.publish_strictly(outcome.completion()?, receipt, slots) else {
            return Some(cq.clone());
        };
        self.moderated.extend(published.expire_after.map(|period| (self.now + period, cq.clone())));
        None
    }

    fn fail_users_of(&mut self, cq: &Arc<Cq>) {
        let working = self
            .seats
            .values()
            .map(|seat| &seat.qp)
            .filter(|qp| !matches!(qp.attr.state, QpState::Reset | QpState::Error));
        let users: Vec<_> =
            working.filter(|qp| qp.cqs().iter().any(|own| Arc::ptr_eq(own, cq))).map(|qp| qp.qpn).collect();
        for qpn in users {
            self.with(qpn, |qp, cx| {
                qp.raise(EventKind::QpFatal, cx);
                qp.fail(cx);
            });
        }
    }

    /// Reports a work request that still uses a region which is about to go.
    pub fn report_user_of(&self, key: Lkey) {
        let user = self.seats.values().find_map(|seat| Some((seat.qp.qpn, seat.qp.request_using(key)?)));
        if let Some((qpn, wr_id)) = user {
            tracing::warn!(
                "strict: QP {qpn} wr_id {wr_id}: its region {:#010x} was deregistered while in use",
                key.0
            );
        }
    }

    pub fn qpns(&self) -> impl Iterator<Item = Qpn> {
        self.seats.keys().copied()
    }
}
