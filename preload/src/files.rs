//! The C library's functions that read a path. Those of the kernel's RDMA files lead into [`tree`].

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_uint, c_void};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use crate::loader::Next;
use crate::{missing, strip_prefix, sysfs, tree, unnoticed};
use urxe_verbs::boundary::Convention;

type Text = *const c_char;
type Pointer = *mut c_void;

/// A number of bytes, or -1.
#[repr(transparent)]
struct Length(isize);

impl Convention for Length {
    type Value = isize;

    fn success(length: isize) -> Self {
        Self(length)
    }

    fn failure(_: c_int) -> Self {
        Self(-1)
    }
}

#[inline]
fn is_rdma_path(path: Text) -> bool {
    // SAFETY: the program gives null or a C string, and the rest is a part of it.
    let is_under = |root: &&str| unsafe {
        strip_prefix(path, root.as_bytes()).is_some_and(|rest| matches!(*rest.cast::<u8>(), 0 | b'/'))
    };
    sysfs::ROOTS.iter().any(is_under)
}

/// The path to use instead. Only a device node may be written, since other processes share the tree.
#[cold]
fn redirect(path: Text, writes: bool) -> Option<CString> {
    // SAFETY: `is_rdma_path` has seen a C string that starts with a slash.
    let relative = Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(path.add(1)) }.to_bytes()));
    let moved = unnoticed(|| {
        let has = |name: &str| relative.iter().any(|part| part == name);
        let wants_counters = sysfs::COUNTERS.into_iter().any(has);
        // Counters keep changing, and must not push the lasting trees out of their store.
        let store = if wants_counters { "counters" } else { "sysfs" };
        let root = tree::holding(&sysfs::describe(|device| wants_counters && has(device))?, store);
        let root = root.inspect_err(|error| tracing::warn!("no place for /sys/class/infiniband: {error}"));
        let is_node = |path: &Path| path.metadata().is_ok_and(|file| file.file_type().is_char_device());
        Some(root.ok()?.join(relative)).filter(|moved| !writes || is_node(moved))
    })??;
    CString::new(moved.into_os_string().into_vec()).ok()
}

/// Takes the tree's own directory off a resolved path.
///
/// # Safety
/// `resolved` must be null or a writable C string.
unsafe fn strip_tree(resolved: Pointer) {
    if resolved.is_null() {
        return;
    }
    // SAFETY: the caller's promise. The string only gets shorter.
    unsafe {
        let path = CStr::from_ptr(resolved.cast()).to_bytes_with_nul();
        let starts_a_root =
            |&at: &usize| sysfs::ROOTS.iter().any(|root| path[at..].starts_with(root.as_bytes()));
        if let Some((start, len)) = (0..path.len()).rfind(starts_a_root).map(|at| (at, path.len() - at)) {
            resolved.copy_from(resolved.byte_add(start), len);
        }
    }
}

fn flags_write(flags: c_int) -> bool {
    flags & (libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC) != 0
}

fn mode_writes(mode: Text) -> bool {
    // SAFETY: the program gives a C string.
    let mode = unsafe { CStr::from_ptr(mode) }.to_bytes();
    !mode.starts_with(b"r") || mode.contains(&b'+')
}

/// Exports each name as the next function of that name, with the argument in brackets redirected.
macro_rules! redirected {
    ($($($name:ident)|+: $arguments:tt -> $result:ty $(, writes if $writes:expr)? $(, then $then:ident)? $(, or else $instead:ident)?;)*) => {$(
        redirected!(@each $($name)+, $arguments, $result, false $(|| $writes)?, [$($then)?; $($instead)?]);
    )*};
    (@each $($name:ident)+, $arguments:tt, $result:ty, $writes:expr, $then:tt) => {$(
        redirected!(@one $name, $arguments, $result, $writes, $then);
    )+};
    (@one $name:ident, ($($before:ident: $b:ty,)* [$path:ident] $(, $after:ident: $a:ty)*), $result:ty, $writes:expr, [$($then:ident)?; $($instead:ident)?]) => {
        // Some are cancellation points, from which a thread unwinds.
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($before: $b,)* $path: Text $(, $after: $a)*) -> $result {
            static NEXT: Next = Next::new(concat!(stringify!($name), "\0"));
            // SAFETY: the next function has this type, and gets the program's arguments or a C string.
            unsafe {
                let Some(next) = NEXT.get::<unsafe extern "C-unwind" fn($($b,)* Text $(, $a)*) -> $result>()$(.or(Some($instead)))? else {
                    return missing();
                };
                if is_rdma_path($path) && let Some(moved) = redirect($path, $writes) {
                    let result = next($($before,)* moved.as_ptr() $(, $after)*);
                    $($then(result);)?
                    return result;
                }
                next($($before,)* $path $(, $after)*)
            }
        }
    };
}

// The optional mode of `open` is passed on as it is: on Linux it travels like any other argument.
// The names with underscores are what `_FORTIFY_SOURCE`, and headers before glibc 2.33, compile to.
redirected! {
    open | open64: ([path], flags: c_int, mode: c_uint) -> c_int, writes if flags_write(flags);
    openat | openat64: (at: c_int, [path], flags: c_int, mode: c_uint) -> c_int, writes if flags_write(flags);
    __open_2 | __open64_2: ([path], flags: c_int) -> c_int, writes if flags_write(flags);
    __openat_2 | __openat64_2: (at: c_int, [path], flags: c_int) -> c_int, writes if flags_write(flags);
    fopen | fopen64: ([path], mode: Text) -> Pointer, writes if mode_writes(mode);
    opendir: ([path]) -> Pointer;
    scandir | scandir64: ([path], list: Pointer, filter: Pointer, order: Pointer) -> c_int;
    chdir: ([path]) -> c_int;
    stat | stat64: ([path], status: Pointer) -> c_int, or else kernels_stat;
    lstat | lstat64: ([path], status: Pointer) -> c_int, or else kernels_lstat;
    fstatat | fstatat64: (at: c_int, [path], status: Pointer, flags: c_int) -> c_int, or else kernels_fstatat;
    statx: (at: c_int, [path], flags: c_int, mask: c_uint, status: Pointer) -> c_int;
    __xstat | __xstat64 | __lxstat | __lxstat64: (version: c_int, [path], status: Pointer) -> c_int;
    __fxstatat | __fxstatat64: (version: c_int, at: c_int, [path], status: Pointer, flags: c_int) -> c_int;
    access | eaccess | euidaccess: ([path], mode: c_int) -> c_int;
    faccessat: (at: c_int, [path], mode: c_int, flags: c_int) -> c_int;
    readlink: ([path], target: Pointer, size: usize) -> Length;
    readlinkat: (at: c_int, [path], target: Pointer, size: usize) -> Length;
    realpath: ([path], resolved: Pointer) -> Pointer, then strip_tree;
    canonicalize_file_name: ([path]) -> Pointer, then strip_tree;
    __realpath_chk: ([path], resolved: Pointer, size: usize) -> Pointer, then strip_tree;
    getxattr | lgetxattr: ([path], name: Text, value: Pointer, size: usize) -> Length;
    listxattr | llistxattr: ([path], names: Pointer, size: usize) -> Length;
}

/// Before 2.33 glibc has no `stat` to pass a call on to. Yet `glob` below calls ours, and so does a program that
/// looks the name up, as Java does. On 64-bit Linux the kernel's structure is the C library's.
unsafe extern "C-unwind" fn kernels_fstatat(at: c_int, path: Text, status: Pointer, flags: c_int) -> c_int {
    // SAFETY: these are the program's arguments to `fstatat`.
    unsafe { libc::syscall(libc::SYS_newfstatat, at, path, status, flags) as c_int }
}

unsafe extern "C-unwind" fn kernels_stat(path: Text, status: Pointer) -> c_int {
    // SAFETY: these are the program's arguments to `stat`.
    unsafe { kernels_fstatat(libc::AT_FDCWD, path, status, 0) }
}

unsafe extern "C-unwind" fn kernels_lstat(path: Text, status: Pointer) -> c_int {
    // SAFETY: these are the program's arguments to `lstat`.
    unsafe { kernels_fstatat(libc::AT_FDCWD, path, status, libc::AT_SYMLINK_NOFOLLOW) }
}

/// `glob_t`, whose callbacks the `libc` crate hides.
#[repr(C)]
struct Matches {
    results: [usize; 4],
    closedir_readdir_opendir_lstat_stat: [*const (); 5],
}

/// `glob` reads directories by calls inside the C library, unless it is handed functions to use.
macro_rules! globs {
    ($($name:ident)|+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(pattern: Text, mut flags: c_int, on_error: Pointer, matches: *mut Matches) -> c_int {
            static NEXT: Next = Next::new(concat!(stringify!($name), "\0"));
            // SAFETY: the next function has this type, and `matches` is the program's `glob_t`.
            unsafe {
                if is_rdma_path(pattern) && flags & libc::GLOB_ALTDIRFUNC == 0 && !matches.is_null() {
                    flags |= libc::GLOB_ALTDIRFUNC;
                    (*matches).closedir_readdir_opendir_lstat_stat =
                        [libc::closedir as _, libc::readdir as _, opendir as _, lstat as _, stat as _];
                }
                let next = NEXT.get::<unsafe extern "C-unwind" fn(Text, c_int, Pointer, *mut Matches) -> c_int>();
                next.map_or(libc::GLOB_ABORTED, |next| next(pattern, flags, on_error, matches))
            }
        }
    )+};
}

globs!(glob | glob64);
