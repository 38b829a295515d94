//! Programs that sleep on completion events.
//!
//! A thread that blocks in the library serves the sockets itself, which saves a wake-up for each
//! message. One that sleeps in `epoll` needs the background thread.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::time::Duration;

use urxe_net::{Doorbell, Port, Readiness};

use super::doorbells::Deferral;
use super::ownership::{Input, Owner, Role};
use super::polling::this_thread;
use super::spin::Spin;
use super::timing::{LONGEST_WAIT, WAITS_TO_CLAIM};
use super::{Arrivals, AtomicInstant, Engine};
use crate::sync::{Mutex, MutexGuard};

pub(super) struct Waits {
    /// The thread that last waited, how many waits it has begun in quick succession, and when the last.
    thread: AtomicU64,
    count: AtomicU32,
    last_at: AtomicInstant,
    /// Held by the one wait that serves. Others only try it.
    serving: Mutex<(Readiness, Spin)>,
    /// About how many of the events that the background thread has lately raised are still unread.
    pub unread: AtomicUsize,
}

impl Waits {
    pub fn new(port: &Arc<Port>) -> Self {
        let (thread, count, last_at, unread) = Default::default();
        Self {
            thread,
            count,
            last_at,
            unread,
            serving: Mutex::new((Readiness::new(port.clone()), Spin::default())),
        }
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
    /// With this thread's next poll or wait, if more are likely to follow.
    Gathered,
    /// With the background thread's next round, together with the replies to other events.
    Background,
}

/// A wait that has claimed the sockets.
pub(crate) struct Wait<'a> {
    engine: &'a Engine,
    serving: MutexGuard<'a, (Readiness, Spin)>,
}

impl Engine {
    /// A CQ is being armed, so its thread is about to sleep.
    pub fn note_arm(&self) {
        self.polls.reset();
        if self.waits.are_this_threads() {
            self.apply(Input::ArmByWaiter);
        } else {
            self.waits.count.store(0, Relaxed);
            self.apply(Input::Release);
        }
    }

    pub fn note_event_read(&self) {
        let _ = self.waits.unread.fetch_update(Relaxed, Relaxed, |unread| unread.checked_sub(1));
    }

    #[inline]
    pub fn departure(&self) -> Departure {
        match self.ownership.owner() {
            Owner::Callers(Role::Poller) => Departure::Gathered,
            Owner::Callers(Role::Waiter) if self.waits.are_this_threads() => Departure::Gathered,
            Owner::Background if self.waits.unread.load(Relaxed) > 0 => Departure::Background,
            _ => Departure::Now,
        }
    }

    /// This thread is about to block until an event. If it gets no [`Wait`], the background thread serves.
    pub fn begin_wait(&self) -> Option<Wait<'_>> {
        let (Waits { thread, count, last_at, serving, .. }, now) = (&*self.waits, self.now());
        let is_quick = now - last_at.swap(now, Relaxed) < LONGEST_WAIT;
        let is_same = thread.swap(this_thread().get(), Relaxed) == this_thread().get();
        let streak = if is_quick && is_same { count.load(Relaxed).saturating_add(1) } else { 1 };
        count.store(streak, Relaxed);
        self.polls.reset();
        let serving = if streak >= WAITS_TO_CLAIM { serving.try_lock() } else { None };
        self.apply(if serving.is_some() { Input::Claim(Role::Waiter) } else { Input::Release });
        Some(Wait { engine: self, serving: serving? })
    }
}

impl Wait<'_> {
    /// Serves the sockets until `has_event`, or for a short while and at most `limit`.
    ///
    /// Gives true if this thread raised an event for `doorbell`, and has not rung it: that event is the
    /// caller's to take. Otherwise the caller may sleep on the doorbell.
    pub fn serve(mut self, doorbell: &Arc<Doorbell>, has_event: impl Fn() -> bool, limit: Duration) -> bool {
        let (engine, deferral) = (self.engine, Deferral::begin());
        let (sockets, spin) = &mut *self.serving;
        let mut now = engine.now();
        let end = now + limit.min(LONGEST_WAIT);
        let mut wake_at = now;
        spin.resume(now);
        while now < end && engine.ownership.owner() != Owner::Background {
            if has_event() {
                return false;
            }
            let sleeps = !spin.is_on() && now < wake_at;
            if sleeps {
                sockets.wait(doorbell.as_fd(), wake_at - now);
            }
            let mut arrivals = Arrivals::new(engine);
            let received = engine.ownership.try_read().map(|mut receiver| match sleeps {
                true => receiver.read_ready(sockets, &mut arrivals),
                false => receiver.poll(&mut arrivals),
            });
            now = arrivals.finish();
            engine.catch_up(now, || engine.ownership.try_read());
            engine.hca.progress(now);
            wake_at = engine.end_round(now).min(engine.hca.deadline()).min(end);
            spin.note(now, received > Some(0));

            let mut is_raised = false;
            deferral.take(|rung| match !is_raised && Arc::ptr_eq(&rung, doorbell) {
                true => is_raised = true,
                false => rung.ring(),
            });
            if is_raised {
                return true;
            }
            if received.is_none() || spin.should_yield() || engine.waits_for_a_lane(now) {
                std::thread::yield_now();
            }
        }
        engine.apply(Input::Release);
        false
    }
}
