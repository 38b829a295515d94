//! An epoll instance that gathers all of port sharing's events into one descriptor for the background thread.

use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};

use rustix::event::epoll::{self, EventData, EventFlags};

use crate::fork::descriptor::Private;
use crate::sys::ReadyList;

/// How many connections are accepted on one name before other work has its turn.
pub(super) const ACCEPTS_AT_A_TIME: usize = 64;
const EVENTS_AT_A_TIME: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Event {
    /// Neighbours want to watch this device.
    Watchers,
    /// Something has come from the watched owner of this range.
    Watched(u16),
    /// Neighbours have requests for a claim on this service.
    Service(u32),
    /// An accepted neighbour has sent its request.
    Request,
    /// A neighbour in a `SO_REUSEPORT` group has come or gone.
    Group,
    GroupTimer,
}

impl Event {
    fn token(self) -> EventData {
        let (kind, value) = match self {
            Event::Watchers => (0, 0),
            Event::Watched(range) => (1, range.into()),
            Event::Service(service) => (2, service),
            Event::Request => (3, 0),
            Event::Group => (4, 0),
            Event::GroupTimer => (5, 0),
        };
        EventData::new_u64(kind << 32 | u64::from(value))
    }

    fn from_token(token: u64) -> Event {
        match token >> 32 {
            0 => Event::Watchers,
            1 => Event::Watched(token as u16),
            2 => Event::Service(token as u32),
            3 => Event::Request,
            4 => Event::Group,
            _ => Event::GroupTimer,
        }
    }
}

/// The epoll instance. It is edge-triggered, so that a connection which cannot be accepted makes nothing spin. An event
/// may be spurious.
#[derive(Debug)]
pub(super) struct Events(Private<OwnedFd>);

const FLAGS: EventFlags = EventFlags::IN.union(EventFlags::ET);

impl Events {
    pub fn new() -> io::Result<Events> {
        Private::open(|| epoll::create(epoll::CreateFlags::CLOEXEC)).map(Events)
    }

    pub fn raw(&self) -> RawFd {
        self.0.raw()
    }

    pub fn add(&self, source: impl AsFd, event: Event) -> io::Result<()> {
        Ok(epoll::add(&self.0, source, event.token(), FLAGS)?)
    }

    /// Makes `event` fire again if `source` is still ready.
    pub fn rearm(&self, source: impl AsFd, event: Event) {
        // Changing a registered descriptor allocates nothing, so it does not fail.
        let _ = epoll::modify(&self.0, source, event.token(), FLAGS);
    }

    pub fn take(&self) -> impl Iterator<Item = Event> + use<> {
        let mut ready = ReadyList::default();
        ready.make_room(EVENTS_AT_A_TIME);
        ready.fill(self.0.as_fd());
        (0..ready.len()).map(move |place| Event::from_token(ready.token(place)))
    }
}
