//! Which thread works in which lane.
//!
//! A thread that polls a CQ attends to the lanes that complete on it, and others keep out of those.
//! So threads with their own CQs meet only at the socket.

use std::num::NonZero;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::Hca;
use super::cell::LaneCell;
use rxe_core::{Cq, Instant, Interval};

/// How long a lane's work is left to the thread that attended to it last.
const ATTENDANCE: Interval = Interval::from_micros(100);
/// How long a thread counts as one of those that poll.
const PRESENCE: Interval = Interval::from_millis(10);

/// A thread at work in the device.
#[derive(Clone, Copy, Debug)]
pub struct Poller {
    thread: u64,
    /// A bit for each lane that completes on the CQ that it polls.
    lanes: u32,
}

impl Poller {
    /// `thread` is any number that no other living thread uses.
    #[inline]
    pub fn new(thread: NonZero<u64>, cq: &Cq) -> Self {
        Self { thread: thread.get(), lanes: cq.lanes.load(Relaxed) }
    }
}

impl Hca {
    /// When [`Self::progress`] is next needed, if no packet comes first.
    #[inline]
    pub fn deadline(&self) -> Instant {
        self.lanes_in_use().iter().map(LaneCell::deadline).min().unwrap_or(Instant::NEVER)
    }

    /// Whether a timer is due that waits for [`Self::caught_up`].
    #[inline]
    pub fn needs_catch_up(&self, now: Instant) -> bool {
        let read_until = Instant::from_nanos(self.read_until.load(Relaxed));
        self.lanes_in_use().iter().map(LaneCell::timer).any(|timer| read_until < timer && timer <= now)
    }

    /// Every packet that had reached the sockets by `at` has been handed over. Timers run no further
    /// than this, so none fires while its answer lies unread.
    #[inline]
    pub fn caught_up(&self, at: Instant) {
        self.read_until.fetch_max(at.as_nanos(), SeqCst);
    }

    /// Works off backlogs, acts on timers and sends what waits to be sent. A lane that another
    /// thread is in is left to it.
    pub fn progress(&self, now: Instant) {
        self.lanes_in_use()
            .iter()
            .filter(|cell| cell.deadline() <= now)
            .for_each(|cell| _ = self.serve(cell, now));
    }

    /// As [`Self::progress`], but for the lanes that other threads attend to. Gives what
    /// [`Receiving::has_write`](super::Receiving::has_write) would of the backlogs.
    #[inline]
    pub fn progress_for(&self, poller: Poller, now: Instant) -> bool {
        let mut has_write = false;
        for (index, cell) in self.lanes_in_use().iter().enumerate() {
            let is_own = poller.lanes & 1 << index != 0;
            if is_own {
                cell.attend(poller.thread, now);
            }
            if cell.deadline() <= now && (is_own || !cell.is_anothers(poller.thread, now, ATTENDANCE)) {
                has_write |= self.serve(cell, now);
            }
        }
        has_write
    }

    /// Sends what waits to be sent in every lane, and waits for any thread that is in one.
    pub fn run_all(&self, now: Instant) {
        for mut lane in self.lanes_in_use().iter().map(LaneCell::lock) {
            if lane.is_due() {
                lane.set_time(now);
                lane.run();
            }
        }
    }

    /// Whether a thread is in a lane just now.
    pub fn is_busy(&self) -> bool {
        self.lanes_in_use().iter().any(|cell| cell.try_lock().is_none())
    }

    #[inline]
    pub(super) fn has_company(&self, poller: Poller, now: Instant) -> bool {
        self.lanes_in_use().iter().any(|cell| cell.is_anothers(poller.thread, now, PRESENCE))
    }

    fn serve(&self, cell: &LaneCell, now: Instant) -> bool {
        // Read first: all that had arrived by then is in the backlog that the lane takes.
        cell.serve(now, Instant::from_nanos(self.read_until.load(SeqCst)))
    }
}
