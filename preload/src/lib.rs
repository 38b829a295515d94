//! What a program does to a device besides calling verbs: `dlsym`, reading the kernel's files, netlink, waiting in
//! `epoll`, exiting and closing descriptors.
//!
//! These functions stand before the C library's in every process under `urxe run`, most of which
//! never use RDMA. So a call that is not about RDMA passes through with no lock, allocation or
//! system call, and even in a signal handler or before a sanitizer has started.

#![allow(unsafe_code)]

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod dlsym;
mod epoll;
mod files;
mod loader;
mod memory;
mod netlink;
mod port;
mod process;
mod raw_exit;
mod sanitizers;
mod sysfs;
mod tree;

use std::ffi::{c_char, c_int};
use std::panic::{UnwindSafe, catch_unwind};

use urxe_verbs::boundary::{Convention, without_cancellation};

/// What follows `prefix` in a C string. Unlike `CStr` it calls nothing, and stops at the first difference.
///
/// # Safety
/// `text` must be null or a C string, and `prefix` must hold no zero before its last byte.
#[inline]
unsafe fn strip_prefix(text: *const c_char, prefix: &[u8]) -> Option<*const c_char> {
    // SAFETY: each byte that is read follows one that was not the terminator.
    let matches = |(at, &byte): (usize, &u8)| unsafe { *text.add(at).cast::<u8>() == byte };
    (!text.is_null() && prefix.iter().enumerate().all(matches)).then(|| text.wrapping_add(prefix.len()))
}

/// Does `work` without a change to `errno`, a panic, or a cancellation of the thread.
fn unnoticed<T>(work: impl FnOnce() -> T + UnwindSafe) -> Option<T> {
    // SAFETY: the location of this thread's errno is always valid.
    unsafe {
        let errno = *libc::__errno_location();
        let result = without_cancellation(|| catch_unwind(work).ok());
        *libc::__errno_location() = errno;
        result
    }
}

/// Fails as a function that this C library lacks.
fn missing<C: Convention>() -> C {
    fail(libc::ENOSYS)
}

fn fail<C: Convention>(errno: c_int) -> C {
    // SAFETY: the location of this thread's errno is always valid.
    unsafe { *libc::__errno_location() = errno };
    C::failure(errno)
}
