//! Publishes completions and events to the program.

use std::sync::Arc;

use super::Lane;
use super::timers::TimerId;
use crate::outbox::Outcome;
use crate::queue::{Attention, WorkQueue};

impl Lane {
    #[inline]
    pub fn has_outcomes(&self) -> bool {
        !(self.out.outcomes.is_empty() && self.overrun.is_empty())
    }

    /// Adds completions to their CQs, and raises events. All transmitted packets must have been sent first.
    #[inline]
    pub fn publish(&mut self) {
        if !self.out.outcomes.is_empty() {
            self.publish_outcomes();
        }
    }

    fn publish_outcomes(&mut self) {
        if let Some(late) = &mut self.late {
            let next = late.exchange(&mut self.out, self.now);
            self.timers.advance(&mut late.timer, next, TimerId::LateOutcomes);
            // A receive's completion promises that the WRITEs before its message have landed.
            if self.out.finished.iter().any(|finished| !matches!(finished.queue, WorkQueue::Send)) {
                self.land_late_writes();
            }
        }
        let mut finished = &mut self.out.finished[..];
        for &(qpn, outcome) in &self.out.outcomes {
            let count = if let Outcome::Finished(count) = outcome { count } else { 0 };
            let run = finished.split_off_mut(..count).unwrap_or_default();
            let Some(entry) = self.qps.get_mut(&qpn) else { continue };
            let published = entry.0.publish(outcome, run);
            self.out.counters.cq_stalls += published.stalled;
            self.out.counters.discarded_wrs += published.discarded;
            crate::history::of::withdrawal(qpn, matches!(outcome, Outcome::Reset), published.discarded);
            match published.attention {
                None => {}
                Some((cq, Attention::ExpireAfter(period))) => {
                    self.moderated.insert((self.now + period, Arc::as_ptr(&cq).addr()), cq);
                }
                Some((cq, Attention::Overrun)) => {
                    self.overrun.extend(self.uses.iter_mut().flat_map(|uses| uses.overrun(&cq)).chain([qpn]));
                }
            }
        }
        self.out.outcomes.clear();
        self.out.finished.clear();
    }
}
