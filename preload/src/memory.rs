//! Keeps the locks that strict mode puts on registered pages from showing in the program's own calls.

use std::ffi::{c_int, c_uint, c_void};
use std::io;
use std::ops::Range;
use std::panic::AssertUnwindSafe;

use urxe_runtime::os::memory::pins;

use crate::loader::Next;
use crate::{fail, missing, unnoticed};

/// Advice that gives pages up, and that the kernel refuses for locked ones.
const DISCARDS: [c_int; 3] = [libc::MADV_DONTNEED, libc::MADV_FREE, libc::MADV_REMOVE];

#[unsafe(no_mangle)]
extern "C" fn madvise(start: *mut c_void, len: usize, advice: c_int) -> c_int {
    static NEXT: Next = Next::new("madvise\0");
    // SAFETY: the next function has this type.
    let Some(next) = (unsafe { NEXT.get::<extern "C" fn(*mut c_void, usize, c_int) -> c_int>() }) else {
        return missing();
    };
    let mut result = next(start, len, advice);
    if result != 0 && DISCARDS.contains(&advice) && errno() == libc::EINVAL {
        let mut error = libc::EINVAL;
        let retry = || {
            result = next(start, len, advice);
            error = errno();
            result == 0
        };
        unnoticed(AssertUnwindSafe(|| pins::retry_discard(range(start, len), retry)));
        return if result == 0 { 0 } else { fail(error) };
    }
    result
}

fn errno() -> c_int {
    io::Error::last_os_error().raw_os_error().unwrap_or_default()
}

fn range(start: *const c_void, len: usize) -> Range<usize> {
    start.addr()..start.addr().saturating_add(len)
}

/// Exports each name as the next function of that name, and then tells the pins what it has done.
macro_rules! locking {
    ($($name:ident($($arg:ident: $type:ty),*) -> $result:ident, if $condition:expr => $tell:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($arg: $type),*) -> c_int {
            static NEXT: Next = Next::new(concat!(stringify!($name), "\0"));
            // SAFETY: the next function has this type.
            let Some(next) = (unsafe { NEXT.get::<extern "C" fn($($type),*) -> c_int>() }) else { return missing() };
            let $result = next($($arg),*);
            if $condition {
                unnoticed(|| $tell);
            }
            $result
        }
    )*};
}

locking! {
    mlock(start: *const c_void, len: usize) -> result, if result == 0 => pins::after_mlock(range(start, len));
    mlock2(start: *const c_void, len: usize, flags: c_uint) -> result,
        if result == 0 => pins::after_mlock(range(start, len));
    mlockall(flags: c_int) -> result,
        if result == 0 && flags & libc::MCL_CURRENT != 0 => pins::after_mlock(0..usize::MAX);
    // One that fails may have unlocked a part.
    munlock(start: *const c_void, len: usize) -> result, if true => pins::after_munlock(range(start, len));
    munlockall() -> result, if true => pins::after_munlock(0..usize::MAX);
}
