//! The events that keep an object from being destroyed.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, MutexGuard};

use urxe_runtime::observe::recorder::{Blocked, Wait};

/// How many of an object's events the program has taken and not yet acknowledged.
#[derive(Default)]
pub struct Unacknowledged {
    count: Mutex<u64>,
    /// Spares each acknowledgement a system call while nobody waits.
    is_awaited: AtomicBool,
    none: Condvar,
}

impl Unacknowledged {
    fn count(&self) -> MutexGuard<'_, u64> {
        urxe_net::lock(&self.count)
    }

    pub fn add(&self) {
        *self.count() += 1;
    }

    pub fn acknowledge(&self, events: u32) {
        let mut count = self.count();
        *count = count.saturating_sub(events.into());
        if self.is_awaited.load(Relaxed) {
            self.none.notify_all();
        }
    }

    pub fn wait(&self) {
        self.is_awaited.store(true, Relaxed);
        if *self.count() > 0 {
            let blocked = Blocked::begin(Wait::Acknowledgement);
            drop(self.none.wait_while(self.count(), |count| *count > 0));
            blocked.end();
        }
    }
}
