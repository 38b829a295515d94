//! Keeps the locks that strict mode puts on registered pages from showing in the program's own calls.

use std::ffi::{c_int, c_void};
use std::io;

use urxe_runtime::os::memory::pins;

use super::loader::Next;
use super::{missing, unnoticed};

/// Advice that gives pages up, and that the kernel refuses for locked ones.
const DISCARDS: [c_int; 3] = [libc::MADV_DONTNEED, libc::MADV_FREE, libc::MADV_REMOVE];

#[unsafe(no_mangle)]
extern "C" fn madvise(start: *mut c_void, len: usize, advice: c_int) -> c_int {
    static NEXT: Next = Next::new("madvise\0");
    // SAFETY: the next function has this type.
    let Some(next) = (unsafe { NEXT.get::<extern "C" fn(*mut c_void, usize, c_int) -> c_int>() }) else {
        return missing();
    };
    let result = next(start, len, advice);
    let is_refused = || io::Error::last_os_error().raw_os_error() == Some(libc::EINVAL);
    let range = start.addr()..start.addr().saturating_add(len);
    let release = || pins::release_for_discard(range.clone());
    if result == 0 || !DISCARDS.contains(&advice) || !is_refused() || unnoticed(release) != Some(true) {
        return result;
    }
    let result = next(start, len, advice);
    if result != 0 {
        // The lock was not the cause, and the pages are still the same.
        unnoticed(|| pins::after_munlock(range));
    }
    result
}

macro_rules! unlocking {
    ($($name:ident($($arg:ident: $type:ty),*) => $range:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($arg: $type),*) -> c_int {
            static NEXT: Next = Next::new(concat!(stringify!($name), "\0"));
            // SAFETY: the next function has this type.
            let Some(next) = (unsafe { NEXT.get::<extern "C" fn($($type),*) -> c_int>() }) else { return missing() };
            let (result, range) = (next($($arg),*), $range);
            unnoticed(|| pins::after_munlock(range));
            result
        }
    )*};
}

unlocking! {
    munlock(start: *const c_void, len: usize) => start.addr()..start.addr().saturating_add(len);
    munlockall() => 0..usize::MAX;
}
