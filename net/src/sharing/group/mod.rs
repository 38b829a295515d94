//! Keeps the kernel's steering of packets from other hosts right. While it is not, they are forwarded.
//!
//! [`Membership`] decides for one address, and [`GroupSocket`] carries that out. [`Groups`] has both for each of the
//! device's addresses, and supplies the time and the listings.

mod membership;
mod socket;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use membership::Membership;
use socket::GroupSocket;

use super::events::{Event, Events};
use super::names::{Listing, Names};
use super::places::Place;
use super::range::{RANGE_COUNT, RangePorts};
use super::services::Service;
use super::steering::Key;
use crate::socket::UdpSocket;
use crate::timer_fd::TimerFd;

/// How many of a device's claims are in the steering program, whose size the kernel limits. Requests for its later
/// claims are handed over instead.
const STEERED_SERVICES: usize = 12;
/// How long the list of listeners is used, so that a flood of REJs does not read it for each.
const LISTENERS_LIFETIME: Duration = Duration::from_millis(10);

pub(super) struct Groups {
    names: Names,
    events: Arc<Events>,
    memberships: Vec<(Membership, GroupSocket)>,
    first_range: u16,
    more_ranges: Vec<u16>,
    services: Vec<Service>,
    timer: TimerFd,
    /// What the timer is set for.
    due: Option<Instant>,
    listeners: Option<(Instant, BTreeSet<u16>)>,
}

impl Groups {
    pub fn new(names: Names, events: Arc<Events>, first_range: u16) -> io::Result<Groups> {
        let timer = TimerFd::new()?;
        events.add(timer.fd(), Event::GroupTimer)?;
        Ok(Groups {
            names,
            events,
            memberships: Vec::new(),
            first_range,
            more_ranges: Vec::new(),
            services: Vec::new(),
            timer,
            due: None,
            listeners: None,
        })
    }

    pub fn set_sockets<'a>(&mut self, sockets: impl Iterator<Item = &'a Arc<UdpSocket>>) {
        let mut old = std::mem::take(&mut self.memberships);
        for socket in sockets {
            let kept = old.iter().position(|(_, io)| Arc::ptr_eq(&io.socket, socket));
            self.memberships.push(kept.map(|position| old.swap_remove(position)).unwrap_or_else(|| {
                let io = GroupSocket::new(socket.clone(), self.first_range, self.names, self.events.clone());
                (Membership::new(Instant::now()), io)
            }));
        }
        self.update_keys();
    }

    pub fn add_range(&mut self, range: u16) {
        self.more_ranges.push(range);
        self.update_keys();
    }

    pub fn add_service(&mut self, service: Service) {
        if self.services.len() < STEERED_SERVICES {
            self.services.push(service);
            self.update_keys();
        }
    }

    pub fn remove_service(&mut self, service: Service) {
        self.services.retain(|steered| *steered != service);
        self.update_keys();
    }

    fn update_keys(&mut self) {
        for (membership, io) in &mut self.memberships {
            let services = self.services.iter().filter(|service| service.covers(io.socket.address()));
            let ranges = self.more_ranges.iter().copied().map(Key::Range);
            let keys: Vec<_> = ranges.chain(services.map(|service| Key::Service(service.id))).collect();
            if keys != io.keys {
                io.keys = keys;
                membership.on_change();
            }
        }
        self.set_timer();
    }

    pub fn on_probe(&mut self, socket: &UdpSocket, index: u16) {
        for (membership, io) in &mut self.memberships {
            if std::ptr::eq(&*io.socket, socket) {
                membership.on_probe(index, Instant::now());
            }
        }
        self.set_timer();
    }

    /// Called when a neighbour has had to forward a packet to `socket`'s address, which shows that the steering is
    /// wrong.
    pub fn on_forwarded(&mut self, socket: &UdpSocket) {
        for (membership, io) in &mut self.memberships {
            if io.socket.address() == socket.address() {
                membership.on_forwarded();
            }
        }
        self.set_timer();
    }

    pub fn on_neighbour(&mut self) {
        for (membership, io) in &mut self.memberships {
            let hang_ups = io.serve();
            if hang_ups.watched {
                membership.on_change();
            } else if hang_ups.watcher {
                membership.on_watcher_gone();
            }
        }
        self.set_timer();
    }

    pub fn on_timer(&mut self) {
        if self.timer.take_expiry() {
            self.due = None;
            self.review();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.memberships.is_empty()
    }

    pub fn knows_its_places(&self) -> bool {
        self.memberships.iter().all(|(membership, _)| membership.index().is_some())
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

    /// Publishes what is new, and acts on what all have published. One listing serves every address.
    pub fn review(&mut self) {
        self.memberships.iter_mut().for_each(|(membership, io)| membership.publish(io));
        self.act_on(&self.names.list());
    }

    pub fn act_on(&mut self, listing: &Listing) {
        let (all, now) = (Place::list(listing), Instant::now());
        for (membership, io) in &mut self.memberships {
            let group = io.group();
            let places: Vec<_> = all.iter().filter(|place| place.group == group).collect();
            membership.review(listing.is_known().then_some(&places), io, now);
        }
        self.set_timer();
    }

    fn set_timer(&mut self) {
        let due = self.memberships.iter().filter_map(|(membership, _)| membership.due()).min();
        if std::mem::replace(&mut self.due, due) != due {
            self.timer.set(due.map(|due| due.saturating_duration_since(Instant::now())));
        }
    }
}
