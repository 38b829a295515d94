//! A bounded, lossless, resizable completion queue.
//!
//! An entry that does not fit is never dropped. It waits in line together with a *hold*: the
//! producer's claim on the slot that the work came from. The hold is dropped at the moment the
//! entry can be polled. So the line is no longer than the work queues are deep, and a producer
//! that ignores a full queue runs out of slots.

#![forbid(unsafe_code)]

mod line;
mod notification;

use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Release};
#[cfg(not(loom))]
use std::sync::{Mutex, MutexGuard, atomic::AtomicBool};

pub use line::{Line, Ticket};
#[cfg(loom)]
use loom::sync::{Mutex, MutexGuard, atomic::AtomicBool};
use notification::Notification;
pub use notification::{Arm, Wake};

/// A queue of entries `T`, with holds `H` for those that wait.
pub struct Cq<T, H> {
    state: Mutex<State<T, H>>,
    /// Spares an idle poller the lock.
    occupied: AtomicBool,
}

struct State<T, H> {
    capacity: usize,
    ready: Line<T>,
    /// Not empty only while `ready` is at capacity.
    waiting: Line<Waiting<T, H>>,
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
    /// A queue for `capacity` entries, at least one. Memory is taken as it fills.
    pub fn new(capacity: usize) -> Self {
        let (ready, waiting, notification, next_ticket) = Default::default();
        let state = State { capacity: capacity.max(1), ready, waiting, notification, next_ticket };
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

    /// Gives up to `most` entries to `take`, oldest first, and lets waiting ones in behind them.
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

    /// Asks for one [`Wake`], for the next entry that `arm` matches.
    pub fn arm(&self, arm: Arm) {
        self.lock().notification.arm(arm);
    }

    pub fn is_armed(&self) -> bool {
        self.lock().notification.is_armed()
    }

    /// Takes back [`Self::arm`], and any wake-up that moderation holds.
    pub fn disarm(&self) {
        self.lock().notification.disarm();
    }

    /// Lets a wake-up wait for `count` entries. The producer bounds the delay with [`Self::expire`].
    pub fn moderate(&self, count: u32) {
        self.lock().notification.moderate(count);
    }

    /// Ends the delay that a [`Wake::Soon`] began.
    pub fn expire(&self) -> Wake {
        self.lock().notification.expire()
    }

    /// Takes out those of these entries that wait, and counts them.
    pub fn withdraw(&self, tickets: impl IntoIterator<Item = Ticket>) -> usize {
        let waiting = &mut self.lock().waiting;
        tickets.into_iter().filter_map(|ticket| waiting.remove(ticket)).count()
    }

    /// Takes out those of these entries that could be polled, and counts them.
    pub fn discard(&self, tickets: impl IntoIterator<Item = Ticket>) -> (usize, Wake) {
        let mut state = self.lock();
        let count = tickets.into_iter().filter_map(|ticket| state.ready.remove(ticket)).count();
        (count, state.admit())
    }

    /// Shows `look` the entries that can be polled and then those that wait, oldest first.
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

/// The locked queue, as [`Cq::producer`] gives it.
pub struct Producer<'a, T, H> {
    state: MutexGuard<'a, State<T, H>>,
    occupied: &'a AtomicBool,
}

impl<T, H> Producer<'_, T, H> {
    /// Whether the next entry could be polled at once.
    pub fn has_room(&self) -> bool {
        self.state.has_room()
    }

    /// Adds `entry`. If there is no room it waits, with what `hold` gives.
    ///
    /// A waiting entry wakes an armed queue too: only a poll can let it in.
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

    /// No entry has a lower ticket than the first of these, and no waiting one than the second.
    pub fn fronts(&self) -> (Ticket, Ticket) {
        let waiting = self.state.waiting.front().unwrap_or(self.state.next_ticket);
        (self.state.ready.front().unwrap_or(waiting), waiting)
    }
}
