//! Keeps the kernel's steering of packets from other hosts right. While it is not, they are forwarded.
//!
//! The program names a socket by its index in the `SO_REUSEPORT` group of its address. The kernel tells no socket its
//! index: it appends a new one, and moves the last into the place of one that closes. So an index only ever falls,
//! and is the lowest of all probes that the socket has had. Each member watches the one before it, and probes the
//! vacant indexes when that goes.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::events::{ACCEPTS_AT_A_TIME, Event, Events};
use super::names::{self, Names, Socket};
use super::places::{GroupId, Place};
use super::range::{RANGE_COUNT, RangePorts};
use super::services::Service;
use super::steering::{self, Key};
use super::watch::has_hung_up;
use crate::socket::UdpSocket;
use crate::timer::Timer;

/// The least time between reviews. It doubles for each that leaves a doubt, since the sockets of a process that has
/// used io_uring close some 20 ms after its names.
const REVIEW_INTERVAL: Duration = Duration::from_millis(5);
const MAX_RETRIES: u32 = 10;
/// Only the oldest claims are in the program, which the kernel limits in size.
const STEERED_SERVICES: usize = 12;
/// How long the list of listeners is used, so that a flood of REJs does not read it for each.
const LISTENERS_LIFETIME: Duration = Duration::from_millis(10);

/// This device's socket in the group of one address.
struct Membership {
    /// Before the socket, so that its place is never published once it has closed.
    names: HashMap<String, Socket>,
    socket: Arc<UdpSocket>,
    index: Option<u16>,
    /// Connections to the member before this one and from the one after it. They hang up when a name goes.
    predecessor: Option<Socket>,
    successor: Option<Socket>,
}

pub(super) struct Groups {
    names: Names,
    events: Arc<Events>,
    memberships: Vec<Membership>,
    first_range: u16,
    more_ranges: Vec<u16>,
    services: Vec<Service>,
    timer: Timer,
    due: Option<Instant>,
    last_review: Instant,
    retries: u32,
    /// The kernel's program may differ from what is published.
    must_steer: bool,
    listeners: Option<(Instant, BTreeSet<u16>)>,
}

impl Groups {
    pub fn new(names: Names, events: Arc<Events>, first_range: u16) -> io::Result<Groups> {
        let timer = Timer::new()?;
        events.add(timer.fd(), Event::GroupTimer)?;
        let (memberships, more_ranges, services, due, retries, must_steer, listeners) = Default::default();
        let last_review = Instant::now();
        Ok(Groups {
            names,
            events,
            memberships,
            first_range,
            more_ranges,
            services,
            timer,
            due,
            last_review,
            retries,
            must_steer,
            listeners,
        })
    }

    pub fn set_sockets<'a>(&mut self, sockets: impl Iterator<Item = &'a Arc<UdpSocket>>) {
        let mut old = std::mem::take(&mut self.memberships);
        for socket in sockets {
            let kept = old.iter().position(|membership| Arc::ptr_eq(&membership.socket, socket));
            self.memberships.push(kept.map(|position| old.swap_remove(position)).unwrap_or_else(|| {
                let (names, index, predecessor, successor) = Default::default();
                Membership { names, socket: socket.clone(), index, predecessor, successor }
            }));
        }
        self.steer_soon();
    }

    pub fn add_range(&mut self, range: u16) {
        self.more_ranges.push(range);
        self.review_soon();
    }

    pub fn add_service(&mut self, service: Service) {
        if self.services.len() < STEERED_SERVICES {
            self.services.push(service);
            self.review_soon();
        }
    }

    pub fn remove_service(&mut self, service: Service) {
        if self.services.extract_if(.., |steered| *steered == service).count() > 0 {
            self.review_soon();
        }
    }

    pub fn on_probe(&mut self, socket: &UdpSocket, index: u16) {
        let membership = self.memberships.iter_mut().find(|it| it.socket.local == socket.local);
        if let Some(membership) = membership.filter(|it| it.index.is_none_or(|own| index < own)) {
            tracing::debug!(address = %socket.local, index, "found the socket's place in its group");
            (membership.index, membership.predecessor, self.retries) = (Some(index), None, 0);
            self.review_within(Duration::ZERO);
        }
    }

    /// For when a packet has gone to the wrong member.
    pub fn steer_soon(&mut self) {
        self.must_steer = true;
        self.review_soon();
    }

    pub fn on_neighbour(&mut self) {
        let mut has_lost = false;
        for Membership { names, predecessor, successor, .. } in &mut self.memberships {
            let callers = |name| std::iter::from_fn(move || names::accept(name).ok()).take(ACCEPTS_AT_A_TIME);
            *successor = names.values().flat_map(callers).last().or(successor.take());
            has_lost |= predecessor.take_if(|connection| has_hung_up(connection)).is_some();
        }
        if has_lost {
            self.review_soon();
        }
    }

    pub fn on_timer(&mut self) {
        if self.timer.take_expiry() {
            self.review();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.memberships.is_empty()
    }

    pub fn knows_its_places(&self) -> bool {
        self.memberships.iter().all(|membership| membership.index.is_some())
    }

    /// The ports of the other members that have a listener.
    pub fn listeners(&mut self) -> impl Iterator<Item = u16> {
        self.listeners.take_if(|(since, _)| since.elapsed() > LISTENERS_LIFETIME);
        let (_, ports) = self.listeners.get_or_insert_with(|| {
            let port = |place: Place| match place.keys[..] {
                [Key::Range(range), .., Key::Service(_)] if range != self.first_range => {
                    Some(RangePorts::new(self.names.udp_port).of(range % RANGE_COUNT as u16))
                }
                _ => None,
            };
            (Instant::now(), Place::list(&self.names.list()).into_iter().filter_map(port).collect())
        });
        ports.iter().copied()
    }

    fn review_soon(&mut self) {
        self.retries = 0;
        self.review_within(REVIEW_INTERVAL.saturating_sub(self.last_review.elapsed()));
    }

    fn review_within(&mut self, delay: Duration) {
        if !self.memberships.is_empty() && self.due.is_none_or(|due| Instant::now() + delay < due) {
            self.due = Some(Instant::now() + delay);
            self.timer.set(Some(delay));
        }
    }

    /// Publishes what is new, and acts on what all have published.
    ///
    /// Of two that do so at once, the later may attach the older program. The packets that are then forwarded have
    /// their owner attach it again.
    pub fn review(&mut self) {
        let published = self.publish().inspect_err(|error| tracing::debug!(%error, "cannot publish"));
        self.act_on(&Place::list(&self.names.list()), published.is_ok());
    }

    /// Attaches the program if it has changed, and probes the indexes that nobody has.
    pub fn act_on(&mut self, places: &[Place], is_published: bool) {
        self.due = None;
        self.timer.set(None);
        let (must_steer, mut is_settled) = (std::mem::take(&mut self.must_steer), is_published);
        for membership in &mut self.memberships {
            if must_steer {
                membership.steer(places);
            }
            membership.probe(places, self.retries);
            is_settled &= membership.watch_predecessor(places, self.names, &self.events);
        }
        self.last_review = Instant::now();
        if !is_settled && self.retries < MAX_RETRIES {
            self.review_within(REVIEW_INTERVAL * (1 << self.retries));
        }
        self.retries = if is_settled { 0 } else { self.retries.saturating_add(1) };
    }

    fn publish(&mut self) -> io::Result<()> {
        for Membership { names, socket, index, successor, .. } in &mut self.memberships {
            let Some(index) = *index else { continue };
            let services = self.services.iter().filter(|service| service.covers(socket.address()));
            let ranges = self.more_ranges.iter().copied().map(Key::Range);
            let keys: Vec<_> = ranges.chain(services.map(|service| Key::Service(service.id))).collect();
            let wanted = Place::names(GroupId::of(socket.local), index, self.first_range, &keys);
            for name in &wanted {
                if !names.contains_key(name) {
                    let claim = self.names.claim(name)?.ok_or(io::ErrorKind::AddrInUse)?;
                    self.events.add(&claim, Event::Group)?;
                    names.insert(name.clone(), claim);
                    (self.must_steer, *successor) = (true, None);
                }
            }
            names.retain(|name, _| wanted.contains(name));
        }
        Ok(())
    }
}

impl Membership {
    fn neighbours<'a>(&self, places: &'a [Place]) -> impl Iterator<Item = &'a Place> + use<'a> {
        let group = GroupId::of(self.socket.local);
        places.iter().filter(move |place| place.group == group)
    }

    fn indexes(&self, places: &[Place]) -> BTreeSet<u16> {
        self.neighbours(places).map(|place| place.index).collect()
    }

    fn steer(&self, places: &[Place]) {
        let keys = |place: &Place| Vec::from_iter(place.keys.iter().map(|&key| (key, place.index)));
        let table = Vec::from_iter(BTreeSet::from_iter(self.neighbours(places).flat_map(keys)));
        let sockets = self.indexes(places).len();
        // What does not fit the kernel's limit is forwarded.
        let mut lens = std::iter::successors(Some(table.len()), |&len| (len > 0).then_some(len * 3 / 4));
        if !lens.any(|len| self.socket.steer(&steering::program(&table[..len], sockets)).is_ok()) {
            tracing::debug!("the kernel takes no steering program");
        }
    }

    /// A member that has moved is at a vacant index, and so is a new one, unless it is above a vacant one. Sockets of
    /// dead and starting processes may come before it, so each retry looks further.
    fn probe(&self, places: &[Place], retries: u32) {
        let indexes = self.indexes(places);
        let vacant = (0..=u16::MAX).find(|index| !indexes.contains(index)).unwrap_or(0);
        let probed = match self.index {
            Some(own) => vacant..own,
            None => {
                let end = usize::from(indexes.last().copied().unwrap_or(0)) + 1 + (1 << (2 * retries.min(6)));
                (if retries < 3 { vacant } else { 0 })..end.min(2 * RANGE_COUNT) as u16
            }
        };
        probed.for_each(|index| self.socket.send_on_host(self.socket.local.port(), &steering::probe(index)));
    }

    /// Gives whether it knows its place, and will learn when the one before it is vacated.
    fn watch_predecessor(&mut self, places: &[Place], names: Names, events: &Events) -> bool {
        let Some(index) = self.index else { return false };
        if index > 0 && self.predecessor.is_none() {
            let mut before = self.neighbours(places).filter(|place| place.index == index - 1);
            let connection = before.find_map(|place| names.connect(&place.name).ok()?);
            self.predecessor = connection.filter(|connection| events.add(connection, Event::Group).is_ok());
        }
        index == 0 || self.predecessor.is_some()
    }
}
