//! Processes that come, stop and go, on a model of the kernel. Each run is replayed from its seed.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::membership::{AUDIT_INTERVAL, GroupIo, Membership, Table, WATCHES_ALL_UP_TO};
use crate::sharing::places::{GroupId, Place};
use crate::sharing::steering::Key;

const TICK: Duration = Duration::from_millis(1);
/// Long enough for the quick retries to end.
const SETTLING: Duration = Duration::from_millis(800);

/// A process, which is also its first range.
type Id = u16;

/// The kernel's side of one group.
#[derive(Default)]
struct Group {
    sockets: Vec<Id>,
    probes: BTreeMap<Id, VecDeque<u16>>,
    published: BTreeMap<Id, u16>,
    /// The places that each process is connected to.
    watches: BTreeMap<Id, Vec<(Id, u16)>>,
    program: Table,
    /// The process that attached the program, if it lacked something that was published by then.
    outdated_by: Option<Id>,
    /// Where the kernel's hash sends a probe for an index that no socket has.
    hash: usize,
    probes_sent: usize,
}

impl Group {
    fn list(&self) -> Vec<Place> {
        let group = GroupId::of(([10, 0, 0, 1], 4791).into());
        let place = |(&id, &index)| Place { name: String::new(), group, index, keys: vec![Key::Range(id)] };
        self.published.iter().map(place).collect()
    }

    fn steers_to(&self, id: Id) -> bool {
        let entry = self.program.iter().find(|(key, _)| *key == Key::Range(id));
        entry.is_some_and(|&(_, index)| self.sockets.get(usize::from(index)) == Some(&id))
    }

    fn watchers_of(&self, id: Id) -> usize {
        self.watches.values().flatten().filter(|(watched, _)| *watched == id).count()
    }
}

/// The system calls of one process.
struct Calls<'a> {
    group: &'a mut Group,
    id: Id,
    has_descriptors: bool,
}

impl GroupIo for Calls<'_> {
    fn publish(&mut self, index: u16) -> Option<bool> {
        if self.group.published.get(&self.id) == Some(&index) {
            return Some(false);
        }
        self.group.published.remove(&self.id);
        self.has_descriptors.then(|| self.group.published.insert(self.id, index).is_none())
    }

    fn steer(&mut self, table: &Table, _: usize) {
        let is_whole =
            self.group.published.iter().all(|(&id, &index)| table.contains(&(Key::Range(id), index)));
        (self.group.program, self.group.outdated_by) = (table.clone(), (!is_whole).then_some(self.id));
    }

    fn probe(&mut self, indexes: Range<u16>) {
        let Group { sockets, probes, hash, probes_sent, .. } = self.group;
        for index in indexes {
            let taker = sockets.get(usize::from(index)).unwrap_or(&sockets[*hash % sockets.len()]);
            probes.entry(*taker).or_default().push_back(index);
            *probes_sent += 1;
        }
    }

    fn watch(&mut self, places: &[&Place]) -> bool {
        let Group { watches, published, .. } = self.group;
        let old = watches.remove(&self.id).unwrap_or_default();
        let connect = |place: &&Place| {
            let Key::Range(id) = place.keys[0] else { return None };
            let can_connect = self.has_descriptors && published.get(&id) == Some(&place.index);
            (can_connect || old.contains(&(id, place.index))).then_some((id, place.index))
        };
        watches.entry(self.id).or_insert(places.iter().filter_map(connect).collect()).len() == places.len()
    }
}

struct Process {
    membership: Membership,
    is_stopped: bool,
    /// A listing that the process has yet to act on. `Some(None)` is one that failed.
    listing: Option<Option<Vec<Place>>>,
    watchers: usize,
}

struct World {
    random: Rng,
    now: Instant,
    group: Group,
    processes: BTreeMap<Id, Process>,
    /// The sockets of dead processes, and when each closes.
    lingering: Vec<(Id, Instant)>,
    next_id: Id,
    /// In how many of 100 cases a probe is lost, or no descriptor is free.
    fault_rate: u8,
    reviews: usize,
}

impl World {
    fn new(seed: u64) -> World {
        let mut random = Rng::with_seed(seed);
        World {
            group: Group { hash: random.usize(..1000), ..Group::default() },
            random,
            now: Instant::now(),
            processes: BTreeMap::new(),
            lingering: Vec::new(),
            next_id: 0,
            fault_rate: 0,
            reviews: 0,
        }
    }

    /// Processes 0 to `count`, each at the index of its id.
    fn settled(seed: u64, count: Id) -> World {
        let mut world = World::new(seed);
        for _ in 0..count {
            world.start();
            world.run(20 * TICK);
        }
        world.run(SETTLING);
        assert_eq!(world.cut_off(), []);
        world
    }

    fn start(&mut self) {
        let membership = Membership::new(self.now);
        self.processes
            .insert(self.next_id, Process { membership, is_stopped: false, listing: None, watchers: 0 });
        self.group.sockets.push(self.next_id);
        self.next_id += 1;
    }

    fn set_stopped(&mut self, id: Id, is_stopped: bool) {
        self.processes.entry(id).and_modify(|process| process.is_stopped = is_stopped);
    }

    fn kill(&mut self, id: Id) {
        self.processes.remove(&id);
        self.group.published.remove(&id);
        self.group.watches.remove(&id);
        self.lingering.push((id, self.now + TICK * self.random.u32(..25)));
    }

    fn run(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.now < end {
            self.now += TICK;
            for (id, _) in self.lingering.extract_if(.., |(_, closes)| *closes <= self.now) {
                let index = self.group.sockets.iter().position(|&socket| socket == id).unwrap();
                self.group.sockets.swap_remove(index);
            }
            let mut running = self.running();
            self.random.shuffle(&mut running);
            running.into_iter().for_each(|id| self.step(id));
        }
    }

    /// Listing the places and acting on them are two steps, so that anything can happen in between.
    fn step(&mut self, id: Id) {
        let Process { membership, listing, watchers, .. } = self.processes.get_mut(&id).unwrap();
        let mut goes_well = || self.random.u8(..100) >= self.fault_rate;
        let mut calls = Calls { group: &mut self.group, id, has_descriptors: goes_well() };
        if let Some(places) = listing.take() {
            let places = places.as_ref().map(Vec::from_iter);
            self.reviews += 1;
            return membership.review(places.as_deref(), &mut calls, self.now);
        }
        let Group { probes, watches, published, .. } = calls.group;
        for index in probes.remove(&id).into_iter().flatten().filter(|_| goes_well()) {
            membership.on_probe(index, self.now);
        }
        let has_gone = |(id, index): &mut (Id, u16)| published.get(id) != Some(index);
        if watches.entry(id).or_default().extract_if(.., has_gone).count() > 0 {
            membership.on_change();
        }
        if std::mem::replace(watchers, calls.group.watchers_of(id)) > *watchers {
            membership.on_watcher_gone();
        }
        if membership.due().is_some_and(|due| due <= self.now) {
            membership.publish(&mut calls);
            *listing = Some(goes_well().then(|| calls.group.list()));
        }
    }

    fn running(&self) -> Vec<Id> {
        self.processes.iter().filter(|(_, process)| !process.is_stopped).map(|(&id, _)| id).collect()
    }

    /// The running processes whose packets the kernel sends elsewhere.
    fn cut_off(&self) -> Vec<Id> {
        self.running().into_iter().filter(|&id| !self.group.steers_to(id)).collect()
    }

    fn change_at_random(&mut self, usual_size: usize) {
        // A process that has just replaced a newer program is the only one that knows, so it has to run on.
        let others = self.processes.keys().copied().filter(|&id| Some(id) != self.group.outdated_by);
        let someone = self.random.choice(Vec::from_iter(others));
        match (someone, self.random.u8(..7)) {
            (Some(id), 0..2) => self.set_stopped(id, true),
            (Some(id), 2) => self.set_stopped(id, false),
            (Some(id), _) if self.random.usize(..2 * usual_size) < self.processes.len() => self.kill(id),
            _ => self.start(),
        }
    }

    /// Returns whether the steering comes right within `limit`, and stays so.
    fn recovers_within(&mut self, limit: Duration) -> bool {
        let (end, mut right_since) = (self.now + limit, self.now);
        while self.now < right_since + AUDIT_INTERVAL {
            self.run(TICK);
            if !self.cut_off().is_empty() {
                right_since = self.now;
            }
            if right_since > end {
                return false;
            }
        }
        true
    }
}

#[test]
fn every_running_process_is_reached_whoever_comes_stops_and_goes() {
    for seed in 0..200 {
        let mut world = World::new(seed);
        let usual_size = [3, 5, 8, 14][seed as usize % 4];
        for round in 0..12 {
            world.fault_rate = [0, 0, 20][world.random.usize(..3)];
            for _ in 0..world.random.usize(1..2 * usual_size) {
                world.change_at_random(usual_size);
                let pause = [0, 1, 3, 30][world.random.usize(..4)];
                world.run(TICK * pause);
            }
            world.fault_rate = 0;
            let slowest_audit = AUDIT_INTERVAL * world.next_id.min(2 * usual_size as Id).into();
            assert!(
                world.recovers_within(slowest_audit + SETTLING),
                "seed {seed}, round {round}: {:?}",
                world.cut_off()
            );
        }
    }
}

#[test]
fn the_process_that_moves_needs_no_other_to_run() {
    for count in [3, WATCHES_ALL_UP_TO + 1, WATCHES_ALL_UP_TO + 2, 24] {
        for leaver in 0..count - 1 {
            let mut world = World::settled(leaver.into(), count);
            (0..count - 1).for_each(|id| world.set_stopped(id, true));
            world.kill(leaver);
            let unnoticed = if count - 1 > WATCHES_ALL_UP_TO { AUDIT_INTERVAL } else { Duration::ZERO };
            assert!(world.recovers_within(unnoticed + 60 * TICK), "{leaver} of {count}");
            assert!(world.group.sockets[usize::from(leaver)] == count - 1 && world.cut_off().is_empty());
        }
    }
}

#[test]
fn a_process_that_becomes_the_last_audits_as_the_last() {
    let mut world = World::settled(1, 30);
    (15..30).for_each(|id| world.kill(id));
    world.run(50 * TICK);
    (0..14).for_each(|id| world.set_stopped(id, true));
    world.kill(3);
    assert!(world.recovers_within(AUDIT_INTERVAL + 60 * TICK));
}

#[test]
fn a_program_attached_late_is_put_right() {
    let mut world = World::settled(1, 3);
    world.processes.entry(1).and_modify(|process| process.membership.on_forwarded());
    world.run(TICK);
    world.set_stopped(1, true);
    world.kill(0);
    assert!(world.recovers_within(60 * TICK));
    world.set_stopped(1, false);
    world.run(TICK);
    assert_eq!(world.cut_off(), [2]);
    assert!(world.recovers_within(20 * TICK));
}

#[test]
fn a_small_group_at_rest_does_nothing_and_a_large_one_little() {
    for (count, most_reviews) in [(WATCHES_ALL_UP_TO + 1, 0), (40, 3 * 50)] {
        let mut world = World::settled(1, count);
        (world.reviews, world.group.probes_sent) = (0, 0);
        world.run(50 * AUDIT_INTERVAL);
        assert!(world.reviews <= most_reviews, "{} reviews by {count}", world.reviews);
        assert_eq!(world.group.probes_sent, 0);
    }
}
