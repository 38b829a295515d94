//! Showing the program what has finished.

use std::sync::Arc;

use super::Lane;
use crate::outbox::Outcome;
use crate::queue::Attention;

impl Lane {
    #[inline]
    pub fn has_outcomes(&self) -> bool {
        !(self.out.outcomes.is_empty() && self.overrun.is_empty())
    }

    /// Lets completions into their CQs, and raises events. All that is on the wire must have been sent.
    #[inline]
    pub fn publish(&mut self) {
        let mut outcomes = self.out.outcomes.drain(..).peekable();
        while let Some((qpn, outcome)) = outcomes.next() {
            let Some(entry) = self.qps.get_mut(&qpn) else { continue };
            // A run from one work queue enters its CQ in one go.
            let queue = outcome.own_queue();
            let is_same = |(next_qpn, next): &(_, Outcome)| {
                *next_qpn == qpn && queue.is_some() && next.own_queue() == queue
            };
            let more = std::iter::from_fn(|| outcomes.next_if(is_same)?.1.into_finished());
            let published = entry.0.publish(outcome, more);
            self.out.counters.cq_stalls += published.stalled;
            self.out.counters.discarded_wrs += published.discarded;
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
    }
}
