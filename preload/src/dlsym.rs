//! Gives our functions to a program that looks them up in the system's libraries by name.
//!
//! `dlopen` is left alone, so a library is found as it always was. glibc decides what `RTLD_NEXT` and
//! `RTLD_DEFAULT` mean by the return address, so other look-ups are jumped to, not called.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};
use std::{mem, ptr};

use crate::loader::{Next, Object};
use crate::strip_prefix;

/// `dlvsym`, or `dlsym`, which ignores the last argument.
type LookUp = unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char) -> *mut c_void;

static DLSYM: Next = Next::new("dlsym\0");
static DLVSYM: Next = Next::new("dlvsym\0");

/// Exports `$name` as a jump to the function that `$choose` gives for its arguments.
macro_rules! trampoline {
    ($name:ident, $choose:ident) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            naked_asm!(
                "push rdi; push rsi; push rdx",
                "call {}",
                "pop rdx; pop rsi; pop rdi",
                "jmp rax",
                sym $choose,
            );
            #[cfg(target_arch = "aarch64")]
            naked_asm!(
                "stp x0, x1, [sp, -32]!; stp x2, x30, [sp, 16]",
                "bl {}; mov x16, x0",
                "ldp x2, x30, [sp, 16]; ldp x0, x1, [sp], 32",
                "br x16",
                sym $choose,
            );
        }
    };
}

trampoline!(dlsym, choose_for_dlsym);
trampoline!(dlvsym, choose_for_dlvsym);

extern "C" fn choose_for_dlsym(handle: *mut c_void, name: *const c_char) -> LookUp {
    if is_library(handle) && ours(name).is_some() { substitute::<false> } else { system(&DLSYM) }
}

extern "C" fn choose_for_dlvsym(handle: *mut c_void, name: *const c_char) -> LookUp {
    match ours(name) {
        None => system(&DLVSYM),
        Some(_) if is_library(handle) => substitute::<true>,
        // This search passes our functions, which have no version and would be skipped.
        Some(_) => system(&DLSYM),
    }
}

fn is_library(handle: *mut c_void) -> bool {
    handle != libc::RTLD_DEFAULT && handle != libc::RTLD_NEXT
}

fn system(function: &Next) -> LookUp {
    extern "C" fn nothing(_: *mut c_void, _: *const c_char, _: *const c_char) -> *mut c_void {
        ptr::null_mut()
    }
    // SAFETY: both functions can be called as this type.
    unsafe { function.get() }.unwrap_or(nothing)
}

/// Our verb or connection-manager function of this name.
fn ours(name: *const c_char) -> Option<*mut c_void> {
    // SAFETY: the program gives a C string.
    unsafe {
        ["ibv_", "_ibv_", "rdma_"].iter().find_map(|prefix| strip_prefix(name, prefix.as_bytes()))?;
        Object::own()?.function(CStr::from_ptr(name))
    }
}

/// Looks `name` up, so that errors are the loader's own, and replaces it if it is rdma-core's.
extern "C" fn substitute<const VERSIONED: bool>(
    handle: *mut c_void,
    name: *const c_char,
    version: *const c_char,
) -> *mut c_void {
    // SAFETY: these are the program's arguments to that function.
    let found = unsafe { system(if VERSIONED { &DLVSYM } else { &DLSYM })(handle, name, version) };
    ours(name).filter(|_| is_in_rdma_core(found)).unwrap_or(found)
}

fn is_in_rdma_core(address: *mut c_void) -> bool {
    // SAFETY: `dladdr` takes any address, and gives a C string when it succeeds.
    let path = unsafe {
        let mut place: libc::Dl_info = mem::zeroed();
        if libc::dladdr(address, &mut place) == 0 {
            return false;
        }
        CStr::from_ptr(place.dli_fname).to_bytes()
    };
    let file = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    file.starts_with(b"libibverbs") || file.starts_with(b"librdmacm")
}
