//! Buffers the requests after a gap, from a peer that resends selectively.
//!
//! These requests are held until the gap is filled, and are reported to the peer. A *hole* is reported only
//! once it has outlasted the path's reorder window, so the requester can treat each reported hole as lost.

use std::collections::{BTreeMap, VecDeque};
use std::iter::from_fn;
use std::ops::Range;

use rangemap::RangeSet;

use crate::qp::early::{Early, SELECTIVE_BYTES};
use crate::qp::{Cx, Packet};
use crate::wire::{Body, Report};
use crate::{Instant, Interval, Mtu, Psn};

/// A request that has been held for this long is dropped. The requester sees that in a report and resends it.
const LIFETIME: Interval = Interval::from_millis(2000);

/// PSNs that later ones have overtaken, and which may only be late.
struct Hole {
    psns: Range<u64>,
    since: Instant,
    until: Instant,
}

#[derive(Default)]
pub(super) struct Reassembly {
    early: BTreeMap<u64, Early>,
    /// The PSNs of the requests in `early`.
    held: RangeSet<u64>,
    /// True if a held request needs a response of its own.
    holds_reads: bool,
    /// The PSN after the highest one received.
    seen: u64,
    /// The holes that have not been reported yet, lowest first.
    holes: VecDeque<Hole>,
    keep_until: Instant,
    /// True if the latest hole opened just after the socket had overflowed.
    has_overflowed: bool,
}

impl Reassembly {
    /// Buffers a request at `psn`, which is beyond the `expected` one. Returns true if it is a duplicate.
    pub fn keep(&mut self, psn: u64, expected: u64, packet: &Packet<'_>, mtu: Mtu, cx: &mut Cx<'_>) -> bool {
        let (count, wants_response) = match packet.header.body {
            Body::ReadRequest(reth) => (mtu.packets(reth.length), true),
            Body::Send(..) | Body::Write(..) => (1, false),
            _ => (1, true),
        };
        let (psns, front) = (psn..psn + u64::from(count), self.seen.max(expected));
        if psn > front {
            let until = cx.now + cx.path.reorder_window.wait();
            self.holes.push_back(Hole { psns: front..psn, since: cx.now, until });
            self.has_overflowed = packet.socket.has_overflowed;
        }
        (self.seen, self.keep_until) = (self.seen.max(psns.end), cx.now + LIFETIME);
        let is_duplicate = self.early.contains_key(&psn);
        // Drop READs after a reported loss. Otherwise a round trip's worth of responses would be sent at
        // once, unpaced, when the gap is filled. The requester expects this, and requests them again.
        if !(wants_response && self.has_loss(expected))
            && let Some(early) = Early::hold(packet, SELECTIVE_BYTES, cx)
        {
            self.early.insert(psn, early);
            self.held.insert(psns);
            self.holds_reads |= wants_response;
        }
        is_duplicate
    }

    /// Takes the held request with the `expected` PSN.
    pub fn next(&mut self, expected: u64, now: Instant) -> Option<Early> {
        while let Some(entry) = self.early.first_entry().filter(|entry| *entry.key() <= expected) {
            let (psn, early) = entry.remove_entry();
            if psn == expected && now.since(early.arrival) <= LIFETIME {
                return Some(early);
            }
        }
        None
    }

    /// Updates the holes. Call this after each packet, once [`Self::next`] returns no more. Returns true if a
    /// gap is left.
    pub fn settle(&mut self, expected: u64, cx: &mut Cx<'_>) -> bool {
        if self.held.first().is_some_and(|first| first.start <= expected) {
            self.held.remove(0..expected + 1);
        }
        while let Some(hole) = self.holes.pop_front_if(|hole| is_filled(hole, &self.held, expected)) {
            cx.path.reorder_window.cover(cx.now.since(hole.since));
        }
        expected < self.seen
    }

    /// Returns the end of the PSNs that may be reported, which is where the first unreported hole starts.
    fn horizon(&self) -> u64 {
        self.holes.front().map_or(self.seen, |hole| hole.psns.start)
    }

    /// Returns true if the `expected` request counts as lost.
    pub fn has_loss(&self, expected: u64) -> bool {
        expected < self.horizon()
    }

    pub fn describe(&self, expected: u64, mtu: Mtu, report: &mut Report) {
        let (mut horizon, psn) = (self.horizon().max(expected), |psn: u64| Psn::new(psn as u32));
        let mut blocks = self.held.iter().take_while(|block| block.start < self.horizon());
        let most = Report::most_blocks(mtu.bytes());
        report.blocks =
            blocks.by_ref().take(most).map(|block| psn(block.start)..psn(block.end.min(horizon))).collect();
        if let Some(first_left_out) = blocks.next() {
            horizon = first_left_out.start;
        }
        report.has_overflowed |= self.has_overflowed;
        (report.horizon, report.is_partial) = (Some(psn(horizon)), horizon < self.seen);
    }

    /// Restarts the lifetimes, after a delay that the responder itself caused.
    pub fn restart(&mut self, now: Instant) {
        self.keep_until = now + LIFETIME;
        self.early.values_mut().for_each(|early| early.arrival = now);
    }

    pub fn deadline(&self) -> Instant {
        self.holes.front().map_or(self.keep_until, |hole| hole.until)
    }

    pub fn is_stale(&self, until: Instant) -> bool {
        self.holes.is_empty() && self.keep_until <= until
    }

    /// Returns the latest hole that has outlasted the reorder window by `until`, and is now to be reported.
    pub fn expire(&mut self, until: Instant, expected: u64, cx: &mut Cx<'_>) -> Option<Range<u64>> {
        let due = from_fn(|| self.holes.pop_front_if(|hole| hole.until <= until));
        let lost = due.filter(|hole| !is_filled(hole, &self.held, expected)).last()?;
        cx.path.reorder_window.narrow();
        self.drop_reads();
        Some(lost.psns)
    }

    fn drop_reads(&mut self) {
        if std::mem::take(&mut self.holds_reads) {
            self.early.retain(|_, early| matches!(early.header.body, Body::Send(..) | Body::Write(..)));
            self.held = self.early.keys().map(|&psn| psn..psn + 1).collect();
        }
    }
}

fn is_filled(hole: &Hole, held: &RangeSet<u64>, expected: u64) -> bool {
    hole.psns.end <= expected || held.gaps(&(hole.psns.start.max(expected)..hole.psns.end)).next().is_none()
}
