//! Lets a thread that waits for completion events in `epoll` take its own packets.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use libc::{epoll_event, sigset_t};
use urxe::internal::event_loop::{Served, reads_events, serve};

use super::loader::Next;
use super::{fail, missing, unnoticed};
use crate::events::pthread_testcancel;

// Both are cancellation points, from which a thread unwinds.

#[unsafe(no_mangle)]
extern "C-unwind" fn epoll_wait(fd: c_int, events: *mut epoll_event, most: c_int, timeout: c_int) -> c_int {
    static NEXT: Next = Next::new("epoll_wait\0");
    // SAFETY: the next function has this type.
    match unsafe { NEXT.get::<extern "C-unwind" fn(c_int, *mut epoll_event, c_int, c_int) -> c_int>() } {
        Some(next) => wait(fd, timeout, move |timeout| next(fd, events, most, timeout)),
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
    type Function = extern "C-unwind" fn(c_int, *mut epoll_event, c_int, c_int, *const sigset_t) -> c_int;
    static NEXT: Next = Next::new("epoll_pwait\0");
    // SAFETY: the next function has this type.
    match unsafe { NEXT.get::<Function>() } {
        Some(next) if mask.is_null() => {
            wait(fd, timeout, move |timeout| next(fd, events, most, timeout, mask))
        }
        Some(next) => next(fd, events, most, timeout, mask),
        None => missing(),
    }
}

/// `next` is the program's call, with another timeout in milliseconds.
#[inline]
fn wait(fd: c_int, timeout: c_int, next: impl Fn(c_int) -> c_int + Copy) -> c_int {
    if fd < 0 || !reads_events() {
        return next(timeout);
    }
    // SAFETY: nothing here needs to be dropped.
    unsafe { pthread_testcancel() };
    let (limit, mut count) = (u64::try_from(timeout).map_or(Duration::MAX, Duration::from_millis), 0);
    let is_ready = || {
        count = next(0);
        count != 0
    };
    // SAFETY: it is only polled, which is harmless if it is not open.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    match unnoticed(AssertUnwindSafe(|| serve(fd, limit, is_ready))) {
        Some(Served::Ready) if count > 0 => count,
        Some(Served::Interrupted) => fail(libc::EINTR),
        Some(Served::For(spent)) if timeout > 0 => next(timeout - spent.min(limit).as_millis() as c_int),
        // After an error this gives it again, with its `errno`.
        _ => next(timeout),
    }
}
