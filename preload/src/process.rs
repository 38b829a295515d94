//! Tells the devices what the kernel would tell a card's driver: that the process exits, or closes its descriptors.

use std::ffi::{c_int, c_long, c_uint, c_void};
use std::ops::RangeInclusive;
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use urxe_runtime::driver::exit;

use crate::loader::{Next, Object};
use crate::{raw_exit, unnoticed};

/// A key whose destructor runs if the main thread ends before the process does.
static MAIN_THREAD: AtomicU32 = AtomicU32::new(0);

unsafe extern "C" {
    fn __cxa_at_quick_exit(handler: extern "C" fn(), library: *mut c_void) -> c_int;
}

/// Registers handlers for `quick_exit` and for the end of the main thread.
pub fn watch_exits() {
    // A library that comes by `dlopen`, or after a sanitizer, does not get the program's calls.
    let is_interposed = [c"_exit", c"_Exit"].into_iter().all(Object::own_is_first_with);
    let mut key = 0;
    // SAFETY: the handlers are plain functions that do not unwind.
    unsafe {
        // Handlers run in reverse order, so this one runs after the program's.
        if is_interposed && __cxa_at_quick_exit(before_immediate_exit, ptr::null_mut()) == 0 {
            exit::promise_every_exit(raw_exit::is_absent);
        }
        if libc::pthread_key_create(&mut key, Some(main_thread_ends)) == 0 {
            MAIN_THREAD.store(key, Relaxed);
            mark_main_thread();
            libc::pthread_atfork(None, None, Some(mark_main_thread));
        }
    }
}

extern "C" fn mark_main_thread() {
    // SAFETY: the key exists, and its value is never read.
    unsafe { libc::pthread_setspecific(MAIN_THREAD.load(Relaxed), ptr::dangling()) };
}

extern "C" fn main_thread_ends(_: *mut c_void) {
    unnoticed(exit::main_thread_ends);
}

extern "C" fn before_immediate_exit() {
    unnoticed(exit::before_immediate_exit);
}

macro_rules! exits {
    ($($name:ident)|+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(status: c_int) -> ! {
            static NEXT: Next = Next::new(concat!(stringify!($name), "\0"));
            before_immediate_exit();
            // SAFETY: the next function has this type, and the system call takes any status.
            unsafe {
                NEXT.get::<extern "C" fn(c_int)>().inspect(|next| next(status));
                loop {
                    libc::syscall(libc::SYS_exit_group, c_long::from(status));
                }
            }
        }
    )+};
}

exits!(_exit | _Exit);

#[inline]
fn before_closing(descriptors: RangeInclusive<c_int>) {
    if urxe_net::is_any_private(descriptors) {
        // SAFETY: each function of this library enters the device within a `Call`, and only copies a `Buffer`.
        unnoticed(|| unsafe { exit::before_descriptors_close() });
    }
}

fn saturated(descriptor: c_uint) -> c_int {
    descriptor.try_into().unwrap_or(c_int::MAX)
}

interpose! {
    close: fn(fd: c_int) -> c_int = |next| {
        before_closing(fd..=fd);
        next(fd)
    };
    dup2: fn(old: c_int, new: c_int) -> c_int = |next| {
        if old != new {
            before_closing(new..=new);
        }
        next(old, new)
    };
    dup3: fn(old: c_int, new: c_int, flags: c_int) -> c_int = |next| {
        if old != new {
            before_closing(new..=new);
        }
        next(old, new, flags)
    };
    (closefrom added in "2.34"): fn(first: c_int) -> () = |next| {
        before_closing(first..=c_int::MAX);
        next(first)
    };
    (close_range added in "2.34"): fn(first: c_uint, last: c_uint, flags: c_uint) -> c_int = |next| {
        if flags & libc::CLOSE_RANGE_CLOEXEC == 0 {
            before_closing(saturated(first)..=saturated(last));
        }
        next(first, last, flags)
    };
}
