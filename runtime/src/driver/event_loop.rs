//! Serving the sockets in the `epoll_wait` or `poll` of a thread that reads completion events.
//!
//! The caller makes the wait from these steps, as [`CompletionChannel`](super::CompletionChannel) does its own.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use urxe_net::Generation;

use super::{Engine, Served};
use crate::os::calls;
use crate::policy::{Role, WaitKind};

/// This many waits after a thread has read an event are taken to wait for the next.
const WAITS_AFTER_EVENT: u32 = 8;

/// Until it is set, nothing touches thread-local storage, whose first use may allocate.
static HAS_EVENTS: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Where this thread's last event came from.
    static DEVICE: RefCell<Option<(Weak<Engine>, Generation)>> = const { RefCell::new(None) };
    static WAITS_LEFT: Cell<u32> = const { Cell::new(0) };
}

fn device() -> Option<Arc<Engine>> {
    let current = |(engine, generation): &(Weak<Engine>, Generation)| {
        generation.is_current().then(|| engine.upgrade())?
    };
    // A thread that is exiting may have lost it.
    DEVICE.try_with(|device| device.borrow().as_ref().and_then(current)).ok()?
}

/// This thread has read an event of `engine`.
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

/// The thread is about to wait, or only to look if it `may_sleep` not. Returns whether it is to [`serve`].
pub fn begin_wait(may_sleep: bool) -> bool {
    let left = WAITS_LEFT.get().saturating_sub(1);
    WAITS_LEFT.set(left);
    match device() {
        // A look does not show where the thread sleeps, so it claims nothing.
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

/// The thread is about to wait where it serves no sockets.
pub fn leave() {
    if let Some(engine) = device().filter(|engine| engine.callers.own_role() == Some(Role::Waiter)) {
        engine.release_lease();
    }
}
