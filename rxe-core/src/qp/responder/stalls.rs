//! `--worst-case` at a responder: it delays its answers, and meanwhile executes the requests that follow.
//!
//! So a READ returns what a later WRITE has put there, and a relaxed WRITE is acknowledged only once all of it has landed.

use super::Responder;
use crate::qp::Cx;
use crate::worst_case::Delay;

impl Responder {
    /// May begin a stall. Returns true if one is in progress.
    #[cold]
    pub(super) fn stall(&mut self, kind: Delay, cx: &mut Cx<'_>) -> bool {
        if !self.responses.is_waiting()
            && let Some(time) = cx.out.delay(kind)
        {
            self.responses.stall(cx.now + time);
        }
        self.responses.is_stalled()
    }

    /// Called after a packet whose bytes a relaxed WRITE may have held back. They land now, or at the end of
    /// a stall.
    #[cold]
    pub(super) fn stall_for_late_writes(&mut self, cx: &mut Cx<'_>) {
        if cx.keys.ledger().is_some_and(|ledger| ledger.has_late_writes())
            && !self.stall(Delay::RelaxedWrite, cx)
        {
            land_late_writes(cx);
        }
    }

    /// Returns true if a receive may complete before earlier READs have been answered.
    #[inline]
    pub(super) fn may_overtake(&self) -> bool {
        self.responses.is_stalled() && !self.responses.holds_receives() && self.responses.owes_read()
    }
}

pub(super) fn land_late_writes(cx: &Cx<'_>) {
    if let Some(ledger) = cx.keys.ledger() {
        ledger.land_late_writes();
    }
}
