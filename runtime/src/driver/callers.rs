//! Stores the policy's state: each thread's part in thread-local storage, and the lease under a lock.

use std::cell::{Cell, RefCell};
use std::num::NonZero;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rxe_core::Instant;

use super::Engine;
use crate::os::sync::Mutex;
use crate::policy::{Caller, CqId, Duty, Holder, Idling, Lease, Role, ThreadId};

/// A thread keeps call history for this many devices. Devices that collide reset each other's history, and
/// their background threads then do the work.
const DEVICES: usize = 4;
/// A thread's id is an aligned address, so its low bit is free to mark the waiter role.
const WAITER: u64 = 1;

thread_local! {
    /// This thread's state for each device, tagged with the device's number.
    static CALLERS: RefCell<[(u64, Caller); DEVICES]> = const { RefCell::new([(0, Caller::NEW); DEVICES]) };
    static IDLING: Cell<Idling> = const { Cell::new(Idling::NEW) };
}

pub(super) struct Callers {
    /// Identifies the device. The process never reuses it.
    number: u64,
    lease: Mutex<Lease>,
    /// A copy of the lease's holder, or zero, that calls read without the lock. A stale value is harmless: a
    /// post then waits for the background thread, or is sent without batching.
    holder: AtomicU64,
}

impl Callers {
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self { number: NEXT.fetch_add(1, Relaxed), lease: Mutex::default(), holder: AtomicU64::new(0) }
    }

    /// Calls `work` with this thread's state for the device. `work` must not call a verb.
    #[inline]
    pub fn with_own<T>(&self, work: impl FnOnce(&mut Caller) -> T) -> T {
        CALLERS.with_borrow_mut(|callers| {
            let (number, caller) = &mut callers[self.number as usize % DEVICES];
            if *number != self.number {
                (*number, *caller) = (self.number, Caller::NEW);
            }
            work(caller)
        })
    }

    #[inline]
    pub fn holder(&self) -> Option<Holder> {
        let word = self.holder.load(Relaxed);
        let role = if word & WAITER == 0 { Role::Poller } else { Role::Waiter };
        Some(Holder { thread: NonZero::new(word & !WAITER)?, role })
    }

    /// Returns the role in which this thread holds the lease, if it does.
    #[inline]
    pub fn own_role(&self) -> Option<Role> {
        self.holder().filter(|holder| holder.thread == this_thread()).map(|holder| holder.role)
    }

    fn with_lease<T>(&self, work: impl FnOnce(&mut Lease) -> T) -> T {
        let mut lease = self.lease.lock();
        let outcome = work(&mut lease);
        let word = |Holder { thread, role }| thread.get() | if role == Role::Waiter { WAITER } else { 0 };
        self.holder.store(lease.holder().map_or(0, word), Relaxed);
        outcome
    }
}

impl Engine {
    pub(super) fn renew_lease(&self, role: Role, now: Instant) {
        let renewal = self.callers.with_lease(|lease| {
            let renewal = lease.renew(Holder { thread: this_thread(), role }, now);
            // Set the timer under the lock, so that it is never postponed after the background thread has
            // resumed.
            if let Some(at) = renewal.timer {
                self.timer.set(at, self);
            }
            renewal
        });
        self.callers.with_own(|caller| caller.note_renewal(renewal));
    }

    /// Called when this thread is about to sleep without serving the sockets.
    pub(super) fn release_lease(&self) {
        let Some(holder) = self.callers.holder() else { return };
        if holder.thread == this_thread() {
            self.callers.with_own(Caller::note_release);
        }
        if self.callers.with_lease(|lease| lease.release(this_thread(), self.now())) {
            self.port.wake();
        }
    }

    /// Returns the background thread's next duty, given its `last` one.
    pub(super) fn next_duty(&self, last: Duty, now: Instant) -> Duty {
        if last == Duty::Serve && self.callers.holder().is_none() {
            return Duty::Serve;
        }
        self.callers.with_lease(|lease| {
            let duty = lease.duty(now);
            if let Duty::StandBy { until } = duty {
                self.timer.set(until, self);
            }
            duty
        })
    }

    /// Ends a poll, and yields the CPU if the thread does nothing but poll.
    #[inline]
    pub(super) fn yield_if_idle(&self, cq: CqId, has_found: bool, time: Range<Instant>) {
        let absolute = |at: Instant| Instant::from_nanos(self.clock.absolute(at.as_nanos()));
        let mut idling = IDLING.get();
        if idling.poll(cq, has_found, absolute(time.start)..absolute(time.end)) {
            std::thread::yield_now();
            idling.resume(absolute(self.now()));
        }
        IDLING.set(idling);
    }
}

#[inline]
pub(super) fn this_thread() -> ThreadId {
    IDLING.with(|own| NonZero::new(std::ptr::from_ref(own).addr() as u64).unwrap_or(NonZero::<u64>::MAX))
}
