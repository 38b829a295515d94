//! Support for ThreadSanitizer. It cannot see the device's locks, so it is told that a post happens before
//! the completions and events that follow it. A program may then pass data between threads through a `wr_id`.

use std::sync::OnceLock;

use rxe_core::Checker;

use super::function;

/// Set by the first device. Its address is the one object that all threads synchronise on.
static FOUND: OnceLock<ThreadSanitizer> = OnceLock::new();

/// The sanitizer's functions. They accept any address, and do not access it.
#[derive(Clone, Copy)]
pub(super) struct ThreadSanitizer {
    acquire: extern "C" fn(usize),
    release: extern "C" fn(usize),
}

impl ThreadSanitizer {
    pub fn find() -> Option<Self> {
        // SAFETY: these are the functions' types in `sanitizer/tsan_interface.h`.
        let found =
            unsafe { Self { acquire: function(c"__tsan_acquire")?, release: function(c"__tsan_release")? } };
        Some(*FOUND.get_or_init(|| found))
    }
}

/// Like [`Checker::acquire`], for a thread that has taken an event.
#[inline]
pub fn acquire() {
    if let Some(sanitizer) = FOUND.get() {
        sanitizer.acquire();
    }
}

/// Like [`Checker::release`], for a thread whose call may lead to an event.
#[inline]
pub fn release() {
    if let Some(sanitizer) = FOUND.get() {
        sanitizer.release();
    }
}

impl Checker for ThreadSanitizer {
    fn release(&self) {
        (self.release)((&raw const FOUND).addr());
    }

    fn acquire(&self) {
        (self.acquire)((&raw const FOUND).addr());
    }
}
