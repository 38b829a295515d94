//! Starting and pausing a thread in someone else's process.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::{Builder, JoinHandle};

use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use rxe_core::Interval;
use urxe_net::ProcessStatic;

/// Rust's default. Naming it keeps the program's `RUST_MIN_STACK` from applying to our threads.
const STACK_BYTES: usize = 2 << 20;

static THREADS: ProcessStatic<AtomicUsize> = ProcessStatic::new();

/// Returns how many of the process's threads are ours. One that is starting or ending may be left out.
pub fn own_threads() -> usize {
    THREADS.get().load(SeqCst)
}

/// Returns a number that no other living thread has. Unlike a thread-local, it never allocates.
#[inline]
pub fn thread_address() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

/// Pauses this thread for at most `time`. Unlike the C library's sleep, it is no cancellation point.
pub fn sleep(time: Interval) {
    if let Ok(time) = std::time::Duration::from(time).try_into() {
        let _ = rustix::thread::nanosleep(&time);
    }
}

/// Starts a thread with every signal blocked, so that the program's signals go to its own threads.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let thread = Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(|| {
        let threads = THREADS.get();
        threads.fetch_add(1, SeqCst);
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        threads.fetch_sub(1, SeqCst);
    });
    // SAFETY: `before` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    // The C library says `EAGAIN` when there is no room for the stack too.
    thread.map_err(|error| if has_room_for_stack() { error } else { Errno::NOMEM.into() })
}

fn has_room_for_stack() -> bool {
    // With its guard and its thread-local storage.
    let (len, protection) = (2 * STACK_BYTES, ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the calls touch only a new mapping.
    unsafe {
        mmap_anonymous(std::ptr::null_mut(), len, protection, MapFlags::PRIVATE)
            .and_then(|stack| munmap(stack, len))
    }
    .is_ok()
}
