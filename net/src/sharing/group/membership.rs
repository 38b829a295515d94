//! One socket's part in keeping the steering of its `SO_REUSEPORT` group right. This does no I/O and reads no clock.
//!
//! The program names a socket by its index in the group. The kernel tells no socket its index: it appends a new one,
//! and moves the last into the place of one that closes. So an index only ever falls, and is at most that of any probe
//! that the socket has received. Each member publishes the lowest. If every index below that is published too, those
//! members fill them all, so the member's own is exact.
//!
//! A member moves only when one below it goes. Since any other member may be stopped, each finds that out for itself:
//! it watches all below it. If they are too many or not all known, it also *audits* the group: it reviews the published
//! places from time to time.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::sharing::places::Place;
use crate::sharing::range::RANGE_COUNT;
use crate::sharing::steering::Key;

/// A member up to this index watches all below it, at a descriptor each. A higher one watches only the one before it.
pub(super) const WATCHES_ALL_UP_TO: u16 = 8;
/// The least time between reviews. It doubles after each review that finds the group still changing, since the sockets
/// of a process that has used io_uring close some 20 ms after its names.
const REVIEW_INTERVAL: Duration = Duration::from_millis(5);
const QUICK_RETRIES: u32 = 6;
/// For a member that cannot publish, list the places or find its own, retries slow down to one in 10 seconds.
const SLOWEST_RETRY: u32 = 11;
/// How often the group's last member looks for departures that it cannot watch. A QP with the usual timeout outlasts
/// five of these.
pub(super) const AUDIT_INTERVAL: Duration = Duration::from_millis(100);
/// A review takes time for each member, so in a group larger than this the audits are further apart.
const AUDITED_AT_FULL_RATE: u32 = 100;

/// The index that the packets of each key go to.
pub(super) type Table = BTreeSet<(Key, u16)>;

/// The I/O that a [`Membership`] asks for. The tests supply a model of the kernel.
pub(super) trait GroupIo {
    /// Publishes the member's keys at `index`. Returns whether that changed anything, or `None` if it failed.
    fn publish(&mut self, index: u16) -> Option<bool>;

    /// Replaces the group's program. Packets with no key go to a random index below `sockets`.
    fn steer(&mut self, table: &Table, sockets: usize);

    fn probe(&mut self, indexes: Range<u16>);

    /// Watches these places and no others. Returns whether all are watched.
    fn watch(&mut self, places: &[&Place]) -> bool;
}

pub(super) struct Membership {
    index: Option<u16>,
    is_published: bool,
    /// The kernel's program may lack something that is published.
    must_steer: bool,
    /// The table last attached, until a later listing confirms it. Another member may have attached a newer one between
    /// this member's listing and its attaching.
    unconfirmed: Option<Table>,
    /// How many reviews in a row have found the group still changing.
    retries: u32,
    last_review: Instant,
    due: Option<Instant>,
}

impl Membership {
    pub fn new(now: Instant) -> Membership {
        Membership {
            index: None,
            is_published: false,
            must_steer: true,
            unconfirmed: None,
            retries: 0,
            last_review: now,
            due: Some(now),
        }
    }

    pub fn index(&self) -> Option<u16> {
        self.index
    }

    /// When to call [`Self::publish`], list the places, and call [`Self::review`].
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn on_probe(&mut self, index: u16, now: Instant) {
        if self.index.is_none_or(|own| index < own) {
            (self.index, self.retries, self.due) = (Some(index), 0, Some(now));
        }
    }

    /// The member's keys have changed, or a watched place has gone.
    pub fn on_change(&mut self) {
        let soon = self.last_review + REVIEW_INTERVAL;
        (self.retries, self.due) = (0, Some(self.due.map_or(soon, |due| due.min(soon))));
    }

    /// Another member has forwarded one of this member's packets.
    pub fn on_forwarded(&mut self) {
        self.must_steer = true;
        self.on_change();
    }

    /// The member after this one has gone or moved, so this one may now be the last, which audits most often.
    pub fn on_watcher_gone(&mut self) {
        if self.index > Some(WATCHES_ALL_UP_TO) {
            self.on_change();
        }
    }

    pub fn publish(&mut self, io: &mut impl GroupIo) {
        let has_changed = self.index.and_then(|index| io.publish(index));
        self.is_published = has_changed.is_some();
        self.must_steer |= has_changed.unwrap_or(self.index.is_some());
    }

    /// Acts on what the group's members have published, which is `None` if it cannot be listed.
    pub fn review(&mut self, places: Option<&[&Place]>, io: &mut impl GroupIo, now: Instant) {
        let retry = REVIEW_INTERVAL * (1 << self.retries.min(SLOWEST_RETRY));
        let (mut delay, mut is_settled) = (Some(retry), false);
        if let Some(places) = places {
            let indexes = places.iter().map(|place| place.index).collect();
            let is_confirmed = self.steer(places, &indexes, io);
            io.probe(self.possible_indexes(&indexes));
            if let Some(index) = self.index.filter(|_| self.is_published) {
                let audit = audit_interval(index, places);
                is_settled = watch(index, places, io) && is_confirmed;
                delay = match is_settled {
                    true => (index > WATCHES_ALL_UP_TO).then_some(audit),
                    false if self.retries < QUICK_RETRIES => Some(retry.min(audit)),
                    false => Some(audit),
                };
            }
        }
        self.retries = if is_settled { 0 } else { self.retries.saturating_add(1) };
        (self.last_review, self.due) = (now, delay.map(|delay| now + delay));
    }

    /// Attaches a program if need be. Returns false if that has to be confirmed soon.
    fn steer(&mut self, places: &[&Place], indexes: &BTreeSet<u16>, io: &mut impl GroupIo) -> bool {
        let table = || places.iter().flat_map(|place| place.keys.iter().map(|&key| (key, place.index)));
        let is_outdated = |attached: Table| table().any(|entry| !attached.contains(&entry));
        let has_changed = std::mem::take(&mut self.must_steer);
        if self.unconfirmed.take().is_some_and(is_outdated) || has_changed {
            io.steer(self.unconfirmed.insert(table().collect()), indexes.len());
        }
        // While many processes start, every program is soon outdated. So a member with a high index leaves it to the
        // next audit to confirm a program that only replaced an outdated one.
        self.unconfirmed.is_none() || (!has_changed && self.index > Some(WATCHES_ALL_UP_TO))
    }

    /// Returns the indexes that this member may have, other than its published one.
    /// Probing there also finds any other that has moved.
    fn possible_indexes(&self, published: &BTreeSet<u16>) -> Range<u16> {
        // A stopped member that has moved still publishes its old index, so not only the vacant ones are possible.
        let vacant = (0..=u16::MAX).find(|index| !published.contains(index)).unwrap_or(0);
        if let Some(own) = self.index {
            return vacant..own;
        }
        // Sockets of dead and starting processes may come before a new one, so each retry looks further.
        let end = usize::from(published.last().copied().unwrap_or(0)) + 1 + (1 << (2 * self.retries.min(6)));
        (if self.retries < 3 { vacant } else { 0 })..end.min(2 * RANGE_COUNT) as u16
    }
}

/// Returns whether each index that a member at `own` has to watch is published and watched.
fn watch(own: u16, places: &[&Place], io: &mut impl GroupIo) -> bool {
    let wanted = if own <= WATCHES_ALL_UP_TO { 0..own } else { own - 1..own };
    let place_at = |index| places.iter().copied().find(|place| place.index == index);
    let found: Vec<_> = wanted.clone().filter_map(place_at).collect();
    io.watch(&found) && found.len() == wanted.len()
}

/// Returns the time between this member's audits. Only the last member moves, so the others audit more rarely the
/// further they are from being last. The whole group then makes fewer than three audits for each of the last member's.
fn audit_interval(own: u16, places: &[&Place]) -> Duration {
    let members = places.iter().filter_map(|place| place.keys.first()).collect::<BTreeSet<_>>().len();
    let members = members.clamp(1, RANGE_COUNT) as u32;
    let from_last = members.saturating_sub(own.into()).max(1);
    AUDIT_INTERVAL * members.div_ceil(AUDITED_AT_FULL_RATE) * (from_last * from_last).min(members)
}
