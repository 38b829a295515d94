//! Events that wait for the program, behind a descriptor that it can poll.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use rxe_core::EventKind;
use urxe_cq::{Ticket, TicketQueue};

use super::sync::Mutex;
use super::{Doorbell, is_readable, os_error};
use crate::Result;

/// Something that happened to an object, or to the port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AsyncEvent {
    /// What happened, which also implies the kind of object.
    pub kind: EventKind,
    /// The tag that the object was made with. The port and the device have none.
    pub tag: Option<u64>,
}

impl AsyncEvent {
    #[doc(hidden)]
    pub fn new(kind: EventKind, tag: Option<u64>) -> Self {
        Self { kind, tag }
    }
}

/// Identifies an object that raises events. Tags cannot do that, since they need not be unique.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SourceId(pub u64);

impl SourceId {
    /// For events that are never withdrawn.
    pub const NONE: Self = Self(0);

    /// Returns an id that the process has never used.
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

/// A queue and its descriptor, which closes with the channel even if sources still hold the queue.
pub struct EventChannel<T> {
    pub doorbell: Arc<Doorbell>,
    pub queue: Arc<EventQueue<T>>,
}

impl<T> EventChannel<T> {
    pub fn new() -> Result<Self> {
        rxe_core::allocation::ensure_room(0)?;
        let doorbell =
            Arc::new(Doorbell::new().map_err(|error| os_error("make an event descriptor", error))?);
        let state =
            State { events: TicketQueue::default(), by_source: BTreeSet::new(), next: 0, has_rung: false };
        let queue = EventQueue {
            state: Mutex::new(state),
            doorbell: Arc::downgrade(&doorbell),
            ringing: Mutex::default(),
        };
        Ok(Self { doorbell, queue: Arc::new(queue) })
    }
}

impl<T> AsFd for EventChannel<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }
}

/// A queue of events. Its doorbell is never readable while the queue is empty.
pub struct EventQueue<T> {
    state: Mutex<State<T>>,
    doorbell: Weak<Doorbell>,
    /// Held while a clear doorbell is being rung. Only that happens outside the state's lock, because the
    /// woken thread often preempts the one that rings.
    ringing: Mutex<()>,
}

struct State<T> {
    events: TicketQueue<(SourceId, T)>,
    /// An index, so that withdrawing one source's events need not visit the others.
    by_source: BTreeSet<(SourceId, Ticket)>,
    next: Ticket,
    has_rung: bool,
}

impl<T> EventQueue<T> {
    pub fn push(&self, source: SourceId, event: T) {
        self.push_quietly(source, event);
        self.ring();
    }

    /// Queues an event without ringing. The caller must then call [`Self::ring`] or [`Self::pop`].
    pub fn push_quietly(&self, source: SourceId, event: T) {
        let state = &mut *self.state.lock();
        state.events.push(state.next, (source, event));
        state.by_source.insert((source, state.next));
        state.next += 1;
    }

    /// Makes the descriptor readable, if an event still waits.
    pub fn ring(&self) {
        let mut state = self.state.lock();
        if !state.has_rung
            && !state.events.is_empty()
            && let (Some(_ringing), Some(doorbell)) = (self.ringing.try_lock(), self.doorbell.upgrade())
        {
            state.has_rung = true;
            drop(state);
            doorbell.ring();
        } else {
            self.update_doorbell(&mut state);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.state.lock().events.is_empty()
    }

    /// Takes the oldest event. The doorbell is rung again if others remain, since [`Doorbell::wait`] clears
    /// it.
    pub fn pop(&self) -> Option<T> {
        let state = &mut *self.state.lock();
        let (ticket, (source, event)) = state.events.pop()?;
        state.by_source.remove(&(source, ticket));
        self.update_doorbell(state);
        super::checkers::thread::acquire();
        Some(event)
    }

    /// Removes and returns the events of `source`.
    pub fn withdraw(&self, source: SourceId) -> Vec<T> {
        let state = &mut *self.state.lock();
        let tickets = state.by_source.extract_if((source, 0)..=(source, Ticket::MAX), |_| true);
        let events = tickets.filter_map(|(_, ticket)| state.events.remove(ticket));
        let withdrawn = events.map(|(_, event)| event).collect();
        if state.events.is_empty() {
            self.update_doorbell(state);
        }
        withdrawn
    }

    fn update_doorbell(&self, state: &mut State<T>) {
        let has_events = !state.events.is_empty();
        if (std::mem::replace(&mut state.has_rung, has_events) || has_events)
            && let Some(doorbell) = self.doorbell.upgrade()
        {
            // Wait for a concurrent ring, which must not take effect after this change. If the doorbell is
            // readable, it has already taken effect.
            if self.ringing.try_lock().is_none() && !is_readable(doorbell.as_raw_fd()) {
                drop(self.ringing.lock());
            }
            if has_events { doorbell.ring() } else { doorbell.clear() }
        }
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    use super::*;

    fn readiness(channel: &EventChannel<u64>) -> PollFlags {
        let mut fds = [PollFd::new(channel, PollFlags::IN | PollFlags::OUT)];
        let timeout = Timespec { tv_sec: if channel.queue.is_empty() { 0 } else { 30 }, tv_nsec: 0 };
        poll(&mut fds, Some(&timeout)).unwrap();
        fds[0].revents()
    }

    #[test]
    fn an_event_that_is_taken_as_it_is_pushed_leaves_the_descriptor_clear() {
        let (channel, taken) = (EventChannel::new().unwrap(), std::sync::Barrier::new(2));
        let readable = std::thread::scope(|scope| {
            scope.spawn(|| {
                for event in 0..5000 {
                    channel.queue.push(SourceId::NONE, event);
                    taken.wait();
                    taken.wait();
                }
            });
            let is_left_readable = |_: &u32| {
                while channel.queue.pop().is_none() {
                    std::thread::yield_now();
                }
                taken.wait();
                let is_readable = !readiness(&channel).is_empty();
                taken.wait();
                is_readable
            };
            (0..5000).filter(is_left_readable).count()
        });
        assert_eq!(readable, 0);
    }

    #[test]
    fn the_descriptor_is_readable_exactly_while_an_event_waits_and_events_keep_their_order() {
        let (channel, mut random) = (EventChannel::new().unwrap(), fastrand::Rng::with_seed(1));
        let mut model = std::collections::VecDeque::new();
        for event in 0..5000 {
            let source = SourceId(event % 3);
            match random.u8(..5) {
                0 | 1 => {
                    channel.queue.push(source, event);
                    model.push_back(event);
                }
                2 => assert_eq!(channel.queue.pop(), model.pop_front()),
                3 if !model.is_empty() => {
                    Doorbell::wait(channel.doorbell.as_raw_fd()).unwrap();
                    assert_eq!(channel.queue.pop(), model.pop_front());
                }
                _ => {
                    let (its, others): (Vec<_>, Vec<_>) = model.iter().partition(|&&it| it % 3 == source.0);
                    assert_eq!(channel.queue.withdraw(source), its);
                    model = others.into();
                }
            }
            assert_eq!(
                readiness(&channel),
                if model.is_empty() { PollFlags::empty() } else { PollFlags::IN }
            );
        }
    }
}
