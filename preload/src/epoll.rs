//! Lets a thread that waits for completion events in `epoll` take its own packets.

use std::ffi::c_int;
use std::panic::AssertUnwindSafe;
use std::time::{Duration, Instant};

use libc::{epoll_event, sigset_t};
use urxe_runtime::driver::{Served, event_loop};
use urxe_runtime::os::calls::Call;
use urxe_runtime::os::{BlockedSignals, Interrupted};

use crate::loader::Next;
use crate::{fail, missing, unnoticed};
use urxe_verbs::pthread_testcancel;

type EpollPwait = extern "C-unwind" fn(c_int, *mut epoll_event, c_int, c_int, *const sigset_t) -> c_int;

fn next_pwait() -> Option<EpollPwait> {
    static NEXT: Next = Next::new("epoll_pwait\0");
    // SAFETY: the next function has this type.
    unsafe { NEXT.get() }
}

// Both are cancellation points, from which a thread unwinds.

#[unsafe(no_mangle)]
extern "C-unwind" fn epoll_wait(fd: c_int, events: *mut epoll_event, most: c_int, timeout: c_int) -> c_int {
    static NEXT: Next = Next::new("epoll_wait\0");
    if event_loop::reads_events() {
        return epoll_pwait(fd, events, most, timeout, std::ptr::null());
    }
    // SAFETY: the next function has this type.
    match unsafe { NEXT.get::<extern "C-unwind" fn(c_int, *mut epoll_event, c_int, c_int) -> c_int>() } {
        Some(next) => next(fd, events, most, timeout),
        None => missing(),
    }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn epoll_pwait(
    fd: c_int,
    events: *mut epoll_event,
    most: c_int,
    timeout: c_int,
    mask: *const sigset_t,
) -> c_int {
    let Some(next) = next_pwait() else { return missing() };
    if fd < 0 || most <= 0 || !event_loop::reads_events() {
        return next(fd, events, most, timeout, mask);
    }
    // SAFETY: nothing here needs to be dropped.
    unsafe { pthread_testcancel() };
    let signals = BlockedSignals::block();
    let result = if !mask.is_null() {
        step(event_loop::leave);
        next(fd, events, most, timeout, mask)
    } else if let Ok(left) = serve(fd, timeout, signals) {
        next(fd, events, most, left, &signals.programs_mask())
    } else {
        fail(libc::EINTR)
    };
    signals.restore();
    result
}

/// Serves the sockets until `fd` has something to report, or for a short while. Returns what is left of `timeout`.
fn serve(fd: c_int, timeout: c_int, signals: BlockedSignals) -> Result<c_int, Interrupted> {
    if step(|| event_loop::begin_wait(timeout != 0)) != Some(true) {
        return Ok(timeout);
    }
    let (start, limit) =
        (Instant::now(), u64::try_from(timeout).map_or(Duration::MAX, Duration::from_millis));
    let left = || limit.saturating_sub(start.elapsed());
    while let Some(Served::Sleep { sockets, timeout }) = step(|| event_loop::serve(fd, || left().is_zero())) {
        signals.sleep_in_epoll([sockets, fd], timeout.min(left()))?;
    }
    match timeout {
        0 => Ok(0),
        ..0 => signals.check_epoll().map(|()| timeout),
        _ => signals.check_epoll().map(|()| left().as_nanos().div_ceil(1_000_000) as c_int),
    }
}

fn step<T: Copy>(work: impl FnOnce() -> T + Copy) -> Option<T> {
    unnoticed(AssertUnwindSafe(|| {
        let _call = Call::begin();
        work()
    }))
}
