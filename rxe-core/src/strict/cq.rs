//! A CQ as hardware has it: it overruns, and slots are freed only by polling.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use super::Receipt;
use crate::queue::Slots;
use crate::sync::Mutex;
use crate::{Completion, EventHandler, EventKind};

#[derive(Default)]
pub(crate) struct StrictCq {
    /// Taken before the CQ's own lock, so that the two queues keep in step.
    state: Mutex<State>,
    pub events: OnceLock<EventHandler>,
}

#[derive(Default)]
struct State {
    /// One for each entry of the CQ.
    receipts: VecDeque<(Receipt, Arc<Slots>)>,
    has_overrun: bool,
}

impl StrictCq {
    /// `push` adds `completion` if there is room, and says whether it did. After an overrun nothing is added.
    pub fn publish(
        &self,
        completion: &Completion,
        receipt: Receipt,
        slots: &Arc<Slots>,
        push: impl FnOnce() -> bool,
    ) {
        let mut state = self.state.lock();
        if !state.has_overrun && push() {
            return state.receipts.push_back((receipt, slots.clone()));
        }
        receipt.void(slots);
        if !std::mem::replace(&mut state.has_overrun, true) {
            let (qpn, wr_id, entries) = (completion.qpn, completion.wr_id, state.receipts.len());
            tracing::warn!(
                "strict: QP {qpn} wr_id {wr_id}: its CQ of {entries} entries has overrun; poll sooner or enlarge it"
            );
            self.events.get().inspect(|events| events(EventKind::CqError));
        }
    }

    /// `discard` takes completions out, and gives the places that they had, in order.
    pub fn discard(&self, discard: impl FnOnce() -> Vec<usize>) -> usize {
        let mut state = self.state.lock();
        let places = discard();
        for (receipt, slots) in places.iter().rev().filter_map(|&place| state.receipts.remove(place)) {
            receipt.void(&slots);
        }
        places.len()
    }

    /// `poll` takes completions, and counts them.
    pub fn poll(&self, poll: impl FnOnce() -> usize) -> usize {
        let mut state = self.state.lock();
        let count = poll();
        state.receipts.drain(..count).for_each(|(receipt, slots)| receipt.settle(&slots));
        count
    }
}
