//! The defaults that a sanitizer's shared runtime asks the process for as it starts. A program's own definitions override them.

use std::ffi::c_char;

/// AddressSanitizer refuses to start unless it is the first library, which is how it makes sure of getting the
/// program's calls. It still gets them all: whatever this library interposes, it passes on.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

/// ThreadSanitizer sees this library's calls of `memcpy` and `free`, but not the locks around them.
#[unsafe(no_mangle)]
extern "C" fn __tsan_default_suppressions() -> *const c_char {
    c"called_from_lib:liburxe\n".as_ptr()
}
