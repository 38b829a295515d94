//! Detects a thread that does nothing but poll.
//!
//! With more pollers than CPUs, such a thread may be keeping the peer that it waits for off the CPU, so it
//! should yield. A thread that works between its polls must not: beside a busy process, each yield costs it a
//! whole time slice.

use std::ops::Range;

use rxe_core::{Instant, Interval};

use super::CqId;

/// A gap between two polls counts as work if it is longer than both this and half the previous poll. The
/// second bound is for slow machines.
const LONGEST_GAP: Interval = Interval::from_nanos(500);
const POLLS_BETWEEN_YIELDS: u32 = 32;

/// A thread's latest run of empty polls with no work between them, on any devices.
#[derive(Clone, Copy)]
pub struct Idling {
    /// The run continues if the next poll begins by this time.
    next_by: Instant,
    polls: u32,
    /// One of the run's CQs. Polling it again sets `is_cycling`, since a single pass over many CQs is not a
    /// spin.
    marked: CqId,
    is_cycling: bool,
}

impl Idling {
    pub const NEW: Self = Self { next_by: Instant::from_nanos(0), polls: 0, marked: 0, is_cycling: false };

    /// Records a poll of `cq` that lasted for `time`. Returns true if the thread should yield.
    #[inline]
    pub fn poll(&mut self, cq: CqId, has_found: bool, time: Range<Instant>) -> bool {
        if has_found || time.start > self.next_by {
            *self = Self::NEW;
        }
        self.next_by = time.end + (time.end.since(time.start) / 2).max(LONGEST_GAP);
        self.polls = self.polls.wrapping_add(1);
        self.is_cycling |= cq == self.marked;
        // Brent's algorithm finds a cycle of any length in constant space.
        if self.polls.is_power_of_two() {
            self.marked = cq;
        }
        self.is_cycling && self.polls.is_multiple_of(POLLS_BETWEEN_YIELDS)
    }

    /// Records the end of a yield, whose duration must not count as work.
    #[inline]
    pub fn resume(&mut self, now: Instant) {
        self.next_by = now + LONGEST_GAP;
    }
}
