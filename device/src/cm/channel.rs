//! Event channels, and the delivery of an id's events to its channel.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use urxe_net::ProcessLocal;
use urxe_runtime::os::sync::Mutex;
use urxe_runtime::os::{self, Doorbell, EventQueue, SourceId, os_error};

use super::{Event, EventKind, PortSpace, inherited};
use crate::Result;

pub(super) type Queue = EventQueue<Event>;

/// A queue of the events of any number of [`Id`](super::Id)s.
///
/// Its descriptor is readable while it holds an event. Poll it, but do not read it.
pub struct EventChannel {
    doorbell: Arc<Doorbell>,
    queue: ProcessLocal<Arc<Queue>>,
}

impl std::fmt::Debug for EventChannel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("EventChannel").finish_non_exhaustive()
    }
}

impl EventChannel {
    /// Creates an empty channel, which uses one file descriptor.
    pub fn new() -> Result<Self> {
        let os::EventChannel { doorbell, queue } = os::EventChannel::new()?;
        Ok(Self { doorbell, queue: ProcessLocal::new(queue) })
    }

    pub(super) fn queue(&self) -> Result<&Arc<Queue>> {
        self.queue.get().ok_or_else(inherited)
    }

    /// Takes the oldest event, if there is one.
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
            rustix::io::retry_on_intr(|| Doorbell::wait(self.doorbell.as_raw_fd()))
                .map_err(|error| os_error("wait for an event", error))?;
        }
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }
}

enum Destination {
    /// The id has no channel, so its events wait here: its request has not been taken, or it is closed.
    Held(Vec<EventKind>),
    Channel(Arc<Queue>),
}

/// Where one id's events go.
pub(super) struct EventSink {
    pub token: u64,
    pub space: PortSpace,
    /// Lock this before the channel's queue.
    destination: Mutex<Destination>,
}

impl EventSink {
    pub fn new(space: PortSpace) -> Arc<Self> {
        let destination = Mutex::new(Destination::Held(Vec::new()));
        Arc::new(Self { token: SourceId::unique().0, space, destination })
    }

    pub fn post(&self, kind: EventKind) {
        match &mut *self.destination.lock() {
            Destination::Held(events) => events.push(kind),
            Destination::Channel(queue) => {
                queue.push(SourceId(self.token), Event { token: self.token, kind })
            }
        }
    }

    /// Moves the pending events to `queue`, and sends all later ones there.
    pub fn move_to(&self, queue: &Arc<Queue>) {
        let mut destination = self.destination.lock();
        for kind in self.replace(&mut destination, Destination::Channel(queue.clone())) {
            queue.push(SourceId(self.token), Event { token: self.token, kind });
        }
    }

    /// Detaches from the channel and returns the pending events. They may own ids, so drop them with no lock
    /// held.
    pub fn close(&self) -> Vec<EventKind> {
        self.replace(&mut self.destination.lock(), Destination::Held(Vec::new()))
    }

    fn replace(&self, destination: &mut Destination, new: Destination) -> Vec<EventKind> {
        match std::mem::replace(destination, new) {
            Destination::Held(events) => events,
            Destination::Channel(queue) => {
                queue.withdraw(SourceId(self.token)).into_iter().map(|event| event.kind).collect()
            }
        }
    }
}
