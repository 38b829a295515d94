//! A thread that delivers connection-manager events and timeouts to connections.
//!
//! With it, a peer's disconnect is answered and its death is noticed whatever the program is doing.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use urxe_runtime::os::Doorbell;

use super::SharedConnection;
use crate::Result;
use crate::cm::{EventChannel, Id};
use urxe_runtime::os::sync::Mutex;
use urxe_runtime::os::{os_error, spawn};

/// Owns the monitor thread, and stops it when dropped.
pub(crate) struct Monitor {
    inner: Arc<Inner>,
    thread: Option<JoinHandle<()>>,
}

/// A deadline, and the connection's address to keep equal deadlines apart.
type TimerKey = (Instant, usize);

struct Inner {
    channel: EventChannel,
    /// Wakes the thread to stop, or when a new timer is the earliest.
    doorbell: Doorbell,
    is_stopping: AtomicBool,
    // Neither of these locks is held while a connection is locked or dropped.
    by_token: Mutex<HashMap<u64, Weak<SharedConnection>>>,
    timers: Mutex<BTreeMap<TimerKey, Weak<SharedConnection>>>,
}

/// One connection's entries in a monitor.
pub(super) struct Watch {
    monitor: Arc<Monitor>,
    connection: Weak<SharedConnection>,
    token: Option<u64>,
    timer: Option<TimerKey>,
}

impl Monitor {
    pub fn start() -> Result<Self> {
        let doorbell = Doorbell::new().map_err(|error| os_error("make an event descriptor", error))?;
        let inner = Arc::new(Inner {
            channel: EventChannel::new()?,
            doorbell,
            is_stopping: false.into(),
            by_token: Mutex::default(),
            timers: Mutex::default(),
        });
        let theirs = inner.clone();
        let thread =
            spawn("urxe-monitor", move || theirs.run()).map_err(|error| os_error("start a thread", error))?;
        Ok(Self { inner, thread: Some(thread) })
    }

    /// Returns the channel that watched ids must deliver their events to.
    pub(super) fn channel(&self) -> &EventChannel {
        &self.inner.channel
    }

    pub(super) fn watch(self: Arc<Self>, connection: &Arc<SharedConnection>, id: Option<&Id>) -> Watch {
        let (connection, token) = (Arc::downgrade(connection), id.map(Id::token));
        self.inner.by_token.lock().extend(token.map(|token| (token, connection.clone())));
        Watch { monitor: self, connection, token, timer: None }
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.inner.is_stopping.store(true, SeqCst);
        self.inner.doorbell.ring();
        // The monitor thread itself may drop the last connection, and must not join itself.
        if let Some(thread) = self.thread.take().filter(|it| it.thread().id() != thread::current().id()) {
            let _ = thread.join();
        }
    }
}

impl Inner {
    fn run(&self) {
        while !self.is_stopping.load(SeqCst) {
            self.sleep();
            while let Ok(Some(event)) = self.channel.try_next() {
                let connection = self.by_token.lock().get(&event.token).and_then(Weak::upgrade);
                connection.inspect(|connection| connection.on_event(event.kind));
            }
            let now = Instant::now();
            while let Some(connection) = self.pop_timer(now) {
                connection.upgrade().inspect(|connection| connection.on_timer());
            }
        }
    }

    fn sleep(&self) {
        let deadline = self.timers.lock().keys().next().map(|&(deadline, _)| deadline);
        let timeout =
            deadline.and_then(|it| Timespec::try_from(it.saturating_duration_since(Instant::now())).ok());
        let mut sources =
            [PollFd::new(&self.doorbell, PollFlags::IN), PollFd::new(&self.channel, PollFlags::IN)];
        if poll(&mut sources, timeout.as_ref()).is_ok() && !sources[0].revents().is_empty() {
            self.doorbell.clear();
        }
    }

    fn pop_timer(&self, now: Instant) -> Option<Weak<SharedConnection>> {
        let mut timers = self.timers.lock();
        Some(timers.first_entry().filter(|first| first.key().0 <= now)?.remove())
    }
}

impl Watch {
    /// Replaces the connection's one timer.
    pub fn set_timer(&mut self, delay: Option<Duration>) {
        let deadline = delay.and_then(|delay| Instant::now().checked_add(delay));
        let mut timers = self.monitor.inner.timers.lock();
        self.timer.and_then(|timer| timers.remove(&timer));
        self.timer = deadline.map(|deadline| (deadline, self.connection.as_ptr().addr()));
        if let Some(timer) = self.timer {
            timers.insert(timer, self.connection.clone());
            if timers.keys().next() == Some(&timer) {
                self.monitor.inner.doorbell.ring();
            }
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.set_timer(None);
        self.token.and_then(|token| self.monitor.inner.by_token.lock().remove(&token));
    }
}
