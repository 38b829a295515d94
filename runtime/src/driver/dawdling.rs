//! The worst case in the program's own calls: it stops a thread at the point where a race is lost, as a scheduler might.

use rxe_core::worst_case::Delay;
use rxe_core::{Cq, Interval};

use super::Engine;
use crate::adapter::QpId;
use crate::os::sleep;

/// How often a thread that dawdles looks whether it has lost its race.
const STEP: Interval = Interval::from_micros(200);

impl Engine {
    /// Lets a completion into `cq` between the program's last poll and its arming.
    #[inline]
    pub fn dawdle_before_arming(&self, cq: &Cq) {
        if self.hca.limits().worst_case.is_some() && cq.is_empty() {
            self.dawdle(Delay::Arming, || !cq.is_empty());
        }
    }

    /// Lets a message come before the receive that is meant for it.
    #[inline]
    pub(super) fn dawdle_before_receive(&self, qp: QpId) {
        if self.hca.limits().worst_case.is_some() && self.hca.lacks_receives(qp) {
            self.dawdle(Delay::OnlyReceive, || false);
        }
    }

    #[cold]
    fn dawdle(&self, kind: Delay, is_over: impl Fn() -> bool) {
        let Some(time) = self.hca.delay(kind) else { return };
        self.send_held();
        self.release_lease();
        let end = self.now() + time;
        while !is_over() && self.now() < end {
            sleep(STEP);
        }
    }
}
