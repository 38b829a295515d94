//! Buffers out-of-order packets from a go-back-N peer.
//!
//! Such a packet is kept for the path's reorder window, as if the link had delayed it a little more, and
//! the gap is reported only if it outlasts that. The responder does this with requests, and the completer with answers.

use std::collections::BTreeMap;

use super::early::{Early, GO_BACK_BYTES};
use super::{Cx, Packet};
use crate::{Instant, Interval};

/// A packet that has waited longer than this may belong to an earlier connection, and is never used.
const LIFETIME: Interval = Interval::from_millis(12);

#[derive(Clone, Copy)]
enum State {
    /// The missing packet may only be late.
    Waiting { until: Instant },
    /// The sender has been asked to go back to `missing`, which will fill every gap.
    Reported { missing: u64, keep_until: Instant },
}

struct Gap {
    early: BTreeMap<u64, Early>,
    state: State,
    missing: u64,
    since: Instant,
    /// The first packet that was seen beyond the gap. `first_repeat` is the first that was seen in the
    /// sender's latest pass.
    first: u64,
    first_repeat: Option<u64>,
    /// True if the sender is resending, so that a packet which fills the gap is no sign of reordering.
    has_copies: bool,
}

/// A reorder buffer. Packets are ordered by a *place*, which is any number that grows with their PSNs.
#[derive(Default)]
pub(super) struct Reorder {
    gap: Option<Box<Gap>>,
    /// The last place that was reported and then filled, and how long that took.
    filled: Option<(u64, Interval)>,
}

impl Reorder {
    /// Buffers a packet that must wait for the one at `missing`.
    #[cold]
    pub fn keep(&mut self, place: u64, missing: u64, packet: &Packet<'_>, cx: &mut Cx<'_>) {
        let waiting = State::Waiting { until: cx.now + cx.path.reorder_window.wait() };
        let gap = self.gap.get_or_insert_with(|| {
            Box::new(Gap {
                early: BTreeMap::new(),
                state: waiting,
                missing,
                since: cx.now,
                first: place,
                first_repeat: None,
                has_copies: false,
            })
        });
        let is_copy = gap.early.remove(&place).is_some();
        gap.has_copies |= is_copy;
        let is_repeat = is_copy || place <= gap.first;
        // The sender has gone back and the gap is still there, so restart the wait. The rest of that pass is
        // ignored.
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

    /// Called when everything before `missing` has arrived. Takes the next buffered packet at or before that
    /// place.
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
        // Close the gap with its last packet. That may be an ACK, after which `missing` would move no
        // further.
        self.gap.take_if(|gap| (is_filled || has_taken) && gap.early.is_empty());
        next
    }

    /// Handles a duplicate. If that packet was reported as missing, it was only late, so the reorder window
    /// widens.
    pub fn note_duplicate(&mut self, place: u64, cx: &mut Cx<'_>) {
        if let Some((_, lateness)) = self.filled.take_if(|(filled, _)| *filled == place) {
            cx.path.reorder_window.undo(lateness);
        }
    }

    /// Restarts the wait, after a delay that the receiver itself caused.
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

    /// Handles the deadline. Returns true if the gap must now be reported as a loss.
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
