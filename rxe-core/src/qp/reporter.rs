//! Publishes a QP's completions and events to the program. Every completion passes through here.

use std::sync::Arc;

use super::responder::{ReceiveSource, Receives};
use crate::outbox::Outcome;
use crate::queue::{Finished, WorkQueue};
use crate::queue::{Published, QpEvents, Slots, Tickets, Unpolled};
use crate::{Cq, EventHandler};

pub(super) struct Reporter {
    send_cq: Option<Arc<Cq>>,
    recv_cq: Option<Arc<Cq>>,
    events: Arc<QpEvents>,
    /// The CQ tickets of the QP's completions that wait for room. `failed` has those of its failed
    /// completions.
    waiting: Tickets,
    failed: Tickets,
    /// The buffers of unpolled completions. A reset returns them to the program, since a card would discard
    /// the completions.
    buffers: Unpolled,
}

impl Reporter {
    pub fn new(send_cq: Option<Arc<Cq>>, recv_cq: Option<Arc<Cq>>, events: EventHandler) -> Self {
        Self {
            send_cq,
            recv_cq,
            events: QpEvents::new(events),
            waiting: Tickets::default(),
            failed: Tickets::default(),
            buffers: Unpolled::default(),
        }
    }

    /// The send CQ and the receive CQ.
    pub fn cqs(&self) -> [Option<&Arc<Cq>>; 2] {
        [self.send_cq.as_ref(), self.recv_cq.as_ref()]
    }

    pub fn waits_for_room(&self) -> bool {
        self.events.waiting() > 0
    }

    #[inline]
    pub fn publish(
        &mut self,
        outcome: Outcome,
        run: &mut [Finished],
        send_slots: &Arc<Slots>,
        receives: &Receives,
    ) -> Published {
        let mut discarded = 0;
        match outcome {
            Outcome::Finished(_) => {
                return self.complete(run, send_slots, receives).unwrap_or_default();
            }
            Outcome::Event(event) => self.events.raise(event),
            Outcome::LastWqe => self.events.owe_last_wqe(),
            Outcome::Reset => {
                self.events.cancel_last_wqe();
                self.buffers.disclose();
                discarded = self.waiting.take_back(Cq::withdraw);
            }
            // Cards clear a QP's completions on reset, so programs take any failure that they poll on
            // a new connection to be that connection's.
            Outcome::Connected => discarded = self.failed.take_back(Cq::discard),
            Outcome::LateOnesDue => {}
        }
        Published { discarded, ..Published::default() }
    }

    #[inline]
    fn complete(
        &mut self,
        run: &mut [Finished],
        send_slots: &Arc<Slots>,
        receives: &Receives,
    ) -> Option<Published> {
        let queue = run.first()?.queue.clone();
        let (cq, slots, srq) = match (&queue, &receives.source) {
            (WorkQueue::Send, _) => (&self.send_cq, send_slots, None),
            (WorkQueue::Xrc(srq), _) => (&srq.cq, &srq.slots, Some(srq)),
            (WorkQueue::Receive, ReceiveSource::Shared(srq)) => (&self.recv_cq, &srq.slots, Some(srq)),
            (WorkQueue::Receive, ReceiveSource::Own(queue)) => (&self.recv_cq, &queue.slots, None),
            (WorkQueue::Receive, _) => return None,
        };
        let cq = cq.as_ref()?;
        if srq.is_none() {
            run.iter()
                .map_while(|finished| finished.receipt.as_ref())
                .for_each(|it| self.buffers.add_all(&it.buffers));
        }
        let (published, entered) = cq.publish(run, slots, &self.events);
        match srq {
            // An SRQ's buffers must come back to the program, so the QP's reset must not discard these
            // completions.
            Some(srq) => srq.note_waiting(cq, entered.waiting, entered.first_waiting),
            None => {
                self.waiting.note(cq, entered.waiting, entered.first_waiting);
                for ticket in entered.failed {
                    self.failed.note(cq, ticket..ticket + 1, entered.first);
                }
            }
        }
        Some(published)
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.events.note_destroyed();
    }
}
