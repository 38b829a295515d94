//! Serving the sockets in the `epoll_wait` of a thread that reads completion events.

use std::cell::{Cell, RefCell};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::Context;
use super::context::WeakContext;
use crate::engine::{Awaited, BlockedSignals, EPOLL_WAITS_AFTER_EVENT, Engine};

/// Until it is set, nothing touches thread-local storage, whose first use may allocate.
static HAS_EVENTS: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Where this thread's last event came from.
    static CONTEXT: RefCell<WeakContext> = RefCell::default();
    static WAITS_LEFT: Cell<u32> = const { Cell::new(0) };
}

/// How the served part of a wait has ended.
#[derive(Debug)]
pub enum Served {
    /// The last look has found something.
    Ready,
    /// A signal has been handled.
    Interrupted,
    /// The caller is to sleep for the rest of its time.
    For(Duration),
}

/// This thread is reading an event that was waiting for it.
pub(super) fn note_event(context: &Context) {
    if WAITS_LEFT.replace(EPOLL_WAITS_AFTER_EVENT) == 0 {
        HAS_EVENTS.store(true, Relaxed);
    }
    // A thread that is exiting may have lost it.
    let _ = CONTEXT.try_with(|last| {
        if !last.borrow().is(context) {
            let before = last.replace(WeakContext::of(context)).upgrade();
            if let (Some(Ok(before)), Ok(now)) = (before.as_ref().map(Context::engine), context.engine())
                && !Arc::ptr_eq(before, now)
            {
                stop_serving(before);
            }
        }
    });
}

/// Whether this thread has lately read an event. It is safe in a signal handler if the process has read none.
#[inline]
pub fn reads_events() -> bool {
    HAS_EVENTS.load(Relaxed) && WAITS_LEFT.get() > 0
}

/// Stands for the start of a sleep on `fd` of up to `timeout`. `is_ready` is a look at it that does not sleep.
pub fn serve(fd: BorrowedFd<'_>, timeout: Duration, is_ready: impl FnMut() -> bool) -> Served {
    let context = CONTEXT.try_with(|last| last.borrow().upgrade()).ok().flatten();
    let left = WAITS_LEFT.get().saturating_sub(1);
    WAITS_LEFT.set(left);
    match context.as_ref().map(Context::engine) {
        // A look does not show where the thread sleeps, so it claims nothing.
        Some(Ok(engine)) if left > 0 && (!timeout.is_zero() || engine.is_waiter()) => {
            return wait(engine, fd, timeout, is_ready);
        }
        Some(Ok(engine)) => stop_serving(engine),
        _ => {}
    }
    Served::For(Duration::ZERO)
}

fn wait(
    engine: &Engine,
    fd: BorrowedFd<'_>,
    timeout: Duration,
    mut is_ready: impl FnMut() -> bool,
) -> Served {
    let Some(mut wait) = engine.begin_wait(Awaited::Descriptor(fd)) else {
        return Served::For(Duration::ZERO);
    };
    wait.look();
    if timeout.is_zero() {
        return Served::For(Duration::ZERO);
    }
    if is_ready() {
        return Served::Ready;
    }
    let (signals, start) = (BlockedSignals::new(), Instant::now());
    // It has just been asked.
    let (mut has_asked, mut has_event) = (true, false);
    let ask = || {
        has_event = !std::mem::take(&mut has_asked) && is_ready();
        has_event
    };
    wait.serve(ask, timeout);
    match has_event {
        true => Served::Ready,
        false if signals.would_interrupt(false) => Served::Interrupted,
        false => Served::For(start.elapsed()),
    }
}

fn stop_serving(engine: &Engine) {
    if engine.is_waiter() {
        engine.leave_to_background();
    }
}
