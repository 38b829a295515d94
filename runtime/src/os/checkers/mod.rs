//! The checkers that the program may run under: valgrind's memcheck, AddressSanitizer and ThreadSanitizer.

#![allow(unsafe_code)]

mod address;
pub mod thread;
pub mod valgrind;

use std::ffi::{CStr, c_void};
use std::sync::Arc;

use rxe_core::Checker;

/// Returns the checker that the process runs under. They cannot be combined, so there is at most one.
pub fn present() -> Option<Arc<dyn Checker>> {
    if valgrind::is_memcheck() {
        return Some(Arc::new(valgrind::Memcheck));
    }
    match address::AddressSanitizer::find() {
        Some(sanitizer) => Some(Arc::new(sanitizer)),
        None => thread::ThreadSanitizer::find().map(|sanitizer| Arc::new(sanitizer) as _),
    }
}

/// Looks up a function of a sanitizer's runtime, if that is loaded.
///
/// # Safety
/// `F` must be a pointer to a function of its type.
unsafe fn function<F>(name: &CStr) -> Option<F> {
    // SAFETY: the name is a C string, and the rest is the caller's promise.
    unsafe {
        let address: *mut c_void = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        if address.is_null() {
            // Clear the error, so that the program's own `dlerror` does not see it.
            libc::dlerror();
        }
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}
