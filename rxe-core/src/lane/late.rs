//! The worst case's late completions. Each work queue keeps its order, and nothing else does.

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
    /// Of its send queue and its receive queue.
    queues: [Instant; 2],
    /// Of the error that has failed it. As on cards, that comes before the flushes, so a program logs the cause.
    error: Instant,
}

impl Latest {
    fn of_all(&self) -> Instant {
        self.queues[0].max(self.queues[1])
    }
}

#[derive(Default)]
pub(super) struct LateOutcomes {
    /// By when they are due, and then in the order in which they came.
    items: BTreeMap<(Instant, u64), (Qpn, Item)>,
    count: u64,
    latest: NumberMap<Qpn, Latest>,
    /// Its entry among the lane's timers.
    pub timer: Instant,
}

impl LateOutcomes {
    pub fn new() -> Self {
        Self { timer: Instant::NEVER, ..Self::default() }
    }

    /// Takes the outbox's new outcomes, and leaves there those that are due. Returns when the next one is.
    pub fn exchange(&mut self, out: &mut Outbox, now: Instant) -> Instant {
        let Some(worst_case) = &mut out.worst_case else { return Instant::NEVER };
        let mut finished = out.finished.drain(..);
        for (qpn, outcome) in out.outcomes.drain(..) {
            match outcome {
                Outcome::Finished(count) => {
                    finished.by_ref().take(count).for_each(|it| self.add_completion(it, worst_case, now));
                }
                // These say that the QP's completions can be polled.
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

    /// Makes all that a QP has waiting due, since it may be gone after its reset.
    fn hasten(&mut self, qpn: Qpn, now: Instant) {
        if self.latest.remove(&qpn).is_some_and(|latest| latest.of_all() > now) {
            let waiting = self.items.extract_if((now, u64::MAX).., |_, (owner, _)| *owner == qpn);
            for ((_, number), item) in Vec::from_iter(waiting) {
                self.items.insert((now, number), item);
            }
        }
    }
}
