//! Which thread works in which lane.
//!
//! A thread that polls a CQ serves the lanes that complete on it, and other threads leave those lanes alone.
//! So threads with their own CQs contend only for the socket.

use std::num::NonZero;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::Adapter;
use super::cell::LaneCell;
use rxe_core::{Cq, Instant, Interval};

/// How long a lane's work is left to the thread that polled it last.
const LANE_AFFINITY: Interval = Interval::from_micros(100);
/// How long after its last poll a thread still counts as a poller.
const POLLER_TIMEOUT: Interval = Interval::from_millis(10);

/// A thread that is polling a CQ.
#[derive(Clone, Copy, Debug)]
pub struct Poller {
    thread: u64,
    /// A bit for each lane that completes on that CQ.
    lanes: u32,
}

impl Poller {
    /// `thread` is any number that no other living thread uses.
    #[inline]
    pub fn new(thread: NonZero<u64>, cq: &Cq) -> Self {
        Self { thread: thread.get(), lanes: cq.lanes.load(Relaxed) }
    }
}

impl Adapter {
    /// Returns when [`Self::progress`] is next needed, if no packet arrives first.
    #[inline]
    pub fn deadline(&self) -> Instant {
        self.lanes_in_use().iter().map(LaneCell::deadline).min().unwrap_or(Instant::NEVER)
    }

    /// Returns true if an expired timer is held back until [`Self::caught_up`] is called.
    #[inline]
    pub fn needs_catch_up(&self, now: Instant) -> bool {
        let read_until = Instant::from_nanos(self.read_until.load(Relaxed));
        self.lanes_in_use().iter().map(LaneCell::timer).any(|timer| read_until < timer && timer <= now)
    }

    /// Records that every packet which reached the sockets by `at` has been read. Timers run no further than
    /// this, so that none fires while its answer is still in a socket.
    #[inline]
    pub fn caught_up(&self, at: Instant) {
        self.read_until.fetch_max(at.as_nanos(), SeqCst);
    }

    /// Processes backlogs, runs timers and sends what is waiting. Skips any lane that another thread has
    /// locked.
    pub fn progress(&self, now: Instant) {
        self.lanes_in_use()
            .iter()
            .filter(|cell| cell.deadline() <= now)
            .for_each(|cell| _ = self.serve(cell, now));
    }

    /// Like [`Self::progress`], but skips lanes that other threads are polling. Returns true if a backlog
    /// finished an RDMA WRITE that raises no completion.
    #[inline]
    pub fn progress_for(&self, poller: Poller, now: Instant) -> bool {
        let mut has_write = false;
        for (index, cell) in self.lanes_in_use().iter().enumerate() {
            let is_own = poller.lanes & 1 << index != 0;
            if is_own {
                cell.note_poller(poller.thread, now);
            }
            if cell.deadline() <= now
                && (is_own || !cell.is_polled_by_other(poller.thread, now, LANE_AFFINITY))
            {
                has_write |= self.serve(cell, now);
            }
        }
        has_write
    }

    /// Sends what is waiting in every lane, blocking on each lane's lock.
    pub fn run_all(&self, now: Instant) {
        for mut lane in self.lanes_in_use().iter().map(LaneCell::lock) {
            if lane.is_due() {
                lane.set_time(now);
                lane.run();
            }
        }
    }

    /// Returns true if any lane is locked at this moment.
    pub fn is_busy(&self) -> bool {
        self.lanes_in_use().iter().any(|cell| cell.try_lock().is_none())
    }

    #[inline]
    pub(super) fn has_other_pollers(&self, poller: Poller, now: Instant) -> bool {
        self.lanes_in_use().iter().any(|cell| cell.is_polled_by_other(poller.thread, now, POLLER_TIMEOUT))
    }

    fn serve(&self, cell: &LaneCell, now: Instant) -> bool {
        // Load `read_until` before taking the backlog, which then has every packet that arrived by that time.
        cell.serve(now, Instant::from_nanos(self.read_until.load(SeqCst)))
    }
}
