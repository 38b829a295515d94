//! Putting off the signalling of completion channels until a batch of packets is done.
//!
//! A thread that was woken at once would run into the lane's lock. Later, the signal can share a
//! system call, or be left out if it is for the very thread that serves.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use urxe_net::Doorbell;

thread_local! {
    static IS_DEFERRING: Cell<bool> = const { Cell::new(false) };
    static DEFERRED: RefCell<Vec<Arc<Doorbell>>> = const { RefCell::new(Vec::new()) };
}

/// Rings now, unless this thread has a [`Deferral`].
pub(crate) fn ring(doorbell: &Arc<Doorbell>) {
    let defer = |deferred: &RefCell<Vec<_>>| deferred.borrow_mut().push(doorbell.clone());
    // A thread that is exiting may have lost its list.
    if !IS_DEFERRING.get() || DEFERRED.try_with(defer).is_err() {
        doorbell.ring();
    }
}

pub(super) fn is_deferring() -> bool {
    IS_DEFERRING.get()
}

/// While it lives, this thread's rings are collected. It rings those that are left when it is dropped.
pub(super) struct Deferral(());

impl Deferral {
    pub fn begin() -> Self {
        IS_DEFERRING.set(true);
        Self(())
    }

    /// Hands over the rings so far, and counts them.
    pub fn take(&self, take: impl FnMut(Arc<Doorbell>)) -> usize {
        DEFERRED.try_with(|deferred| deferred.borrow_mut().drain(..).map(take).count()).unwrap_or(0)
    }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        IS_DEFERRING.set(false);
        self.take(|doorbell| doorbell.ring());
    }
}
