//! Buffers the answers that follow a missing response, for a peer that can resend just that response.

use std::collections::BTreeMap;

use super::scoreboard::SendOrder;
use crate::Instant;
use crate::qp::early::{Early, SELECTIVE_BYTES};
use crate::qp::{Cx, Packet};

/// Stands for the responses that were requested before the packet `by`, which has arrived.
#[derive(Clone, Copy)]
pub(super) struct Overtaken {
    pub by: SendOrder,
    /// True if our socket had just overflowed when that packet arrived.
    pub has_overflowed: bool,
}

#[derive(Default)]
pub(super) struct EarlyAnswers {
    held: BTreeMap<u64, Early>,
    /// The overtaken responses count as lost if they are still missing at this time.
    timer: Option<(Overtaken, Instant)>,
}

impl EarlyAnswers {
    /// Buffers an answer. Returns false if there is no room for it.
    pub fn keep(&mut self, psn: u64, packet: &Packet<'_>, cx: &Cx<'_>) -> bool {
        Early::hold(packet, SELECTIVE_BYTES, cx).map(|early| self.held.insert(psn, early)).is_some()
    }

    /// Takes the answer for `unacked` if it is buffered, and discards older ones.
    #[inline]
    pub fn next(&mut self, unacked: u64) -> Option<Early> {
        while let Some(entry) = self.held.first_entry().filter(|entry| *entry.key() <= unacked) {
            if let (true, early) = (*entry.key() == unacked, entry.remove()) {
                return Some(early);
            }
        }
        None
    }

    /// Gives the missing responses one reorder window to arrive, unless the timer is already running.
    pub fn start_timer(&mut self, overtaken: Overtaken, cx: &Cx<'_>) {
        self.timer.get_or_insert((overtaken, cx.now + cx.path.reorder_window.wait()));
    }

    #[inline]
    pub fn stop_timer(&mut self) {
        self.timer = None;
    }

    #[inline]
    pub fn deadline(&self) -> Instant {
        self.timer.map_or(Instant::NEVER, |(_, until)| until)
    }

    pub fn expire(&mut self, until: Instant) -> Option<Overtaken> {
        self.timer.take_if(|(_, at)| *at <= until).map(|(overtaken, _)| overtaken)
    }
}
