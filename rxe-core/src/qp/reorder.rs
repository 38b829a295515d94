//! Packets that have come before their turn.
//!
//! InfiniBand takes such a packet as a sign of loss. Ethernet also reorders, so it is kept for a moment,
//! as if the link had delayed it a little more, and the gap is reported only if it outlasts that moment.
//! The responder does this with requests, and the completer with answers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::{Cx, Packet};
use crate::wire::Header;
use crate::{Instant, Route};

const INITIAL_WINDOW: Duration = Duration::from_micros(100);
const LONGEST_WINDOW: Duration = Duration::from_millis(4);
/// A packet that has waited for longer may belong to an earlier connection, and is never used.
const LIFETIME: Duration = Duration::from_millis(12);
/// For all early packets of one lane: the largest window of a peer, and the turn that overshoots it.
const MOST_BYTES: usize = 2 << 20;

/// How long a gap may stay open on one path. As in TCP's RACK, reordering widens it. Loss narrows it.
#[derive(Clone)]
pub(crate) struct ReorderWindow {
    wait: Duration,
    /// The memory that early packets take, on all paths that were cloned from one.
    bytes: Arc<AtomicUsize>,
}

impl Default for ReorderWindow {
    fn default() -> Self {
        Self { wait: INITIAL_WINDOW, bytes: Arc::default() }
    }
}

impl ReorderWindow {
    fn cover(&mut self, lateness: Duration) {
        self.wait = self.wait.max((2 * lateness).min(LONGEST_WINDOW));
    }
}

pub(super) struct Early {
    route: Route,
    header: Header,
    payload: Box<[u8]>,
    arrival: Instant,
    bytes: Arc<AtomicUsize>,
}

impl Early {
    fn size(payload: &[u8]) -> usize {
        size_of::<Self>() + payload.len()
    }

    pub fn packet(&self) -> Packet<'_> {
        Packet { route: &self.route, identification: 0, len: 0, header: self.header, payload: &self.payload }
    }
}

impl Drop for Early {
    fn drop(&mut self) {
        self.bytes.fetch_sub(Self::size(&self.payload), Relaxed);
    }
}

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
    filled: Option<(u64, Duration)>,
}

impl Reorder {
    /// Keeps a packet that has to wait for the one at `missing`.
    #[cold]
    pub fn keep(&mut self, place: u64, missing: u64, packet: &Packet<'_>, cx: &mut Cx<'_>) {
        let window = &cx.path.reorder_window;
        let waiting = State::Waiting { until: cx.now + window.wait };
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
        if window.bytes.load(Relaxed) + Early::size(packet.payload) <= MOST_BYTES {
            window.bytes.fetch_add(Early::size(packet.payload), Relaxed);
            let (route, header, bytes) = (*packet.route, packet.header, window.bytes.clone());
            gap.early.insert(
                place,
                Early { route, header, payload: packet.payload.into(), arrival: cx.now, bytes },
            );
        }
    }

    #[inline]
    pub fn has_gap(&self) -> bool {
        self.gap.is_some()
    }

    /// All before `missing` has now come. Gives the next packet at or before that place.
    pub fn next(&mut self, missing: u64, cx: &mut Cx<'_>) -> Option<Early> {
        let gap = self.gap.as_mut()?;
        let is_filled = missing > gap.missing;
        if is_filled {
            let (window, lateness) = (&mut cx.path.reorder_window, cx.now - gap.since);
            match &mut gap.state {
                State::Waiting { until } => {
                    if !gap.has_copies {
                        window.cover(lateness);
                    }
                    *until = cx.now + window.wait;
                }
                State::Reported { missing, .. } if *missing == gap.missing && !gap.has_copies => {
                    self.filled = Some((*missing, lateness))
                }
                State::Reported { .. } => {}
            }
            (gap.missing, gap.since, gap.first_repeat, gap.has_copies) = (missing, cx.now, None, false);
        }
        while let Some(entry) = gap.early.first_entry().filter(|entry| *entry.key() <= missing) {
            if let Some(early) = Some(entry.remove()).filter(|early| cx.now - early.arrival <= LIFETIME) {
                return Some(early);
            }
        }
        self.gap.take_if(|gap| is_filled && gap.early.is_empty());
        None
    }

    /// A packet has come twice. If it was reported as missing, it was late and not lost.
    pub fn note_duplicate(&mut self, place: u64, cx: &mut Cx<'_>) {
        if let Some((_, lateness)) = self.filled.take_if(|(filled, _)| *filled == place) {
            cx.path.reorder_window.cover(lateness.max(INITIAL_WINDOW));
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

    /// Gives whether the gap is now to be reported as a loss.
    pub fn expire(&mut self, until: Instant, cx: &mut Cx<'_>) -> bool {
        let is_due = self.deadline() <= until;
        let Some(gap) = self.gap.as_mut().filter(|_| is_due) else { return false };
        if let State::Reported { keep_until, .. } = &mut gap.state {
            *keep_until = Instant::NEVER;
            gap.early.clear();
            return false;
        }
        cx.path.reorder_window.wait /= 2;
        gap.state = State::Reported { missing: gap.missing, keep_until: cx.now + LIFETIME };
        true
    }
}
