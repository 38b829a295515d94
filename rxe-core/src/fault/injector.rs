//! Decides the fate of each packet.

use std::time::Duration;

use super::kind::Kind;
use super::line::DelayLine;
use super::schedule::Schedule;
use super::spec::{Chance, Failure};
use super::stream::{Place, Streams};
use super::{Direction, FaultAction, Faults, Injected, Parcel};
use crate::wire::Header;
use crate::{Instant, QpChange, Qpn, history};

/// The fault injector of one device. Every packet is passed to [`Self::admit`], and those that it delays are
/// returned by [`Self::release`].
pub struct Injector {
    faults: Faults,
    seed: u64,
    streams: Streams,
    schedule: Schedule,
    lines: [DelayLine; 2],
    /// For each `drop` fault, how many matching packets have passed in each direction.
    seen: Vec<[u64; 2]>,
    injected: Injected,
}

/// The random faults that are drawn for one packet.
#[derive(Default, PartialEq)]
struct Fate {
    lost: bool,
    duplicated: bool,
    reordered: bool,
    damage: Option<u32>,
    delay: Duration,
}

impl Fate {
    /// Always draws every random number, so that adding one fault does not change the others' decisions.
    fn draw(faults: &Faults, mut rng: fastrand::Rng) -> Self {
        let chances = [faults.loss, faults.duplicate, faults.reorder, faults.corrupt];
        let [lost, duplicated, reordered, corrupted] =
            chances.map(|Chance(odds)| u64::from(rng.u32(..)) < odds);
        let (damage, (least, most)) = (corrupted.then_some(rng.u32(..)), faults.delay);
        let jitter = if least < most { (most - least).mul_f64(rng.f64()) } else { Duration::ZERO };
        Self { lost, duplicated, reordered, damage, delay: least + jitter }
    }
}

impl Injector {
    /// Creates an injector with no faults.
    pub fn new(seed: u64) -> Self {
        Self {
            faults: Faults::default(),
            seed,
            streams: Streams::default(),
            schedule: Schedule::default(),
            lines: Default::default(),
            seen: Vec::new(),
            injected: Injected::default(),
        }
    }

    /// Replaces the faults, whose times and counts start now. Packets that are already delayed keep their
    /// schedule.
    pub fn set(&mut self, faults: &Faults, now: Instant) {
        self.faults = faults.clone();
        self.seen = vec![[0; 2]; faults.drops.len()];
        self.streams.restart();
        self.schedule.plan(faults, now);
    }

    pub fn faults(&self) -> &Faults {
        &self.faults
    }

    pub fn injected(&self) -> Injected {
        self.injected
    }

    pub fn qp_created(&mut self, qpn: Qpn) {
        self.streams.add(qpn);
    }

    pub fn qp_changed(&mut self, qpn: Qpn, change: &QpChange) {
        self.streams.change(qpn, change);
    }

    pub fn qp_destroyed(&mut self, qpn: Qpn) {
        self.streams.remove(qpn);
    }

    /// Counts a send request, and returns true if a `fail-qp` fault makes it fail.
    pub fn posted(&mut self, qpn: Qpn) -> bool {
        let Some((serial, before, peer)) = self.streams.count_post(qpn) else { return false };
        let aims = |failure: &Failure| failure.after == before && failure.qp.is_none_or(|qp| qp == serial);
        let is_meant = peer.map_or(self.faults.is_for_all_peers(), |peer| self.faults.is_for_peer(peer));
        let fails = is_meant && self.faults.failures.iter().any(aims);
        self.injected.failed_qps += u64::from(fails);
        fails
    }

    /// Applies the faults to a packet, and returns true if it passes unchanged. Packets to pass right after
    /// it or in its place, such as a duplicate or a corrupted copy, are added to `behind`.
    pub fn admit(
        &mut self,
        direction: Direction,
        parcel: &Parcel<&[u8]>,
        now: Instant,
        behind: &mut Vec<Parcel>,
    ) -> bool {
        let route = &parcel.envelope.route;
        let peer = if direction == Direction::Out { route.destination } else { route.source };
        let is_cut = self.schedule.is_cut(now) && self.faults.cuts(direction, peer);
        if !self.faults.is_for_peer(peer) && !self.schedule.is_removed(now) {
            return true;
        }
        if is_cut || self.schedule.is_removed(now) || self.lines[direction as usize].is_full() {
            self.injected.dropped += 1;
            note_drop(direction, parcel);
            return false;
        }
        let Some((place, kind)) = self.identify(direction, parcel) else { return true };
        let fate = Fate::draw(&self.faults, place.rng(self.seed));
        let is_target = !place.is_resend() && self.count(direction, kind, now);
        let note = |happens: bool, count: &mut u64, what: &str| {
            if happens {
                *count += 1;
                tracing::debug!("injected: {what} {}, {place}", kind.name());
            }
            happens
        };
        if note(fate.lost || is_target, &mut self.injected.dropped, "drop") {
            note_drop(direction, parcel);
            return false;
        }
        note(fate.reordered, &mut self.injected.reordered, "reorder");
        note(fate.damage.is_some(), &mut self.injected.corrupted, "corrupt");
        note(fate.duplicated, &mut self.injected.duplicated, "duplicate");
        self.injected.delayed += u64::from(!fate.delay.is_zero());

        let (line, due) = (&mut self.lines[direction as usize], now + fate.delay);
        let overtaken = line.take_yielding(place.stream);
        let (yields, is_delayed) = (fate.reordered && overtaken.is_none(), !fate.delay.is_zero());
        let passes = !(yields || is_delayed || fate.damage.is_some());
        if yields {
            line.push_yielding(place.stream, parcel.copy(fate.damage), due);
        }
        let mut follow = |next| if is_delayed { _ = line.push(next, due) } else { behind.push(next) };
        if !(passes || yields) {
            follow(parcel.copy(fate.damage));
        }
        if let Some(overtaken) = overtaken {
            follow(overtaken);
        }
        if fate.duplicated {
            follow(parcel.copy(fate.damage));
        }
        passes
    }

    /// Returns how many consecutive packets from `first` on, up to `most`, no fault will affect. `sender` can
    /// send those as a batch, without calling [`Self::admit`].
    pub fn spared(&mut self, sender: Qpn, first: &Header, most: u32, now: Instant) -> u32 {
        let (line, kind) = (&self.lines[Direction::Out as usize], Kind::of(first, &[]));
        let counts_packets = !self.faults.drops.is_empty() || self.schedule.counts_packets();
        let Some(place) = self.streams.place_if_new(sender, first, kind) else { return 0 };
        let is_down = self.schedule.is_cut(now) || self.schedule.is_removed(now);
        if counts_packets || is_down || line.is_full() || line.has_yielding(place.stream) {
            return 0;
        }
        let is_spared =
            |&step: &u32| Fate::draw(&self.faults, place.after(step).rng(self.seed)) == Fate::default();
        (0..most).take_while(is_spared).count() as u32
    }

    /// Returns the packet's identity and kind, or `None` if no fault applies to it.
    fn identify(&mut self, direction: Direction, parcel: &Parcel<&[u8]>) -> Option<(Place, Kind)> {
        if self.faults.is_empty() || !self.faults.acts(direction) {
            return None;
        }
        let (header, payload) = Header::parse(parcel.bytes).ok()?;
        let kind = Kind::of(&header, payload);
        Some((self.streams.place(own_qp(direction, parcel), direction, &header, kind), kind))
    }

    /// Counts a packet, and returns true if a `drop` fault selects it.
    fn count(&mut self, direction: Direction, kind: Kind, now: Instant) -> bool {
        self.schedule.count_packet(now);
        let mut is_target = false;
        for ((wanted, which), seen) in self.faults.drops.iter().zip(&mut self.seen) {
            if wanted.includes(kind) {
                seen[direction as usize] += 1;
                is_target |= which.contains(&seen[direction as usize]);
            }
        }
        is_target
    }

    /// Returns the next delayed packet that is due.
    pub fn release(&mut self, direction: Direction, now: Instant) -> Option<Parcel> {
        self.lines[direction as usize].pop(now)
    }

    /// Returns the next port-wide fault that is due.
    pub fn next_action(&mut self, now: Instant) -> Option<FaultAction> {
        self.schedule.next(now).inspect(|action| match action {
            FaultAction::LinkDown | FaultAction::Partition => self.injected.cuts += 1,
            FaultAction::Removal => self.injected.removals += 1,
            FaultAction::Event(_) => self.injected.events += 1,
            FaultAction::LinkUp | FaultAction::Plugging => {}
        })
    }

    /// Returns when the next delayed packet or port-wide fault is due.
    pub fn deadline(&self) -> Instant {
        self.lines.iter().map(DelayLine::deadline).fold(self.schedule.deadline(), Instant::min)
    }
}

fn own_qp(direction: Direction, parcel: &Parcel<&[u8]>) -> Qpn {
    if direction == Direction::Out { parcel.sender } else { parcel.dest_qp() }
}

fn note_drop(direction: Direction, parcel: &Parcel<&[u8]>) {
    if history::is_on()
        && let Ok((header, _)) = Header::parse(parcel.bytes)
    {
        history::of::packet_dropped(own_qp(direction, parcel), &header);
    }
}
