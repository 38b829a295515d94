//! A bounded, lossless, resizable completion queue.
//!
//! An entry that does not fit is never dropped. It waits in an overflow queue together with a *hold*: the
//! producer's claim on the work-queue slot that the entry came from. The hold is dropped as soon as the entry
//! can be polled. So the overflow queue is bounded by the depths of the work queues, and a producer that
//! ignores a full CQ runs out of slots.

#![forbid(unsafe_code)]

mod notification;
mod ticket_queue;

use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Release};
#[cfg(not(loom))]
use std::sync::{Mutex, MutexGuard, atomic::AtomicBool};

#[cfg(loom)]
use loom::sync::{Mutex, MutexGuard, atomic::AtomicBool};
use notification::Notification;
pub use notification::{Arm, Wake};
pub use ticket_queue::{Ticket, TicketQueue};

/// A queue of entries `T`, with holds `H` for those that wait.
pub struct Cq<T, H> {
    state: Mutex<State<T, H>>,
    /// False while the queue is empty, so that an idle poller need not take the lock.
    occupied: AtomicBool,
}

struct State<T, H> {
    capacity: usize,
    ready: TicketQueue<T>,
    /// The entries that did not fit. Empty unless `ready` is at capacity.
    waiting: TicketQueue<Waiting<T, H>>,
    notification: Notification,
    next_ticket: Ticket,
}

struct Waiting<T, H> {
    entry: T,
    solicited: bool,
    hold: H,
}

/// A resize would have left no room for the entries that can be polled now.
#[derive(Debug, PartialEq, Eq)]
pub struct TooSmall {
    pub held: usize,
}

impl<T, H> Cq<T, H> {
    /// Creates a queue for `capacity` entries, at least one. Memory is allocated as it fills.
    pub fn new(capacity: usize) -> Self {
        let state = State {
            capacity: capacity.max(1),
            ready: TicketQueue::default(),
            waiting: TicketQueue::default(),
            notification: Notification::default(),
            next_ticket: 0,
        };
        Self { state: Mutex::new(state), occupied: AtomicBool::new(false) }
    }

    fn lock(&self) -> MutexGuard<'_, State<T, H>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn capacity(&self) -> usize {
        self.lock().capacity
    }

    /// Locks the queue for a run of pushes, which pollers see together.
    pub fn producer(&self) -> Producer<'_, T, H> {
        Producer { state: self.lock(), occupied: &self.occupied }
    }

    /// Passes up to `most` entries to `take`, oldest first, and admits waiting ones to the freed space.
    pub fn poll(&self, most: usize, mut take: impl FnMut(T)) -> (usize, Wake) {
        if !self.occupied.load(Acquire) {
            return (0, Wake::No);
        }
        let mut state = self.lock();
        let (mut count, mut wake) = (0, Wake::No);
        while count < most
            && let Some((_, entry)) = state.ready.pop()
        {
            take(entry);
            count += 1;
            if !state.waiting.is_empty() {
                wake = wake.max(state.admit());
            }
        }
        self.occupied.store(!state.ready.is_empty(), Release);
        (count, wake)
    }

    /// Changes the capacity, keeping every entry and their order.
    pub fn resize(&self, capacity: usize) -> Result<Wake, TooSmall> {
        let mut state = self.lock();
        if capacity < state.ready.len() {
            return Err(TooSmall { held: state.ready.len() });
        }
        state.capacity = capacity.max(1);
        state.ready.shrink_to(capacity);
        Ok(state.admit())
    }

    /// Requests one [`Wake`], for the next entry that `arm` matches.
    pub fn arm(&self, arm: Arm) {
        self.lock().notification.arm(arm);
    }

    pub fn is_armed(&self) -> bool {
        self.lock().notification.is_armed()
    }

    /// Cancels [`Self::arm`], and any wake-up that moderation is delaying.
    pub fn disarm(&self) {
        self.lock().notification.disarm();
    }

    /// Delays a wake-up until `count` entries have matched. The producer bounds the delay with
    /// [`Self::expire`].
    pub fn moderate(&self, count: u32) {
        self.lock().notification.moderate(count);
    }

    /// Ends the delay that a [`Wake::Soon`] began.
    pub fn expire(&self) -> Wake {
        self.lock().notification.expire()
    }

    /// Removes those of `tickets` that are waiting for room, and returns how many there were.
    pub fn withdraw(&self, tickets: impl IntoIterator<Item = Ticket>) -> usize {
        let waiting = &mut self.lock().waiting;
        tickets.into_iter().filter_map(|ticket| waiting.remove(ticket)).count()
    }

    /// Removes those of `tickets` that are ready to be polled, and returns how many there were.
    pub fn discard(&self, tickets: impl IntoIterator<Item = Ticket>) -> (usize, Wake) {
        let mut state = self.lock();
        let count = tickets.into_iter().filter_map(|ticket| state.ready.remove(ticket)).count();
        (count, state.admit())
    }

    /// Calls `look` with the entries that are ready and with those that are waiting, each oldest first.
    pub fn inspect<R>(
        &self,
        look: impl FnOnce(&mut dyn Iterator<Item = &T>, &mut dyn Iterator<Item = &T>) -> R,
    ) -> R {
        let state = self.lock();
        look(&mut state.ready.iter(), &mut state.waiting.iter().map(|waiter| &waiter.entry))
    }
}

impl<T, H> State<T, H> {
    fn has_room(&self) -> bool {
        self.ready.len() < self.capacity
    }

    fn admit(&mut self) -> Wake {
        let mut wake = Wake::No;
        while self.has_room()
            && let Some((ticket, Waiting { entry, solicited, hold })) = self.waiting.pop()
        {
            self.ready.push(ticket, entry);
            drop(hold);
            wake = wake.max(self.notification.note(solicited, true));
        }
        wake
    }
}

/// The locked queue that [`Cq::producer`] returns.
pub struct Producer<'a, T, H> {
    state: MutexGuard<'a, State<T, H>>,
    occupied: &'a AtomicBool,
}

impl<T, H> Producer<'_, T, H> {
    /// Returns true if the next entry would not have to wait.
    pub fn has_room(&self) -> bool {
        self.state.has_room()
    }

    /// Adds `entry`. If there is no room it waits, together with the result of `hold`.
    ///
    /// A waiting entry also wakes an armed queue, since only a poll can make room for it.
    #[inline]
    pub fn push(&mut self, entry: T, solicited: bool, hold: impl FnOnce() -> H) -> Wake {
        let (ticket, state) = (self.state.next_ticket, &mut *self.state);
        state.next_ticket += 1;
        if state.has_room() {
            state.ready.push(ticket, entry);
            self.occupied.store(true, Release);
        } else {
            state.waiting.push(ticket, Waiting { entry, solicited, hold: hold() });
        }
        state.notification.note(solicited, !state.has_room())
    }

    /// The ticket that the next entry gets.
    pub fn next_ticket(&self) -> Ticket {
        self.state.next_ticket
    }

    /// Returns lower bounds on the tickets of all entries, and of the waiting entries.
    pub fn fronts(&self) -> (Ticket, Ticket) {
        let waiting = self.state.waiting.front().unwrap_or(self.state.next_ticket);
        (self.state.ready.front().unwrap_or(waiting), waiting)
    }
}
