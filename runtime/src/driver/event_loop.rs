//! Serving the sockets in the `epoll_wait` or `poll` of a thread that reads completion events.
//!
//! The interposed `epoll_wait` builds its wait from these steps, as
//! [`CompletionChannel`](super::CompletionChannel) does for its own.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use urxe_net::Generation;

use super::{Engine, Served};
use crate::os::calls;
use crate::policy::{Role, WaitKind};

/// This many waits after a thread has read an event are taken to wait for the next.
const WAITS_AFTER_EVENT: u32 = 8;

/// Set by the process's first event. Until then nothing touches thread-local storage, whose first use may
/// allocate.
static HAS_EVENTS: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The device of this thread's last event.
    static DEVICE: RefCell<Option<(Weak<Engine>, Generation)>> = const { RefCell::new(None) };
    static WAITS_LEFT: Cell<u32> = const { Cell::new(0) };
}

fn device() -> Option<Arc<Engine>> {
    let current = |(engine, generation): &(Weak<Engine>, Generation)| {
        generation.is_current().then(|| engine.upgrade())?
    };
    // An exiting thread's thread-local storage may already be destroyed.
    DEVICE.try_with(|device| device.borrow().as_ref().and_then(current)).ok()?
}

/// Records that this thread has read an event of `engine`.
pub(super) fn note_event(engine: &Arc<Engine>) {
    if WAITS_LEFT.replace(WAITS_AFTER_EVENT) == 0 {
        HAS_EVENTS.store(true, Relaxed);
    }
    let _ = DEVICE.try_with(|last| {
        if last.borrow().as_ref().is_none_or(|(last, _)| last.as_ptr() != Arc::as_ptr(engine)) {
            leave();
            last.replace(Some((Arc::downgrade(engine), Generation::current())));
        }
    });
}

/// Returns whether this thread has lately read an event, and is outside the verbs, which have waits of their own. It is
/// safe in a signal handler if the process has read none.
#[inline]
pub fn reads_events() -> bool {
    HAS_EVENTS.load(Relaxed) && WAITS_LEFT.get() > 0 && !calls::is_inside()
}

/// Called at the start of `epoll_wait`. `may_sleep` is false for a zero timeout. Returns true if the thread
/// should call [`serve`].
pub fn begin_wait(may_sleep: bool) -> bool {
    let left = WAITS_LEFT.get().saturating_sub(1);
    WAITS_LEFT.set(left);
    match device() {
        // A zero timeout does not show where the thread really sleeps, so it cannot acquire the lease.
        Some(engine) if left > 0 && (may_sleep || engine.callers.own_role() == Some(Role::Waiter)) => {
            engine.begin_wait(WaitKind::EventLoop)
        }
        _ => {
            leave();
            false
        }
    }
}

/// Serves until the wait `is_ready` to end, or the thread is to sleep.
pub fn serve(is_ready: impl FnMut() -> bool) -> Served {
    device().map_or(Served::Over, |engine| engine.serve(None, is_ready))
}

/// Releases the lease, because the thread is about to wait without serving the sockets.
pub fn leave() {
    if let Some(engine) = device().filter(|engine| engine.callers.own_role() == Some(Role::Waiter)) {
        engine.release_lease();
    }
}
