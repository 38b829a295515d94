//! Events that wait for the program, behind a descriptor that it can poll.

mod unread;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rxe_core::EventKind;
use unread::Unread;
use urxe_net::Doorbell;

use crate::Result;
use crate::engine::{doorbells, os_error};
use crate::sync::Mutex;

/// Something that happened to an object, or to the port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AsyncEvent {
    /// What happened. It also tells what kind of object it happened to.
    pub kind: EventKind,
    /// The tag that the object was made with. The port and the device have none.
    pub tag: Option<u64>,
}

/// Tells apart the objects that raise events, whose tags need not differ.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct SourceId(u64);

pub(crate) struct EventQueue<T> {
    events: Mutex<Unread<Option<SourceId>, T>>,
    /// Rung once for each event.
    pub doorbell: Arc<Doorbell>,
}

impl<T> EventQueue<T> {
    pub fn new() -> Result<Arc<Self>> {
        let doorbell = Doorbell::new().map_err(|error| os_error("make an event descriptor", error))?;
        Ok(Arc::new(Self { events: Mutex::default(), doorbell: doorbell.into() }))
    }

    pub fn push(&self, source: Option<SourceId>, event: T) {
        self.events.lock().push(source, event);
        self.doorbell.ring();
    }

    /// As [`Self::push`], but a thread that is serving the sockets rings once it has finished its batch.
    pub fn push_deferred(&self, source: SourceId, event: T) {
        self.events.lock().push(Some(source), event);
        doorbells::ring(&self.doorbell);
    }

    pub fn is_empty(&self) -> bool {
        self.events.lock().is_empty()
    }

    /// For a caller that has taken a ring, or kept one from being made.
    pub fn pop(&self) -> Option<T> {
        self.events.lock().pop()
    }

    /// Waits as a `read` of the descriptor would.
    pub fn next(&self) -> io::Result<T> {
        loop {
            self.doorbell.take()?;
            if let Some(event) = self.pop() {
                return Ok(event);
            }
        }
    }

    /// Takes back the events of an object that is being destroyed.
    pub fn withdraw(&self, source: SourceId) {
        let mut events = self.events.lock();
        for _ in 0..events.withdraw(&Some(source)) {
            // If this fails, `next` finds a ring without an event, and waits on.
            self.doorbell.try_take();
        }
    }
}

impl<T> AsFd for EventQueue<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }
}

impl SourceId {
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}
