//! Event channels, and the way of an event to the channel that its id is on.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use urxe_net::{Exposed, ProcessLocal};

use super::{Event, EventKind, PortSpace, inherited};
use crate::Result;
use crate::engine::os_error;
use crate::sync::Mutex;

/// A queue of the events of any number of [`Id`](super::Id)s.
///
/// Its descriptor is readable while it holds an event. Poll it, but do not read it.
pub struct EventChannel {
    socket: Arc<Exposed>,
    queue: ProcessLocal<Arc<Queue>>,
}

impl std::fmt::Debug for EventChannel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("EventChannel").finish_non_exhaustive()
    }
}

impl EventChannel {
    /// An empty channel. It takes one descriptor.
    pub fn new() -> Result<Self> {
        let socket = Arc::new(looped_socket().map_err(|error| os_error("make an event channel", error))?);
        let queue = Queue { socket: Arc::downgrade(&socket), entries: Mutex::default() };
        Ok(Self { socket, queue: ProcessLocal::new(Arc::new(queue)) })
    }

    pub(super) fn queue(&self) -> Result<&Arc<Queue>> {
        self.queue.get().ok_or_else(inherited)
    }

    /// The oldest event, if there is one.
    pub fn try_next(&self) -> Result<Option<Event>> {
        let queue = self.queue()?;
        let event = queue.pop();
        if let Some(Event { kind: EventKind::Request { id, .. }, .. }) = &event {
            id.hand_over(queue)?;
        }
        Ok(event)
    }

    /// Waits for an event. Fails with `EAGAIN` instead if the descriptor is `O_NONBLOCK`.
    pub fn wait(&self) -> Result<Event> {
        loop {
            if let Some(event) = self.try_next()? {
                return Ok(event);
            }
            rustix::io::retry_on_intr(|| net::recv(self, &mut [0], RecvFlags::PEEK))
                .map_err(|error| os_error("wait for an event", error))?;
        }
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// A socket connected to itself. Unlike an eventfd, it can be waited on without being emptied, and
/// emptied without waiting, whatever its flags.
fn looped_socket() -> io::Result<Exposed> {
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    // gVisor does not choose a name by itself.
    let mut random = [0; 16];
    rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
    let name = format!("urxe/channel/{:x}", u128::from_ne_bytes(random));
    let address = SocketAddrUnix::new_abstract_name(name.as_bytes())?;
    net::bind(&socket, &address)?;
    net::connect(&socket, &address)?;
    Ok(socket.into())
}

pub(super) struct Queue {
    /// Readable while there is an entry. It closes with the channel, which ids may outlive.
    socket: Weak<Exposed>,
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    by_serial: BTreeMap<u64, Event>,
    /// Each event's token and serial, so that withdrawing an id's events does not visit the others.
    by_token: BTreeSet<(u64, u64)>,
    next_serial: u64,
}

impl Queue {
    fn push(&self, token: u64, kind: EventKind) {
        let mut entries = self.entries.lock();
        let serial = entries.next_serial;
        entries.next_serial += 1;
        entries.by_serial.insert(serial, Event { token, kind });
        entries.by_token.insert((token, serial));
        // A datagram for each event wakes edge-triggered polls. A socket too full for it is readable anyway.
        if let Some(socket) = self.socket.upgrade() {
            let _ = net::send(socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }

    fn pop(&self) -> Option<Event> {
        let mut entries = self.entries.lock();
        let oldest = entries.by_serial.pop_first();
        self.drain_socket_if_empty(&entries);
        let (serial, event) = oldest?;
        entries.by_token.remove(&(event.token, serial));
        Some(event)
    }

    fn withdraw(&self, token: u64) -> Vec<EventKind> {
        let entries = &mut *self.entries.lock();
        let its = entries.by_token.extract_if((token, 0)..=(token, u64::MAX), |_| true);
        let events = its.filter_map(|(_, serial)| entries.by_serial.remove(&serial));
        let withdrawn: Vec<_> = events.map(|event| event.kind).collect();
        if !withdrawn.is_empty() {
            self.drain_socket_if_empty(entries);
        }
        withdrawn
    }

    fn drain_socket_if_empty(&self, entries: &Entries) {
        if entries.by_serial.is_empty()
            && let Some(socket) = self.socket.upgrade()
        {
            while net::recv(&socket, &mut [0], RecvFlags::DONTWAIT).is_ok() {}
        }
    }
}

enum Destination {
    /// The program does not know the id yet.
    Held(Vec<EventKind>),
    Channel(Arc<Queue>),
}

/// Where one id's events go.
pub(super) struct EventSink {
    pub token: u64,
    pub space: PortSpace,
    /// Locked before a queue's entries.
    destination: Mutex<Destination>,
}

impl EventSink {
    pub fn new(space: PortSpace) -> Arc<Self> {
        static NEXT_TOKEN: AtomicU64 = AtomicU64::new(1);
        let destination = Mutex::new(Destination::Held(Vec::new()));
        Arc::new(Self { token: NEXT_TOKEN.fetch_add(1, Relaxed), space, destination })
    }

    pub fn post(&self, kind: EventKind) {
        match &mut *self.destination.lock() {
            Destination::Held(events) => events.push(kind),
            Destination::Channel(queue) => queue.push(self.token, kind),
        }
    }

    /// Sends the events that wait, and all later ones, to `queue`.
    pub fn move_to(&self, queue: &Arc<Queue>) {
        let mut destination = self.destination.lock();
        for kind in self.replace(&mut destination, Destination::Channel(queue.clone())) {
            queue.push(self.token, kind);
        }
    }

    /// Leaves its channel. The events that waited may hold ids, so drop them with no lock held.
    pub fn close(&self) -> Vec<EventKind> {
        self.replace(&mut self.destination.lock(), Destination::Held(Vec::new()))
    }

    fn replace(&self, destination: &mut Destination, new: Destination) -> Vec<EventKind> {
        match std::mem::replace(destination, new) {
            Destination::Held(events) => events,
            Destination::Channel(queue) => queue.withdraw(self.token),
        }
    }
}
