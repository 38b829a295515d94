//! Delays that `--worst-case` adds to the program's own calls. They pause a thread just where it can lose a
//! race, as the scheduler might.

use rxe_core::worst_case::Delay;
use rxe_core::{Cq, Interval};

use super::Engine;
use crate::adapter::QpId;
use crate::os::sleep;

/// How often a delayed thread checks whether it has lost its race and can go on.
const STEP: Interval = Interval::from_micros(200);

impl Engine {
    /// Waits so that a completion can enter `cq` between the program's last poll and its arming.
    #[inline]
    pub fn delay_arming(&self, cq: &Cq) {
        if self.adapter.limits().worst_case.is_some() && cq.is_empty() {
            self.delay_caller(Delay::Arming, || !cq.is_empty());
        }
    }

    /// Waits so that a message can arrive before the receive that is meant for it is posted.
    #[inline]
    pub(super) fn delay_receive(&self, qp: QpId) {
        if self.adapter.limits().worst_case.is_some() && self.adapter.lacks_receives(qp) {
            self.delay_caller(Delay::OnlyReceive, || false);
        }
    }

    #[cold]
    fn delay_caller(&self, kind: Delay, is_over: impl Fn() -> bool) {
        let Some(time) = self.adapter.delay(kind) else { return };
        self.send_held();
        self.release_lease();
        let end = self.now() + time;
        while !is_over() && self.now() < end {
            sleep(STEP);
        }
    }
}
