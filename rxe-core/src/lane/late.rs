//! Delays completions for `--worst-case`. Order is kept within each work queue, and nowhere else.

use std::collections::BTreeMap;

use crate::number_map::NumberMap;
use crate::outbox::{Outbox, Outcome};
use crate::queue::{Finished, WorkQueue};
use crate::worst_case::{Delay, WorstCase};
use crate::{EventKind, Instant, Interval, Qpn, Status};

enum Item {
    Completion(Finished),
    Other(Outcome),
}

/// When a QP's newest completions are due.
#[derive(Default)]
struct Latest {
    /// For the send queue and for the receive queue.
    queues: [Instant; 2],
    /// For the error that failed the QP. As on cards, that precedes the flushes, so that a program logs the
    /// cause.
    error: Instant,
}

impl Latest {
    fn of_all(&self) -> Instant {
        self.queues[0].max(self.queues[1])
    }
}

#[derive(Default)]
pub(super) struct LateOutcomes {
    /// Ordered by due time, and then by arrival.
    items: BTreeMap<(Instant, u64), (Qpn, Item)>,
    count: u64,
    latest: NumberMap<Qpn, Latest>,
    /// The time of the lane's timer for these outcomes.
    pub timer: Instant,
}

impl LateOutcomes {
    pub fn new() -> Self {
        Self { timer: Instant::NEVER, ..Self::default() }
    }

    /// Takes the outbox's new outcomes, and puts back those that are due. Returns when the next one is due.
    pub fn exchange(&mut self, out: &mut Outbox, now: Instant) -> Instant {
        let Some(worst_case) = &mut out.worst_case else { return Instant::NEVER };
        let mut finished = out.finished.drain(..);
        for (qpn, outcome) in out.outcomes.drain(..) {
            match outcome {
                Outcome::Finished(count) => {
                    finished.by_ref().take(count).for_each(|it| self.add_completion(it, worst_case, now));
                }
                // These events promise that the QP's completions can be polled, so they must come after all
                // of them.
                Outcome::LastWqe | Outcome::Event(EventKind::SendQueueDrained) => {
                    let at = self.latest.get(&qpn).map_or(now, |latest| latest.of_all().max(now));
                    self.add(at, qpn, Item::Other(outcome));
                }
                Outcome::Reset => {
                    self.hasten(qpn, now);
                    self.add(now, qpn, Item::Other(outcome));
                }
                Outcome::Event(_) | Outcome::Connected => self.add(now, qpn, Item::Other(outcome)),
                Outcome::LateOnesDue => {}
            }
        }
        drop(finished);
        for (_, (qpn, item)) in self.items.extract_if(..=(now, u64::MAX), |_, _| true) {
            match item {
                Item::Completion(finished) => out.add_completion(finished),
                Item::Other(outcome) => out.outcomes.push((qpn, outcome)),
            }
        }
        self.items.first_key_value().map_or(Instant::NEVER, |(&(at, _), _)| at)
    }

    fn add(&mut self, at: Instant, qpn: Qpn, item: Item) {
        self.count += 1;
        self.items.insert((at, self.count), (qpn, item));
    }

    fn add_completion(&mut self, mut finished: Finished, worst_case: &mut WorstCase, now: Instant) {
        let (qpn, status) = (finished.completion.qpn, finished.completion.status);
        let is_receive = !matches!(finished.queue, WorkQueue::Send);
        let Latest { queues, error } = self.latest.entry(qpn).or_default();
        let latest = &mut queues[usize::from(is_receive)];
        let (from, kind) = match status {
            Status::Flushed if *latest > now.max(*error) => (*latest, Delay::NextFlush),
            Status::Flushed => (now.max(*error), Delay::FirstFlush),
            _ if is_receive => (now, Delay::ReceiveCompletion),
            _ => (now, Delay::SendCompletion),
        };
        let at = (from + worst_case.delay(kind).unwrap_or(Interval::ZERO)).max(*latest);
        *latest = at;
        if !matches!(status, Status::Success | Status::Flushed) {
            *error = at;
        }
        if status != Status::Success {
            finished.receipt.get_or_insert_default().garbage = Some(worst_case.garbage());
        }
        self.add(at, qpn, Item::Completion(finished));
    }

    /// Makes all of a QP's delayed outcomes due now, since the QP may be destroyed right after its reset.
    fn hasten(&mut self, qpn: Qpn, now: Instant) {
        if self.latest.remove(&qpn).is_some_and(|latest| latest.of_all() > now) {
            let waiting = self.items.extract_if((now, u64::MAX).., |_, (owner, _)| *owner == qpn);
            for ((_, number), item) in Vec::from_iter(waiting) {
                self.items.insert((now, number), item);
            }
        }
    }
}
