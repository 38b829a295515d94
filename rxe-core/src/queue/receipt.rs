//! What happens when a completion is polled, in strict mode or under a checker.

use std::sync::Arc;

use super::loans::Returned;
use super::{QpEvents, Slots};
use crate::strict::Misuse;
use crate::{Completion, CompletionKind, Extra, Qpn};

#[derive(Default)]
pub(crate) struct Receipt {
    /// In strict mode: the slots of the request and of the unsignaled ones before it, which are freed by the
    /// poll.
    pub(super) slots: Option<(Arc<Slots>, u32)>,
    pub buffers: Returned,
    /// In strict mode: the QP, whose destruction would remove the completion from a card's CQ.
    pub(super) qp: Option<Arc<QpEvents>>,
    /// For a failure with `--worst-case`: the random value from which its undefined fields are filled.
    pub garbage: Option<u32>,
}

impl Receipt {
    pub fn of(buffers: Returned) -> Box<Self> {
        Box::new(Self { slots: None, buffers, qp: None, garbage: None })
    }

    /// Returns the completion as the program is to see it.
    #[cold]
    pub(super) fn polled(&self, completion: Completion) -> Completion {
        let Completion { qpn, wr_id, .. } = completion;
        if self.qp.as_ref().is_some_and(|qp| qp.take_destroyed()) {
            Misuse::PolledAfterDestroy.report(format_args!(
                "QP {qpn} wr_id {wr_id}: the completion was polled after the QP was destroyed, and a card discards it; poll first"
            ));
        }
        self.buffers.polled(qpn, wr_id);
        self.garbage.map_or(completion, |garbage| garbled(completion, garbage))
    }
}

/// `ibv_poll_cq(3)` defines only `wr_id`, `status`, `qp_num` and `vendor_err` of a failed completion.
fn garbled(completion: Completion, garbage: u32) -> Completion {
    // Always use an opcode of the other queue, since programs wrongly tell sends from receives by it.
    let kinds = match completion.kind {
        CompletionKind::Receive | CompletionKind::ReceiveWrite => {
            [CompletionKind::Send, CompletionKind::Write]
        }
        _ => [CompletionKind::Receive, CompletionKind::ReceiveWrite],
    };
    Completion {
        kind: kinds[usize::from(garbage.is_multiple_of(4))],
        byte_len: garbage | 1 << 31,
        extra: Extra::Immediate(garbage.rotate_left(13)),
        source_qpn: Some(Qpn::new(garbage >> 8)),
        ..completion
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        if let Some((slots, count)) = &self.slots {
            slots.free(*count);
        }
    }
}
