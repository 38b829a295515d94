//! `dlsym` and `dlvsym`, so that a program which loads rdma-core's libraries itself gets our functions.
//!
//! `dlopen` is left alone, so a library is found as it always was. glibc decides what `RTLD_NEXT` and `RTLD_DEFAULT`
//! mean by the return address, so a look-up whose result we do not change is a jump to glibc, not a call.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::{mem, ptr};

use crate::loader::{Next, Object, Version};
use crate::strip_prefix;

/// `dlvsym`, or `dlsym`, which ignores the last argument.
type LookUp = unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char) -> *mut c_void;

/// The first two arguments of both functions.
#[repr(C)]
struct Arguments {
    handle: *mut c_void,
    name: *const c_char,
}

/// Our exports that only some versions of glibc have. Their versions are hidden, so the loader's `dlsym` skips them.
const ADDED_TO_GLIBC: [&CStr; 9] = [
    c"close_range",
    c"closefrom",
    c"execveat",
    c"fstatat",
    c"fstatat64",
    c"lstat",
    c"lstat64",
    c"stat",
    c"stat64",
];

/// UCX, libfabric and Open MPI patch the machine code at the address that `RTLD_DEFAULT` returns for these names. They
/// must patch glibc's function, not ours, to see the calls that `malloc` makes within glibc.
const PATCHED: [&CStr; 6] = [c"madvise", c"mmap", c"mmap64", c"mremap", c"munmap", c"shmdt"];

static DLSYM: Next = Next::new("dlsym\0");
static DLVSYM: Next = Next::new("dlvsym\0");

trampoline!(dlsym, choose_for_dlsym);
trampoline!(dlvsym, choose_for_dlvsym);

extern "C" fn choose_for_dlsym(&Arguments { handle, name }: &Arguments, caller: usize) -> LookUp {
    if is_library(handle) && own_verb(name).is_some() {
        replace_verb::<false>
    } else if listed(&ADDED_TO_GLIBC, name).is_some_and(|name| would_find_ours(handle, name, caller)) {
        find_hidden
    } else if handle == libc::RTLD_DEFAULT && listed(&PATCHED, name).is_some() {
        skip_ours
    } else {
        system(&DLSYM)
    }
}

extern "C" fn choose_for_dlvsym(&Arguments { handle, name }: &Arguments) -> LookUp {
    match own_verb(name) {
        None => system(&DLVSYM),
        Some(_) if is_library(handle) => replace_verb::<true>,
        // Our verbs have no version, so `dlvsym` would skip them.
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

fn listed(names: &[&'static CStr], name: *const c_char) -> Option<&'static CStr> {
    // SAFETY: the program passes a C string.
    names.iter().copied().find(|listed| unsafe { strip_prefix(name, listed.to_bytes_with_nul()) }.is_some())
}

/// Returns our verb or connection-manager function of this name.
fn own_verb(name: *const c_char) -> Option<*mut c_void> {
    // SAFETY: the program passes a C string.
    unsafe {
        ["ibv_", "_ibv_", "rdma_"].iter().find_map(|prefix| strip_prefix(name, prefix.as_bytes()))?;
        Object::own()?.function(CStr::from_ptr(name), Version::Any)
    }
}

/// Looks `name` up, so that errors are the loader's own, and replaces the result if it is rdma-core's.
extern "C" fn replace_verb<const VERSIONED: bool>(
    handle: *mut c_void,
    name: *const c_char,
    version: *const c_char,
) -> *mut c_void {
    // SAFETY: these are the program's arguments to that function.
    let found = unsafe { system(if VERSIONED { &DLVSYM } else { &DLSYM })(handle, name, version) };
    own_verb(name).filter(|_| object_at(found.addr()).is_some_and(is_rdma_core)).unwrap_or(found)
}

fn is_rdma_core(object: &Object) -> bool {
    let file = object.path().to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    file.starts_with(b"libibverbs") || file.starts_with(b"librdmacm")
}

fn object_at(address: usize) -> Option<&'static Object> {
    const RTLD_DL_LINKMAP: c_int = 2;
    let mut object = ptr::null_mut();
    // SAFETY: `dladdr1` takes any address. The object holds the caller's code or its result, so it stays loaded.
    unsafe {
        let mut place: libc::Dl_info = mem::zeroed();
        let is_found =
            libc::dladdr1(ptr::without_provenance(address), &mut place, &mut object, RTLD_DL_LINKMAP) != 0;
        object.cast::<Object>().as_ref().filter(|_| is_found)
    }
}

/// Whether this glibc has `name`, and the look-up would stop at our function if its version were not hidden.
/// That is how a sanitizer, or another preload in front of this one, passes a call on to us.
fn would_find_ours(handle: *mut c_void, name: &CStr, caller: usize) -> bool {
    let has_it = |object: &Object| object.function(name, Version::Default).is_some();
    if !Object::c_library().is_some_and(has_it) {
        return false;
    }
    let mut in_front = Object::in_search_order().take_while(|object| !object.is_own()).peekable();
    let passes_us = match handle {
        libc::RTLD_DEFAULT => true,
        libc::RTLD_NEXT => {
            object_at(caller).is_some_and(|caller| in_front.any(|object| ptr::eq(object, caller)))
        }
        // The handle from `dlopen(NULL)` is the executable, and searches as `RTLD_DEFAULT` does.
        _ => in_front.peek().is_some_and(|&executable| ptr::eq(executable, handle.cast())),
    };
    passes_us && !in_front.any(has_it)
}

extern "C" fn find_hidden(_: *mut c_void, name: *const c_char, _: *const c_char) -> *mut c_void {
    // SAFETY: the name is the program's. A look-up that succeeds also clears `dlerror`.
    let found = unsafe { system(&DLSYM)(libc::RTLD_DEFAULT, name, ptr::null()) };
    listed(&ADDED_TO_GLIBC, name)
        .and_then(|name| Object::own()?.function(name, Version::Any))
        .unwrap_or(found)
}

extern "C" fn skip_ours(handle: *mut c_void, name: *const c_char, _: *const c_char) -> *mut c_void {
    // SAFETY: these are the program's arguments to `dlsym`.
    let found = unsafe { system(&DLSYM)(handle, name, ptr::null()) };
    let next = || {
        let (own, name) = (Object::own()?, listed(&PATCHED, name)?);
        own.function(name, Version::Any).filter(|&ours| ours == found)?;
        own.function_after(name, Version::Any)
    };
    next().unwrap_or(found)
}
