//! The C library's functions that read a path. [`paths`] redirects the paths of the kernel's RDMA files.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use libc::AT_FDCWD;

use crate::{paths, static_libibverbs};

type Text = *const c_char;
type Pointer = *mut c_void;

/// Calls `next` with `path`, which is relative to the directory `at`, or else with the path that replaces it.
///
/// # Safety
/// `path` must be null or a C string.
#[inline(always)]
unsafe fn opening<T>(
    at: c_int,
    path: Text,
    writes: impl FnOnce() -> bool,
    next: impl FnOnce(Text) -> T,
) -> T {
    // SAFETY: the caller's promise, and a null path is no RDMA path.
    unsafe {
        if paths::may_be_rdma(path)
            && let Some(moved) = paths::redirect(at, CStr::from_ptr(path), writes())
        {
            return next(moved.as_ptr());
        }
    }
    next(path)
}

/// As [`opening`], for a function that never writes.
#[inline(always)]
unsafe fn reading<T>(at: c_int, path: Text, next: impl FnOnce(Text) -> T) -> T {
    // SAFETY: the caller's promise.
    unsafe { opening(at, path, || false, next) }
}

/// As [`reading`], for a function that returns null or the resolved path.
#[inline(always)]
unsafe fn resolving(path: Text, next: impl FnOnce(Text) -> *mut c_char) -> *mut c_char {
    // SAFETY: the caller's promise.
    unsafe {
        reading(AT_FDCWD, path, |moved| {
            let resolved = next(moved);
            if !resolved.is_null() && (moved != path || paths::has_entered_tree()) {
                paths::hide_tree(resolved);
            }
            resolved
        })
    }
}

fn flags_write(flags: c_int) -> bool {
    flags & (libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC) != 0
}

/// # Safety
/// `mode` must be a C string.
unsafe fn mode_writes(mode: Text) -> bool {
    // SAFETY: the caller's promise.
    let mode = unsafe { CStr::from_ptr(mode) }.to_bytes();
    !mode.starts_with(b"r") || mode.contains(&b'+')
}

// The optional mode of `open` is passed on as it is: on Linux it travels like any other argument.
// The names that end in `_2` or `_chk` are what `_FORTIFY_SOURCE` compiles to.
interpose! {
    open | open64: fn(path: Text, flags: c_int, mode: c_uint) -> c_int =
        |next| opening(AT_FDCWD, path, || flags_write(flags), |path| next(path, flags, mode));
    __open_2 | __open64_2: fn(path: Text, flags: c_int) -> c_int =
        |next| opening(AT_FDCWD, path, || flags_write(flags), |path| next(path, flags));
    openat | openat64: fn(at: c_int, path: Text, flags: c_int, mode: c_uint) -> c_int =
        |next| opening(at, path, || flags_write(flags), |path| next(at, path, flags, mode));
    __openat_2 | __openat64_2: fn(at: c_int, path: Text, flags: c_int) -> c_int =
        |next| opening(at, path, || flags_write(flags), |path| next(at, path, flags));
    fopen | fopen64: fn(path: Text, mode: Text) -> Pointer =
        |next| opening(AT_FDCWD, path, || mode_writes(mode), |path| next(path, mode));
    freopen | freopen64: fn(path: Text, mode: Text, stream: Pointer) -> Pointer =
        |next| opening(AT_FDCWD, path, || mode_writes(mode), |path| next(path, mode, stream));
}

// Directories.
interpose! {
    chdir: fn(path: Text) -> c_int = |next| reading(AT_FDCWD, path, |path| next(path));
    opendir: fn(path: Text) -> Pointer = |next| reading(AT_FDCWD, path, |moved| {
        if moved != path {
            static_libibverbs::on_listing(CStr::from_ptr(path));
        }
        next(moved)
    });
    scandir | scandir64: fn(path: Text, list: Pointer, filter: Pointer, order: Pointer) -> c_int =
        |next| reading(AT_FDCWD, path, |path| next(path, list, filter, order));
    scandirat | scandirat64: fn(at: c_int, path: Text, list: Pointer, filter: Pointer, order: Pointer) -> c_int =
        |next| reading(at, path, |path| next(at, path, list, filter, order));
    ftw | ftw64: fn(path: Text, visit: Pointer, descriptors: c_int) -> c_int =
        |next| reading(AT_FDCWD, path, |path| next(path, visit, descriptors));
    (nftw changed on x86 in "2.3.3") | (nftw64 changed on x86 in "2.3.3"):
        fn(path: Text, visit: Pointer, descriptors: c_int, flags: c_int) -> c_int =
        |next| reading(AT_FDCWD, path, |path| next(path, visit, descriptors, flags));
    (glob changed in "2.27") | (glob64 changed in "2.27"):
        fn(pattern: Text, flags: c_int, on_error: Pointer, matches: *mut Matches) -> c_int =
        |next| next(pattern, glob_flags(pattern, flags, matches), on_error, matches);
}

// Attributes. Headers before glibc 2.33 compile `stat` to `__xstat`, and `ls -l` asks for extended attributes.
interpose! {
    (stat added in "2.33") | (stat64 added in "2.33") | (lstat added in "2.33") | (lstat64 added in "2.33"):
        fn(path: Text, status: Pointer) -> c_int = |next| reading(AT_FDCWD, path, |path| next(path, status));
    (fstatat added in "2.33") | (fstatat64 added in "2.33"):
        fn(at: c_int, path: Text, status: Pointer, flags: c_int) -> c_int =
        |next| reading(at, path, |path| next(at, path, status, flags));
    __xstat | __xstat64 | __lxstat | __lxstat64: fn(version: c_int, path: Text, status: Pointer) -> c_int =
        |next| reading(AT_FDCWD, path, |path| next(version, path, status));
    __fxstatat | __fxstatat64: fn(version: c_int, at: c_int, path: Text, status: Pointer, flags: c_int) -> c_int =
        |next| reading(at, path, |path| next(version, at, path, status, flags));
    statx: fn(at: c_int, path: Text, flags: c_int, mask: c_uint, status: Pointer) -> c_int =
        |next| reading(at, path, |path| next(at, path, flags, mask, status));
    access | eaccess | euidaccess: fn(path: Text, mode: c_int) -> c_int =
        |next| reading(AT_FDCWD, path, |path| next(path, mode));
    faccessat: fn(at: c_int, path: Text, mode: c_int, flags: c_int) -> c_int =
        |next| reading(at, path, |path| next(at, path, mode, flags));
    getxattr | lgetxattr: fn(path: Text, name: Text, value: Pointer, size: usize) -> isize =
        |next| reading(AT_FDCWD, path, |path| next(path, name, value, size));
    listxattr | llistxattr: fn(path: Text, names: Pointer, size: usize) -> isize =
        |next| reading(AT_FDCWD, path, |path| next(path, names, size));
}

// Links.
interpose! {
    readlink: fn(path: Text, target: Pointer, size: usize) -> isize =
        |next| reading(AT_FDCWD, path, |path| next(path, target, size));
    __readlink_chk: fn(path: Text, target: Pointer, size: usize, room: usize) -> isize =
        |next| reading(AT_FDCWD, path, |path| next(path, target, size, room));
    readlinkat: fn(at: c_int, path: Text, target: Pointer, size: usize) -> isize =
        |next| reading(at, path, |path| next(at, path, target, size));
    __readlinkat_chk: fn(at: c_int, path: Text, target: Pointer, size: usize, room: usize) -> isize =
        |next| reading(at, path, |path| next(at, path, target, size, room));
    (realpath changed on x86 in "2.3"): fn(path: Text, resolved: Pointer) -> *mut c_char =
        |next| resolving(path, |path| next(path, resolved));
    __realpath_chk: fn(path: Text, resolved: Pointer, room: usize) -> *mut c_char =
        |next| resolving(path, |path| next(path, resolved, room));
    canonicalize_file_name: fn(path: Text) -> *mut c_char = |next| resolving(path, |path| next(path));
}

/// `glob_t`, whose callbacks the `libc` crate hides.
#[repr(C)]
struct Matches {
    results: [usize; 4],
    closedir_readdir_opendir_lstat_stat: [*const (); 5],
}

/// `glob` reads directories by calls within the C library, which nothing can interpose. So for an RDMA path, this hands
/// it the interposed functions, and returns the flags that make it use them.
///
/// # Safety
/// The arguments must be the program's to `glob`.
unsafe fn glob_flags(pattern: Text, flags: c_int, matches: *mut Matches) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let is_rdma = paths::may_be_rdma(pattern) && paths::is_rdma(CStr::from_ptr(pattern));
        if !is_rdma || flags & libc::GLOB_ALTDIRFUNC != 0 || matches.is_null() {
            return flags;
        }
        (*matches).closedir_readdir_opendir_lstat_stat =
            [libc::closedir as _, libc::readdir as _, libc::opendir as _, libc::lstat as _, libc::stat as _];
    }
    flags | libc::GLOB_ALTDIRFUNC
}
