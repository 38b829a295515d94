//! Programs that sleep on completion events.
//!
//! A thread that blocks on a channel, or in `epoll_wait`, serves the sockets itself. That saves a wake-up for
//! each message, and keeps the QPs in one CPU's cache.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Condvar};
use std::time::Duration;

use rxe_core::Instant;
use urxe_net::{Doorbell, Port, Readiness};

use super::doorbells::Deferral;
use super::ownership::{Input, Owner, Role};
use super::polling::{skip_next_looks, this_thread};
use super::spin::Spin;
use super::timing::{LONGEST_WAIT, SHORTEST_LEASE, WAITS_AFTER_EXPIRY, WAITS_TO_CLAIM};
use super::unread::UnreadEvents;
use super::{Arrivals, AtomicInstant, Engine};
use crate::sync::{Mutex, MutexGuard};

pub(super) struct Waits {
    /// The thread that last waited, how many more quick waits it takes to claim, and when it last
    /// began one or read an event.
    thread: AtomicU64,
    needed: AtomicU32,
    last_at: AtomicInstant,
    /// Whether that wait was on a descriptor of the program's.
    is_event_loop: AtomicBool,
    /// Held by the one wait that serves. Others only try it.
    serving: Mutex<(Readiness, Spin)>,
    pub unread: UnreadEvents,
    /// Where that wait sleeps until its claim is granted.
    grant: (Mutex<()>, Condvar),
}

impl Waits {
    pub fn new(port: &Arc<Port>) -> Self {
        let (thread, needed, last_at, is_event_loop, unread, grant) = Default::default();
        Self {
            thread,
            needed,
            last_at,
            is_event_loop,
            unread,
            grant,
            serving: Mutex::new((Readiness::new(port.clone()), Spin::default())),
        }
    }

    /// The thread that waited has stayed away, so it may be one that also sleeps in other calls.
    pub fn note_expiry(&self) {
        self.needed.store(WAITS_AFTER_EXPIRY, Relaxed);
    }

    pub fn note_grant(&self) {
        drop(self.grant.0.lock());
        self.grant.1.notify_one();
    }

    fn start_over(&self) {
        self.needed.fetch_max(WAITS_TO_CLAIM, Relaxed);
    }

    #[inline]
    fn are_this_threads(&self) -> bool {
        self.thread.load(Relaxed) == this_thread().get()
    }
}

/// When the requests of a post leave.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Departure {
    Now,
    /// With the next round of any thread, if more posts are likely to follow.
    Gathered,
    /// With the next round of the thread that raised the events, together with the replies to the others.
    AfterEvents,
}

/// What a thread is about to sleep on.
#[derive(Clone, Copy)]
pub(crate) enum Awaited<'a> {
    Channel(&'a Arc<Doorbell>),
    /// One of the program's, which is readable once any of its channels is.
    Descriptor(BorrowedFd<'a>),
}

impl AsFd for Awaited<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Channel(doorbell) => doorbell.as_fd(),
            Self::Descriptor(fd) => *fd,
        }
    }
}

/// A wait that has claimed the sockets.
pub(crate) struct Wait<'a> {
    engine: &'a Engine,
    serving: MutexGuard<'a, (Readiness, Spin)>,
    awaited: Awaited<'a>,
    now: Instant,
    /// When the next round is due if no packet comes.
    due: Instant,
}

impl Engine {
    /// A CQ is being armed, so its thread is about to sleep.
    pub fn note_arm(&self) {
        self.polls.reset();
        if self.waits.are_this_threads() {
            self.apply(Input::ArmByWaiter);
        } else {
            self.leave_to_background();
        }
    }

    pub fn leave_to_background(&self) {
        self.waits.start_over();
        self.apply(Input::Release);
    }

    pub fn note_event_read(&self) {
        if self.is_waiter() {
            skip_next_looks();
        }
        // One wait may bring so many events that they take long to work through.
        if self.waits.are_this_threads() {
            self.waits.last_at.store(self.now(), Relaxed);
        }
        self.waits.unread.note_read();
    }

    #[inline]
    pub fn departure(&self) -> Departure {
        match self.ownership.owner() {
            Owner::Callers(Role::Poller) => Departure::Gathered,
            Owner::Callers(Role::Waiter) if !self.waits.are_this_threads() => Departure::Now,
            Owner::Callers(Role::Waiter) | Owner::Background if self.waits.unread.any() => {
                Departure::AfterEvents
            }
            Owner::Callers(Role::Waiter) => Departure::Gathered,
            Owner::Background if !self.schedule.is_asleep.load(Relaxed) => Departure::Gathered,
            _ => Departure::Now,
        }
    }

    /// Does `work`, and counts the events that it raises if this thread's event loop is going to read them.
    #[inline]
    pub(super) fn counting_events<R>(&self, work: impl FnOnce() -> R) -> R {
        let deferral = (self.waits.is_event_loop.load(Relaxed) && self.is_waiter()).then(Deferral::begin);
        let result = work();
        if let Some(deferral) = deferral {
            self.waits.unread.note_raised(deferral.take(|doorbell| doorbell.ring()));
        }
        result
    }

    /// Offering the CPU instead could give it to a busy program for a whole time slice, and so lose the lease.
    fn wait_for_grant(&self) {
        let (lock, granted) = &self.waits.grant;
        let is_pending = |(): &mut ()| matches!(self.ownership.owner(), Owner::Claimed(_));
        drop(granted.wait_timeout_while(lock.lock(), SHORTEST_LEASE.into(), is_pending));
    }

    /// Whether this thread has the sockets from its earlier waits.
    pub fn is_waiter(&self) -> bool {
        self.ownership.owner() == Owner::Callers(Role::Waiter) && self.waits.are_this_threads()
    }

    /// This thread is about to block until an event. If it gets no [`Wait`], the background thread serves.
    pub fn begin_wait<'a>(&'a self, awaited: Awaited<'a>) -> Option<Wait<'a>> {
        let (Waits { thread, needed, last_at, is_event_loop, serving, unread, .. }, now) =
            (&*self.waits, self.now());
        let is_quick = now.since(last_at.swap(now, Relaxed)) < LONGEST_WAIT;
        let is_same = thread.swap(this_thread().get(), Relaxed) == this_thread().get();
        if !(is_quick && is_same) {
            self.waits.start_over();
        }
        let left = needed.load(Relaxed).saturating_sub(1);
        needed.store(left, Relaxed);
        self.polls.reset();
        let serving = if left == 0 { serving.try_lock() } else { None };
        self.apply(if serving.is_some() { Input::Claim(Role::Waiter) } else { Input::Release });
        let mut serving = serving?;
        serving.1.resume(now);
        is_event_loop.store(matches!(awaited, Awaited::Descriptor(_)), Relaxed);
        if matches!(awaited, Awaited::Channel(_)) {
            unread.forget();
        }
        Some(Wait { engine: self, serving, awaited, now, due: now })
    }
}

/// Its rounds give true if they have raised an event for the awaited channel and not rung it: that event is
/// the caller's to take.
impl Wait<'_> {
    /// One round, which does not sleep.
    pub fn look(&mut self) -> bool {
        self.round(false)
    }

    /// Serves the sockets until `has_event`, or for a short while and at most `limit`. After false, the
    /// caller may sleep.
    pub fn serve(mut self, mut has_event: impl FnMut() -> bool, limit: Duration) -> bool {
        let (engine, end) = (self.engine, (self.now + limit).min(self.now + LONGEST_WAIT));
        // The thread has found nothing to do, so it does not read those events.
        engine.waits.unread.forget();
        while !has_event() {
            let owner = engine.ownership.owner();
            if self.now >= end || owner == Owner::Background {
                engine.apply(Input::Release);
                break;
            }
            let (sockets, spin) = &mut *self.serving;
            if !owner.is_callers() {
                engine.wait_for_grant();
            } else if spin.should_yield() || engine.waits_for_a_lane(self.now) {
                std::thread::yield_now();
            }
            let sleeps = !spin.is_on() && owner.is_callers() && self.now < self.due;
            if sleeps {
                sockets.wait(self.awaited.as_fd(), self.due.min(end) - self.now);
            }
            if self.round(sleeps) {
                return true;
            }
        }
        false
    }

    fn round(&mut self, has_slept: bool) -> bool {
        let (engine, (sockets, spin), deferral) = (self.engine, &mut *self.serving, Deferral::begin());
        let mut arrivals = Arrivals::new(engine);
        let received = engine.ownership.try_read().map_or(0, |mut receiver| match has_slept {
            true => receiver.read_ready(sockets, &mut arrivals),
            false => receiver.poll(&mut arrivals),
        });
        self.now = arrivals.finish();
        engine.catch_up(self.now, || engine.ownership.try_read());
        engine.hca.progress(self.now);
        self.due = engine.end_round(self.now).min(engine.hca.deadline());
        spin.note(self.now, received > 0);

        let mut is_raised = false;
        let raised = deferral.take(|rung| match self.awaited {
            Awaited::Channel(own) if !is_raised && Arc::ptr_eq(&rung, own) => is_raised = true,
            _ => rung.ring(),
        });
        if matches!(self.awaited, Awaited::Descriptor(_)) {
            engine.waits.unread.note_raised(raised);
        }
        is_raised
    }
}
