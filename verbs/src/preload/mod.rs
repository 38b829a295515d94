//! The two ways in which a program goes round the exported verbs: `dlsym`, and the kernel's files.
//!
//! These functions stand before the C library's in every process under `urxe run`, most of which
//! never use RDMA. So a call that is not about RDMA passes through with no lock, allocation or
//! system call, and even in a signal handler or before a sanitizer has started.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod dlsym;
mod files;
mod loader;
mod sysfs;
mod tree;

use std::ffi::c_char;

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
