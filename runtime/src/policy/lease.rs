//! The lease: a period for which the background thread leaves the sockets to the program's threads.
//!
//! Callers may read the sockets at any time. The lease only keeps the background thread from waking for each packet
//! that they are about to take themselves, and brings it back if they stop without notice.

use std::num::NonZero;

use rxe_core::{Instant, Interval};

/// Each term is as long as the lease has been held so far, within these bounds, and is renewed halfway
/// through. A renewal moves a kernel timer, so a steady caller gets long terms, and one that may soon leave
/// gets short ones.
const SHORTEST_LEASE: Interval = Interval::from_micros(400);
pub const LONGEST_LEASE: Interval = Interval::from_micros(2000);
/// A lease that expires has kept packets waiting for up to one term. The next one may start only this many
/// terms after the expired one began, so a thread that keeps leaving stalls the device an eighth of the time
/// at most.
const TERMS_BETWEEN_EXPIRIES: u32 = 8;
/// If a second thread waits for events while a waiter holds the lease, no waiter gets it for this long. The
/// holder's event handlers would otherwise delay the other thread's packets.
const PAUSE_FOR_RIVALS: Interval = Interval::from_millis(16);

/// A number that no other living thread has.
pub type ThreadId = NonZero<u64>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The thread polls CQs. Any number of pollers share the lease.
    Poller,
    /// The thread repeatedly sleeps on a completion channel or in `epoll_wait`.
    Waiter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holder {
    pub thread: ThreadId,
    pub role: Role,
}

#[derive(Clone, Copy)]
struct Term {
    holder: Holder,
    /// When the lease was first taken.
    since: Instant,
    renewed_at: Instant,
    until: Instant,
}

impl Term {
    fn length(self) -> Interval {
        self.until.since(self.renewed_at)
    }

    fn halfway(self) -> Instant {
        self.renewed_at + self.length() / 2
    }
}

/// The answer to a caller that asks for the lease.
#[derive(Clone, Copy, Debug)]
pub struct Renewal {
    /// When to ask again, whether or not the lease was granted.
    pub next_at: Instant,
    /// The background thread's timer is to be moved to this time.
    pub timer: Option<Instant>,
}

/// What the background thread is to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    Serve,
    StandBy { until: Instant },
}

#[derive(Default)]
pub struct Lease {
    term: Option<Term>,
    is_standing_by: bool,
    /// The earliest time at which any thread may take the lease again. The next field applies to waiters
    /// only.
    not_before: Instant,
    no_waiter_before: Instant,
}

impl Lease {
    pub fn holder(&self) -> Option<Holder> {
        self.term.map(|term| term.holder)
    }

    /// Grants or renews the lease for a caller that is doing a round.
    pub fn renew(&mut self, holder: Holder, now: Instant) -> Renewal {
        let current = self.term.filter(|term| now < term.until);
        let not_before = match (holder.role, current) {
            (Role::Waiter, Some(term)) if term.holder.thread != holder.thread => term.until,
            (_, Some(term)) if term.holder.role == holder.role => term.halfway(),
            (_, Some(_)) => now,
            (Role::Waiter, None) => self.not_before.max(self.no_waiter_before),
            (Role::Poller, None) => self.not_before,
        };
        if now < not_before {
            return Renewal { next_at: not_before, timer: None };
        }
        let since = current.map_or(now, |term| term.since);
        let until = now + now.since(since).clamp(SHORTEST_LEASE, LONGEST_LEASE);
        let term = Term { holder, since, renewed_at: now, until };
        self.term = Some(term);
        Renewal { next_at: term.halfway(), timer: self.is_standing_by.then_some(until) }
    }

    /// Called when `thread` is about to sleep without serving the sockets. Returns true if the background
    /// thread must be woken.
    pub fn release(&mut self, thread: ThreadId, now: Instant) -> bool {
        match self.holder() {
            Some(holder) if holder.thread == thread => {}
            Some(Holder { role: Role::Waiter, .. }) => self.no_waiter_before = now + PAUSE_FOR_RIVALS,
            _ => return false,
        }
        self.term = None;
        self.is_standing_by
    }

    /// Expires the lease if it is due, and returns the background thread's duty. Called each time that thread
    /// wakes.
    pub fn duty(&mut self, now: Instant) -> Duty {
        if let Some(term) = self.term.take_if(|term| term.until <= now)
            && self.is_standing_by
        {
            self.not_before = term.since + term.length() * TERMS_BETWEEN_EXPIRIES;
        }
        self.is_standing_by = self.term.is_some();
        self.term.map_or(Duty::Serve, |term| Duty::StandBy { until: term.until })
    }
}
