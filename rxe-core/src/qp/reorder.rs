//! Packets that have come before their turn, from a peer that goes back to the first one missing.
//!
//! Such a packet is kept for the path's reorder window, as if the link had delayed it a little more, and
//! the gap is reported only if it outlasts that. The responder does this with requests, and the completer with answers.

use std::collections::BTreeMap;

use super::early::{Early, GO_BACK_BYTES};
use super::{Cx, Packet};
use crate::{Instant, Interval};

/// A packet that has waited for longer may belong to an earlier connection, and is never used.
const LIFETIME: Interval = Interval::from_millis(12);

#[derive(Clone, Copy)]
enum State {
    /// The missing packet may only be late.
    Waiting { until: Instant },
    /// The sender has been asked to go back to `missing`, which will fill every gap that there is.
    Reported { missing: u64, keep_until: Instant },
}

struct Gap {
    early: BTreeMap<u64, Early>,
    state: State,
    missing: u64,
    since: Instant,
    /// The first packet that was seen beyond the gap, and the first that was then seen again.
    first: u64,
    first_repeat: Option<u64>,
    /// The sender is repeating packets, so what fills the gap is no sign of reordering.
    has_copies: bool,
}

/// Packets are known by a *place*: any number that grows with their PSNs.
#[derive(Default)]
pub(super) struct Reorder {
    gap: Option<Box<Gap>>,
    /// The last place that was reported and then filled, and how long that took.
    filled: Option<(u64, Interval)>,
}

impl Reorder {
    /// Keeps a packet that has to wait for the one at `missing`.
    #[cold]
    pub fn keep(&mut self, place: u64, missing: u64, packet: &Packet<'_>, cx: &mut Cx<'_>) {
        let waiting = State::Waiting { until: cx.now + cx.path.reorder_window.wait() };
        let gap = self.gap.get_or_insert_with(|| {
            let (early, first_repeat, has_copies) = Default::default();
            Box::new(Gap {
                early,
                state: waiting,
                missing,
                since: cx.now,
                first: place,
                first_repeat,
                has_copies,
            })
        });
        let is_copy = gap.early.remove(&place).is_some();
        gap.has_copies |= is_copy;
        let is_repeat = is_copy || place <= gap.first;
        // The sender has gone back, and still the gap is there. The rest of that pass tells nothing new.
        if is_repeat
            && matches!(gap.state, State::Reported { .. })
            && gap.first_repeat.is_none_or(|first| place <= first)
        {
            (gap.state, gap.since, gap.first_repeat) = (waiting, cx.now, Some(place));
        }
        if let State::Reported { keep_until, .. } = &mut gap.state {
            *keep_until = cx.now + LIFETIME;
        }
        gap.early.extend(Early::hold(packet, GO_BACK_BYTES, cx).map(|early| (place, early)));
    }

    #[inline]
    pub fn has_gap(&self) -> bool {
        self.gap.is_some()
    }

    /// All before `missing` has now come. Returns the next packet at or before that place.
    pub fn next(&mut self, missing: u64, cx: &mut Cx<'_>) -> Option<Early> {
        let gap = self.gap.as_mut()?;
        let is_filled = missing > gap.missing;
        if is_filled {
            let (window, lateness) = (&mut cx.path.reorder_window, cx.now.since(gap.since));
            match &mut gap.state {
                State::Waiting { until } => {
                    if !gap.has_copies {
                        window.cover(lateness);
                    }
                    *until = cx.now + window.wait();
                }
                State::Reported { missing, .. } if *missing == gap.missing && !gap.has_copies => {
                    self.filled = Some((*missing, lateness))
                }
                State::Reported { .. } => {}
            }
            (gap.missing, gap.since, gap.first_repeat, gap.has_copies) = (missing, cx.now, None, false);
        }
        let (mut next, mut has_taken) = (None, false);
        while next.is_none()
            && let Some(entry) = gap.early.first_entry().filter(|entry| *entry.key() <= missing)
        {
            next = Some(entry.remove()).filter(|early| cx.now.since(early.arrival) <= LIFETIME);
            has_taken = true;
        }
        // The gap ends with its last packet. That may be an ACK, after which `missing` moves no further.
        self.gap.take_if(|gap| (is_filled || has_taken) && gap.early.is_empty());
        next
    }

    /// A packet has come twice. If it was reported as missing, it was late and not lost.
    pub fn note_duplicate(&mut self, place: u64, cx: &mut Cx<'_>) {
        if let Some((_, lateness)) = self.filled.take_if(|(filled, _)| *filled == place) {
            cx.path.reorder_window.undo(lateness);
        }
    }

    /// The wait so far was the receiver's own doing, and does not count.
    pub fn restart(&mut self, now: Instant) {
        if let Some(gap) = &mut self.gap {
            gap.since = now;
            gap.early.values_mut().for_each(|early| early.arrival = now);
        }
    }

    #[inline]
    pub fn deadline(&self) -> Instant {
        match self.gap.as_ref().map(|gap| gap.state) {
            Some(State::Waiting { until } | State::Reported { keep_until: until, .. }) => until,
            None => Instant::NEVER,
        }
    }

    /// Returns whether the gap is now to be reported as a loss.
    pub fn expire(&mut self, until: Instant, cx: &mut Cx<'_>) -> bool {
        let is_due = self.deadline() <= until;
        let Some(gap) = self.gap.as_mut().filter(|_| is_due) else { return false };
        if let State::Reported { keep_until, .. } = &mut gap.state {
            *keep_until = Instant::NEVER;
            gap.early.clear();
            return false;
        }
        cx.path.reorder_window.narrow();
        gap.state = State::Reported { missing: gap.missing, keep_until: cx.now + LIFETIME };
        true
    }
}
