//! The answers behind a missing response, from a peer that can be asked for just that one again.

use std::collections::BTreeMap;

use super::scoreboard::SendOrder;
use crate::Instant;
use crate::qp::early::{Early, SELECTIVE_BYTES};
use crate::qp::{Cx, Packet};

/// The responses that were asked for before a packet that has arrived.
#[derive(Clone, Copy)]
pub(super) struct Overtaken {
    pub by: SendOrder,
    /// Whether our socket had just overflowed then.
    pub has_overflowed: bool,
}

#[derive(Default)]
pub(super) struct EarlyAnswers {
    held: BTreeMap<u64, Early>,
    /// Those responses are lost if they are still missing at this time.
    timer: Option<(Overtaken, Instant)>,
}

impl EarlyAnswers {
    /// Returns whether there was room for it.
    pub fn keep(&mut self, psn: u64, packet: &Packet<'_>, cx: &Cx<'_>) -> bool {
        Early::hold(packet, SELECTIVE_BYTES, cx).map(|early| self.held.insert(psn, early)).is_some()
    }

    /// Returns the answer for `unacked`.
    #[inline]
    pub fn next(&mut self, unacked: u64) -> Option<Early> {
        while let Some(entry) = self.held.first_entry().filter(|entry| *entry.key() <= unacked) {
            if let (true, early) = (*entry.key() == unacked, entry.remove()) {
                return Some(early);
            }
        }
        None
    }

    /// Some responses are missing. They get the reorder window to come.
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
