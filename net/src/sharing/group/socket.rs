//! The sockets and names through which a [`Membership`](super::membership::Membership) acts.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::membership::{GroupIo, Table, WATCHES_ALL_UP_TO};
use crate::sharing::events::{ACCEPTS_AT_A_TIME, Event, Events};
use crate::sharing::names::{self, Names, Socket};
use crate::sharing::places::{GroupId, Place};
use crate::sharing::steering::{self, Key};
use crate::sharing::watch::has_hung_up;
use crate::socket::UdpSocket;

/// How many watchers a name keeps. That is twice the usual most, since a stopped member goes on watching a place when
/// it no longer needs to.
const MAX_WATCHERS: usize = 2 * WATCHES_ALL_UP_TO as usize;

/// One of this device's names. Closing it hangs up on its watchers, whether they have been accepted or not.
struct Published {
    index: u16,
    name: Socket,
    /// The accepted connections, oldest first.
    watchers: VecDeque<Socket>,
}

/// Which connections have hung up.
#[derive(Default)]
pub(super) struct HangUps {
    pub watched: bool,
    pub watcher: bool,
}

/// This device's socket in the group of one address.
pub(super) struct GroupSocket {
    /// Dropped before the socket, so that its place is never published once it has closed.
    published: HashMap<String, Published>,
    pub socket: Arc<UdpSocket>,
    /// The further ranges and the services to publish beside the first range.
    pub keys: Vec<Key>,
    first_range: u16,
    watched: HashMap<String, Socket>,
    names: Names,
    events: Arc<Events>,
}

impl GroupSocket {
    pub fn new(socket: Arc<UdpSocket>, first_range: u16, names: Names, events: Arc<Events>) -> GroupSocket {
        let (published, watched) = (HashMap::new(), HashMap::new());
        GroupSocket { published, socket, keys: Vec::new(), first_range, watched, names, events }
    }

    pub fn group(&self) -> GroupId {
        GroupId::of(self.socket.local)
    }

    /// Accepts new watchers, and closes the connections that have hung up.
    pub fn serve(&mut self) -> HangUps {
        let mut hang_ups = HangUps::default();
        for Published { name, watchers, .. } in self.published.values_mut() {
            for watcher in std::iter::from_fn(|| names::accept(name).ok()).take(ACCEPTS_AT_A_TIME) {
                // Without this event, audits only stay rarer than they should for a while.
                let _ = self.events.add(&watcher, Event::Group);
                watchers.push_back(watcher);
            }
            let before = watchers.len();
            watchers.retain(|watcher| !has_hung_up(watcher));
            hang_ups.watcher |= watchers.len() < before;
            watchers.drain(..watchers.len().saturating_sub(MAX_WATCHERS));
        }
        hang_ups.watched = self.watched.extract_if(|_, connection| has_hung_up(connection)).count() > 0;
        hang_ups
    }

    fn claim(&mut self, index: u16) -> io::Result<bool> {
        // Names with an outdated index are closed first, which also frees descriptors. Those with the same index are
        // closed last, so that the place is never unpublished in between.
        self.published.retain(|_, published| published.index == index);
        let wanted = Place::names(self.group(), index, self.first_range, &self.keys);
        let mut is_new = false;
        for text in &wanted {
            if !self.published.contains_key(text) {
                let name = self.names.claim(text)?.ok_or(io::ErrorKind::AddrInUse)?;
                self.events.add(&name, Event::Group)?;
                self.published.insert(text.clone(), Published { index, name, watchers: VecDeque::new() });
                is_new = true;
            }
        }
        self.published.retain(|text, _| wanted.contains(text));
        Ok(is_new)
    }
}

impl GroupIo for GroupSocket {
    fn publish(&mut self, index: u16) -> Option<bool> {
        self.claim(index).inspect_err(|error| tracing::debug!(%error, "cannot publish")).ok()
    }

    fn steer(&mut self, table: &Table, sockets: usize) {
        let table = Vec::from_iter(table.iter().copied());
        // What does not fit the kernel's limit is forwarded.
        let mut lens = std::iter::successors(Some(table.len()), |&len| (len > 0).then_some(len * 3 / 4));
        if !lens.any(|len| self.socket.steer(&steering::program(&table[..len], sockets)).is_ok()) {
            tracing::debug!("the kernel takes no steering program");
        }
    }

    fn probe(&mut self, indexes: Range<u16>) {
        indexes.for_each(|index| self.socket.send_on_host(self.socket.local.port(), &steering::probe(index)));
    }

    fn watch(&mut self, places: &[&Place]) -> bool {
        self.watched.retain(|name, _| places.iter().any(|place| place.name == *name));
        for Place { name, .. } in places {
            if !self.watched.contains_key(name)
                && let Ok(Some(connection)) = self.names.connect(name)
                && self.events.add(&connection, Event::Group).is_ok()
            {
                self.watched.insert(name.clone(), connection);
            }
        }
        self.watched.len() == places.len()
    }
}
