//! Strict mode's accounting of the slots of one send queue.

use super::read_depth::ReadDepth;
use crate::qp_context::QpContext;
use crate::strict::Misuse;

#[derive(Default)]
pub(super) struct Audit {
    /// Finished unsignaled requests that no completion covers yet. They keep their slots.
    uncovered: u32,
    pub read_depth: ReadDepth,
}

impl Audit {
    /// Records that the oldest request has ended with a completion. Returns how many slots polling that will
    /// free.
    pub fn reported(&mut self) -> u32 {
        std::mem::take(&mut self.uncovered) + 1
    }

    /// The oldest request has ended with no completion.
    pub fn unreported(&mut self) {
        self.uncovered += 1;
    }

    /// Called when the queue is full and starts with `unsignaled` requests. Reports a queue that can never
    /// drain.
    pub fn refused(&self, unsignaled: usize, wr_id: u64, qp: &QpContext) {
        let (qpn, depth) = (qp.qpn, qp.attr.capacity.max_send_wr);
        if self.uncovered as usize + unsignaled >= depth.max(1) as usize {
            Misuse::UnsignaledQueue.report(format_args!(
                "QP {qpn} wr_id {wr_id}: all {depth} sends in the queue are unsignaled, so no slot will ever be freed"
            ));
        }
    }

    /// Resets the audit, and returns how many slots it was holding.
    pub fn clear(&mut self) -> u32 {
        std::mem::take(self).uncovered
    }
}
