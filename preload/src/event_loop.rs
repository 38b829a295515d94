//! Lets a thread that waits for completion events in `epoll_wait` or `poll` take its own packets. That triples the rate of
//! Valkey with 50 clients, when its loops are on `poll`.
//!
//! All these functions are cancellation points, from which a thread unwinds. So their frames have nothing to drop.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::panic::AssertUnwindSafe;
use std::time::{Duration, Instant};
use std::{ptr, slice};

use libc::{epoll_event, nfds_t, pollfd, sigset_t, timespec};
use urxe_runtime::driver::{Served, event_loop};
use urxe_runtime::os::calls::Call;
use urxe_runtime::os::{BlockedSignals, Interrupted, count_ready, readable};
use urxe_verbs::pthread_testcancel;

use crate::loader::Next;
use crate::{fail, missing, unnoticed};

thread_local! {
    /// What a wait sleeps on: the program's descriptors, and the device's sockets.
    static SLEEP_SET: RefCell<Vec<pollfd>> = const { RefCell::new(Vec::new()) };
}

interpose! {
    epoll_wait: fn(fd: c_int, events: *mut epoll_event, most: c_int, timeout: c_int) -> c_int =
        |next| match fd >= 0 && most > 0 && is_served(ptr::null()) {
            true => served_epoll(fd, events, most, timeout),
            false => next(fd, events, most, timeout),
        };
    epoll_pwait: fn(fd: c_int, events: *mut epoll_event, most: c_int, timeout: c_int, mask: *const sigset_t) -> c_int =
        |next| match fd >= 0 && most > 0 && is_served(mask) {
            true => served_epoll(fd, events, most, timeout),
            false => next(fd, events, most, timeout, mask),
        };
    poll: fn(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int = |next| match is_served(ptr::null()) {
        true => served_poll(fds, count, from_millis(timeout)),
        false => next(fds, count, timeout),
    };
    // `_FORTIFY_SOURCE` compiles `poll` to this.
    __poll_chk: fn(fds: *mut pollfd, count: nfds_t, timeout: c_int, size: usize) -> c_int =
        |next| match count as usize <= size / size_of::<pollfd>() && is_served(ptr::null()) {
            true => served_poll(fds, count, from_millis(timeout)),
            false => next(fds, count, timeout, size),
        };
    ppoll: fn(fds: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int =
        |next| match is_served(mask).then(|| timeout.as_ref().map(from_timespec)) {
            Some(None) => served_poll(fds, count, None),
            Some(Some(limit @ Some(_))) => served_poll(fds, count, limit),
            None | Some(Some(None)) => next(fds, count, timeout, mask),
        };
}

/// # Safety
/// The arguments must be fit for `epoll_wait`.
unsafe fn served_epoll(fd: c_int, events: *mut epoll_event, most: c_int, timeout: c_int) -> c_int {
    wait(&mut [readable(fd)], from_millis(timeout), |_, left, mask| {
        static NEXT: Next = Next::new("epoll_pwait\0");
        let left = left.map_or(-1, |left| left.as_nanos().div_ceil(1_000_000) as c_int);
        // SAFETY: the next function has this type.
        let next = unsafe {
            NEXT.get::<extern "C-unwind" fn(c_int, *mut epoll_event, c_int, c_int, *const sigset_t) -> c_int>(
            )
        };
        next.map_or_else(missing, |next| next(fd, events, most, left, mask))
    })
}

/// # Safety
/// `fds` must be null or have `count` entries.
unsafe fn served_poll(fds: *mut pollfd, count: nfds_t, limit: Option<Duration>) -> c_int {
    let finish = |ready: c_int, left: Option<Duration>, mask: *const sigset_t| {
        let left =
            left.map(|left| timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos().into() });
        if ready > 0 {
            ready
        } else {
            bare_ppoll(fds, count, left.as_ref().map_or(ptr::null(), ptr::from_ref), mask)
        }
    };
    // With no descriptors it is a sleep, and the kernel refuses more than an `int` can count.
    if fds.is_null() || !fds.is_aligned() || !matches!(c_int::try_from(count), Ok(1..)) {
        step(event_loop::leave);
        return finish(0, limit, ptr::null());
    }
    // SAFETY: the caller's promise.
    wait(unsafe { slice::from_raw_parts_mut(fds, count as usize) }, limit, finish)
}

fn bare_ppoll(fds: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int {
    static NEXT: Next = Next::new("ppoll\0");
    // SAFETY: the next function has this type.
    let next = unsafe {
        NEXT.get::<extern "C-unwind" fn(*mut pollfd, nfds_t, *const timespec, *const sigset_t) -> c_int>()
    };
    next.map_or_else(missing, |next| next(fds, count, timeout, mask))
}

/// Returns `None` for a time that the kernel would refuse.
fn from_timespec(&timespec { tv_sec, tv_nsec }: &timespec) -> Option<Duration> {
    let nanos = u32::try_from(tv_nsec).ok().filter(|&nanos| nanos < 1_000_000_000)?;
    Some(Duration::new(tv_sec.try_into().ok()?, nanos))
}

fn from_millis(timeout: c_int) -> Option<Duration> {
    timeout.try_into().ok().map(Duration::from_millis)
}

/// Returns whether this thread's wait may serve the sockets. One with a signal mask of its own does not.
#[inline]
fn is_served(mask: *const sigset_t) -> bool {
    let reads_events = event_loop::reads_events();
    if reads_events && !mask.is_null() {
        step(event_loop::leave);
    }
    reads_events && mask.is_null()
}

/// Serves the sockets until one of `fds` is ready, or for a short while, and then has `finish` make the bare call.
/// That gets the number of `fds` that were found ready, what is left of `limit`, and the signal mask to wait with.
fn wait(
    fds: &mut [pollfd],
    limit: Option<Duration>,
    finish: impl FnOnce(c_int, Option<Duration>, *const sigset_t) -> c_int + Copy,
) -> c_int {
    // SAFETY: nothing here needs to be dropped.
    unsafe { pthread_testcancel() };
    let (signals, start) = (BlockedSignals::block(), Instant::now());
    let left = || limit.map(|limit| limit.saturating_sub(start.elapsed()));
    let result = match serve(fds, left, signals) {
        Ok(ready) => finish(ready, left(), &signals.programs_mask()),
        Err(Interrupted) => fail(libc::EINTR),
    };
    signals.restore();
    result
}

/// Returns how many of `fds` are ready. If that is not positive, the bare call has the last word.
fn serve(
    fds: &mut [pollfd],
    left: impl Fn() -> Option<Duration>,
    signals: BlockedSignals,
) -> Result<c_int, Interrupted> {
    let is_over = || left() == Some(Duration::ZERO);
    let may_sleep = !is_over();
    if step(|| event_loop::begin_wait(may_sleep)) != Some(true) {
        return Ok(0);
    }
    let ready = Cell::new(0);
    let is_ready = |fds: &mut [pollfd]| {
        ready.set(count_ready(fds));
        ready.get() != 0
    };
    while let Some(Served::Sleep { sockets, timeout }) =
        step(|| event_loop::serve(|| is_over() || is_ready(fds)))
    {
        let Some(set) = step(|| sleep_set(fds, readable(sockets))).flatten() else {
            step(event_loop::leave);
            break;
        };
        // SAFETY: only a signal handler's wait could change the set, and none runs before the kernel is done with it.
        unsafe { signals.sleep_in_poll(set, left().map_or(timeout, |left| left.min(timeout))) }?;
    }
    if may_sleep && ready.get() == 0 {
        signals.check_poll()?;
    }
    Ok(ready.get())
}

/// Returns `None` if there is no memory for it.
fn sleep_set(fds: &[pollfd], sockets: pollfd) -> Option<*mut [pollfd]> {
    let fill = |set: &RefCell<Vec<pollfd>>| {
        let set = &mut *set.borrow_mut();
        set.clear();
        set.try_reserve(fds.len() + 1).ok()?;
        set.extend(fds.iter().chain([&sockets]));
        Some(ptr::from_mut(&mut set[..]))
    };
    SLEEP_SET.try_with(fill).ok()?
}

fn step<T: Copy>(work: impl FnOnce() -> T) -> Option<T> {
    unnoticed(AssertUnwindSafe(|| {
        let _call = Call::begin();
        work()
    }))
}
