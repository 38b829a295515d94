//! A lane, with what other threads may know of it and leave for it without its lock.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::backlog::Backlog;
use crate::sync::{Mutex, MutexGuard};
use rxe_core::Instant;
use rxe_core::lane::Lane;

pub(super) struct LaneCell {
    /// With an empty backlog, to swap for a full one.
    lane: CachePadded<Mutex<(Lane, Backlog)>>,
    /// The lane's deadline when it was last unlocked.
    deadline: AtomicU64,
    /// The same of its earliest timer.
    timer: AtomicU64,
    has_backlog: AtomicBool,
    backlog: CachePadded<Mutex<Backlog>>,
    /// The thread that last polled a CQ of the lane's, and when.
    attendant: CachePadded<(AtomicU64, AtomicU64)>,
}

impl LaneCell {
    pub fn new(lane: Lane) -> Self {
        let (has_backlog, backlog, attendant) = Default::default();
        let lane = Mutex::new((lane, Backlog::default())).into();
        let [deadline, timer] = [(); 2].map(|()| Instant::NEVER.as_nanos().into());
        Self { lane, deadline, timer, has_backlog, backlog, attendant }
    }

    #[inline]
    pub fn lock(&self) -> Locked<'_> {
        Locked { guard: self.lane.lock(), cell: self }
    }

    #[inline]
    pub fn try_lock(&self) -> Option<Locked<'_>> {
        self.lane.try_lock().map(|guard| Locked { guard, cell: self })
    }

    #[inline]
    pub fn deadline(&self) -> Instant {
        Instant::from_nanos(if self.has_backlog() { 0 } else { self.deadline.load(SeqCst) })
    }

    #[inline]
    pub fn timer(&self) -> Instant {
        Instant::from_nanos(self.timer.load(Relaxed))
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.has_backlog.load(SeqCst)
    }

    /// For adding to it, which makes the lane due.
    pub fn backlog(&self) -> MutexGuard<'_, Backlog> {
        let backlog = self.backlog.lock();
        self.has_backlog.store(true, SeqCst);
        backlog
    }

    #[inline]
    pub fn attend(&self, thread: u64, now: Instant) {
        self.attendant.0.store(thread, Relaxed);
        self.attendant.1.store(now.as_nanos(), Relaxed);
    }

    /// Whether a thread other than `thread` has attended to it within `period`.
    #[inline]
    pub fn is_anothers(&self, thread: u64, now: Instant, period: Duration) -> bool {
        let (attendant, at) = (self.attendant.0.load(Relaxed), self.attendant.1.load(Relaxed));
        attendant != 0 && attendant != thread && now < Instant::from_nanos(at) + period
    }
}

/// A locked lane, which shows its deadline as it is unlocked.
pub(super) struct Locked<'a> {
    guard: MutexGuard<'a, (Lane, Backlog)>,
    cell: &'a LaneCell,
}

impl Locked<'_> {
    /// Receives the backlog, and gives whether [`Lane::receive`] said so of any packet.
    #[inline]
    pub fn receive_backlog(&mut self) -> bool {
        if !self.cell.has_backlog() {
            return false;
        }
        let (lane, taken) = &mut *self.guard;
        {
            let mut backlog = self.cell.backlog.lock();
            std::mem::swap(&mut *backlog, taken);
            self.cell.has_backlog.store(false, SeqCst);
        }
        let mut has_write = false;
        taken.drain(|envelope, identification, bytes| {
            has_write |= lane.receive(envelope, identification, bytes)
        });
        has_write
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        self.finish_receiving();
        self.cell.timer.store(self.timer().as_nanos(), Relaxed);
        let deadline = self.deadline().as_nanos();
        if deadline != self.cell.deadline.load(SeqCst) {
            self.cell.deadline.store(deadline, SeqCst);
        }
    }
}

impl Deref for Locked<'_> {
    type Target = Lane;

    fn deref(&self) -> &Lane {
        &self.guard.0
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Lane {
        &mut self.guard.0
    }
}
