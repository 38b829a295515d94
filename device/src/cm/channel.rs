//! Event channels, and the way of an event to the channel that its id is on.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::sync::Mutex;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

use super::{Event, EventKind, Origin};
use crate::Result;
use crate::engine::os_error;

/// A queue of the events of any number of [`Id`](super::Id)s.
///
/// Its descriptor is readable while it holds an event. Poll it, but do not read it.
pub struct EventChannel(pub(super) Arc<Queue>);

impl std::fmt::Debug for EventChannel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("EventChannel").finish_non_exhaustive()
    }
}

impl EventChannel {
    /// An empty channel. It takes one descriptor.
    pub fn new() -> Result<Self> {
        let bell = make_bell().map_err(|error| os_error("make an event channel", error))?;
        Ok(Self(Arc::new(Queue { bell, entries: Mutex::default(), origin: Origin::here() })))
    }

    /// The oldest event, if there is one.
    pub fn try_next(&self) -> Result<Option<Event>> {
        self.0.origin.check()?;
        let event = self.0.pop();
        if let Some(Event { kind: EventKind::Request { id, .. }, .. }) = &event {
            id.hand_over(&self.0);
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
        self.0.bell.as_fd()
    }
}

/// A socket connected to itself. Unlike an eventfd, it can be waited on without being emptied, and
/// emptied without waiting, whatever its flags.
fn make_bell() -> io::Result<OwnedFd> {
    let bell = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    net::bind(&bell, &SocketAddrUnix::new_unnamed())?;
    net::connect(&bell, &net::getsockname(&bell)?)?;
    Ok(bell)
}

pub(super) struct Queue {
    bell: OwnedFd,
    entries: Mutex<VecDeque<(Arc<Inbox>, EventKind)>>,
    pub origin: Origin,
}

impl Queue {
    fn push(&self, inbox: &Arc<Inbox>, kind: EventKind) {
        let mut entries = self.entries.lock();
        inbox.queued.fetch_add(1, Relaxed);
        entries.push_back((inbox.clone(), kind));
        // Each event rings, for edge-triggered polls. A bell too full for that is readable anyway.
        let _ = net::send(&self.bell, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    fn pop(&self) -> Option<Event> {
        let mut entries = self.entries.lock();
        let entry = entries.pop_front();
        if entries.is_empty() {
            self.silence();
        }
        let (inbox, kind) = entry?;
        inbox.queued.fetch_sub(1, Relaxed);
        Some(Event { token: inbox.token, kind })
    }

    fn withdraw(&self, inbox: &Inbox) -> Vec<EventKind> {
        let mut entries = self.entries.lock();
        if inbox.queued.swap(0, Relaxed) == 0 {
            return Vec::new();
        }
        let (withdrawn, kept) = entries.drain(..).partition(|(owner, _)| owner.token == inbox.token);
        *entries = kept;
        if entries.is_empty() {
            self.silence();
        }
        withdrawn.into_iter().map(|(_, kind)| kind).collect()
    }

    fn silence(&self) {
        while net::recv(&self.bell, &mut [0], RecvFlags::DONTWAIT).is_ok() {}
    }
}

enum Destination {
    /// The program does not know the id yet.
    Held(Vec<EventKind>),
    Channel(Arc<Queue>),
}

/// Where one id's events go.
pub(super) struct Inbox {
    pub token: u64,
    /// Locked before a queue's entries.
    destination: Mutex<Destination>,
    /// How many entries of its queue are its own. Changes under that queue's lock.
    queued: AtomicUsize,
}

impl Inbox {
    pub fn new() -> Arc<Self> {
        static NEXT_TOKEN: AtomicU64 = AtomicU64::new(1);
        let destination = Mutex::new(Destination::Held(Vec::new()));
        Arc::new(Self { token: NEXT_TOKEN.fetch_add(1, Relaxed), destination, queued: 0.into() })
    }

    pub fn post(self: &Arc<Self>, kind: EventKind) {
        match &mut *self.destination.lock() {
            Destination::Held(events) => events.push(kind),
            Destination::Channel(queue) => queue.push(self, kind),
        }
    }

    /// Sends the events that wait, and all later ones, to `queue`.
    pub fn move_to(self: &Arc<Self>, queue: &Arc<Queue>) {
        let mut destination = self.destination.lock();
        for kind in self.replace(&mut destination, Destination::Channel(queue.clone())) {
            queue.push(self, kind);
        }
    }

    /// Leaves its channel. The events that waited may hold ids, so drop them with no lock held.
    pub fn close(&self) -> Vec<EventKind> {
        self.replace(&mut self.destination.lock(), Destination::Held(Vec::new()))
    }

    fn replace(&self, destination: &mut Destination, new: Destination) -> Vec<EventKind> {
        match std::mem::replace(destination, new) {
            Destination::Held(events) => events,
            Destination::Channel(queue) => queue.withdraw(self),
        }
    }
}
