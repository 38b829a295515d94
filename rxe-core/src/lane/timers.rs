//! A lane's timers: at most one for each QP and each path, so that their memory is bounded by those.
//!
//! A deadline moves later with every packet, which would be costly to track. So a timer is only ever moved
//! earlier, and the owner of one that fires early just sets it again.

use std::collections::BTreeSet;

use crate::{Instant, Qpn};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum TimerId {
    Qp(Qpn),
    Path(usize),
    LateOutcomes,
}

pub(super) struct Timers {
    all: BTreeSet<(Instant, TimerId)>,
    /// The earliest time in `all`, cached because every poll reads it.
    first: Instant,
}

impl Default for Timers {
    fn default() -> Self {
        Self { all: BTreeSet::new(), first: Instant::NEVER }
    }
}

impl Timers {
    #[inline]
    pub fn first(&self) -> Instant {
        self.first
    }

    /// Makes `timer` fire no later than `deadline`. `at` is its owner's record of its current time.
    #[inline]
    pub fn advance(&mut self, at: &mut Instant, deadline: Instant, timer: TimerId) {
        if deadline < *at {
            self.all.remove(&(std::mem::replace(at, deadline), timer));
            self.all.insert((deadline, timer));
            self.first = self.first.min(deadline);
        }
    }

    pub fn remove(&mut self, at: Instant, timer: TimerId) {
        self.all.remove(&(at, timer));
        self.first = self.all.first().map_or(Instant::NEVER, |&(at, _)| at);
    }

    /// Removes and returns a timer that is due by `until`.
    pub fn pop(&mut self, until: Instant) -> Option<TimerId> {
        let &(at, timer) = self.all.first().filter(|(at, _)| *at <= until)?;
        self.remove(at, timer);
        Some(timer)
    }
}

#[test]
fn a_timer_that_is_moved_or_removed_leaves_nothing_behind() {
    let (mut timers, mut at, timer) = (Timers::default(), Instant::NEVER, TimerId::Path(1));
    [9, 5, 7].into_iter().for_each(|nanos| timers.advance(&mut at, Instant::from_nanos(nanos), timer));
    assert_eq!((timers.all.len(), timers.first()), (1, Instant::from_nanos(5)));
    timers.remove(at, timer);
    assert_eq!((timers.all.len(), timers.first()), (0, Instant::NEVER));
}
