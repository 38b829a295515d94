//! Decides whether a path leads to one of the kernel's RDMA files, and finds the file in [`tree`] that stands for it.
//!
//! A program that opens or enters such a directory really gets one of a tree, which never changes. So a relative path
//! from there is redirected too, for the program to read the current state and counters.

use std::ffi::{CStr, CString, OsString, c_char, c_int};
use std::io::Write;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fs::{self, FileType};

use crate::tree::{self, Entry, Store};
use crate::{strip_prefix, sysfs, unnoticed};

/// Each of [`sysfs::ROOTS`] contains this.
const WORD: &[u8] = b"infiniband";
/// The number of components in the longest of [`sysfs::ROOTS`].
const ROOT_DEPTH: usize = 4;

/// Whether the process has been given a directory of a tree. Until then, a relative path costs no system call, and a
/// program that comes across the trees by their real paths, such as a backup, sees plain files.
static HAS_ENTERED_TREE: AtomicBool = AtomicBool::new(false);

type Buffer = [u8; libc::PATH_MAX as usize];

/// A path below one of [`sysfs::ROOTS`].
struct RdmaPath {
    /// The absolute path, without its first slash.
    relative: PathBuf,
    /// Whether the program's own path already leads into a tree, which may be out of date.
    is_in_tree: bool,
}

/// To be called at start-up, since a process may inherit a working directory in a tree.
pub fn note_working_directory() {
    let mut buffer: Buffer = [0; _];
    if directory(libc::AT_FDCWD, &mut buffer)
        .is_some_and(|len| tree::strip(&buffer[..len], Store::Sysfs).is_some())
    {
        HAS_ENTERED_TREE.store(true, Relaxed);
    }
}

/// A quick test that rules out nearly all other paths.
///
/// # Safety
/// `path` must be null or a C string.
#[inline]
pub unsafe fn may_be_rdma(path: *const c_char) -> bool {
    if path.is_null() {
        return false;
    }
    // SAFETY: the caller's promise. The search stops at the terminator.
    unsafe {
        let mut tails = (0..).map(|at| path.add(at)).take_while(|&tail| *tail != 0);
        (HAS_ENTERED_TREE.load(Relaxed) && !matches!(*path.cast::<u8>(), 0 | b'/'))
            || tails.any(|tail| *tail.cast::<u8>() == WORD[0] && strip_prefix(tail, WORD).is_some())
    }
}

pub fn has_entered_tree() -> bool {
    HAS_ENTERED_TREE.load(Relaxed)
}

/// Whether `path`, relative to the working directory, leads to the RDMA files.
#[cold]
pub fn is_rdma(path: &CStr) -> bool {
    unnoticed(|| RdmaPath::parse(libc::AT_FDCWD, path).is_some()) == Some(true)
}

/// Returns the path to use instead of `path`, which is relative to the directory `at`. This allocates nothing unless
/// the path leads to the RDMA files.
#[cold]
pub fn redirect(at: c_int, path: &CStr, writes: bool) -> Option<CString> {
    unnoticed(|| RdmaPath::parse(at, path)?.current_file(writes))?
}

/// Writes the path of the directory `at` to `buffer`, and returns its length.
fn directory(at: c_int, buffer: &mut Buffer) -> Option<usize> {
    if at == libc::AT_FDCWD {
        // SAFETY: the buffer has that size. glibc's `getcwd` would allocate for a path that does not fit.
        let with_zero = unsafe { libc::syscall(libc::SYS_getcwd, buffer.as_mut_ptr(), buffer.len()) };
        return usize::try_from(with_zero - 1).ok();
    }
    let mut link = [0; 40];
    write!(&mut link[..], "/proc/thread-self/fd/{at}").ok()?;
    fs::readlinkat_raw(fs::CWD, CStr::from_bytes_until_nul(&link).ok()?, &mut buffer[..]).ok()
}

impl RdmaPath {
    /// This is not inlined, so that its buffer has left the stack before the devices are asked.
    #[inline(never)]
    fn parse(at: c_int, path: &CStr) -> Option<Self> {
        let buffer: &mut Buffer = &mut [0; _];
        let mut absolute = path.to_bytes();
        if !absolute.starts_with(b"/") {
            let start = directory(at, buffer)? + 1;
            let end = start + absolute.len();
            buffer.get_mut(start..end)?.copy_from_slice(absolute);
            buffer[start - 1] = b'/';
            absolute = &buffer[..end];
        }
        let in_tree = tree::strip(absolute, Store::Sysfs).filter(|_| HAS_ENTERED_TREE.load(Relaxed));
        let (root, rest) = split_at_root(in_tree.unwrap_or(absolute))?;
        let relative = OsString::from_vec([&root.as_bytes()[1..], rest].concat()).into();
        Some(Self { relative, is_in_tree: in_tree.is_some() })
    }

    fn current_file(&self, writes: bool) -> Option<CString> {
        let moved = current_tree(&self.relative)?.join(&self.relative);
        let moved = CString::new(moved.into_os_string().into_vec()).ok()?;
        // rustix makes the system call itself, and so does not come back to this library.
        let kind = fs::stat(&*moved).ok().map(|file| FileType::from_raw_mode(file.st_mode));
        // Other processes share the tree, so only a device node may be written.
        if writes && kind != Some(FileType::CharacterDevice) {
            return None;
        }
        if kind == Some(FileType::Directory) {
            // A walk stays in the tree that it began in, since `find` and its like check where `..` leads.
            if self.is_in_tree {
                return None;
            }
            HAS_ENTERED_TREE.store(true, Relaxed);
        }
        Some(moved)
    }
}

/// Returns the top of a tree in which the file `path` is up to date.
fn current_tree(path: &Path) -> Option<PathBuf> {
    let directory = path.parent().and_then(Path::file_name).unwrap_or_default();
    let counter = path.file_name().filter(|_| sysfs::COUNTERS.iter().any(|&name| name == directory));
    let mut files = sysfs::describe(|device| counter.is_some() && path.iter().any(|part| part == device))?;
    if counter.is_some() {
        // Under traffic each reading makes a new tree, so leave the other files out.
        files.retain(|path, entry| {
            !matches!(entry, Entry::Line(_) | Entry::Empty) || Path::new(path).file_name() == counter
        });
    }
    let tree = tree::holding(&files, if counter.is_some() { Store::Counters } else { Store::Sysfs });
    tree.inspect_err(|error| tracing::warn!("no place for /sys/class/infiniband: {error}")).ok()
}

/// Splits an absolute path after the first of [`sysfs::ROOTS`] that it reaches, however that is spelt.
fn split_at_root(path: &[u8]) -> Option<(&'static str, &[u8])> {
    let (mut names, mut depth, mut end) = ([&b""[..]; ROOT_DEPTH], 0_usize, 0);
    for name in path.split(|&byte| byte == b'/') {
        end += name.len() + 1;
        match name {
            b"" | b"." => {}
            b".." => depth = depth.saturating_sub(1),
            _ if depth >= ROOT_DEPTH => depth += 1,
            _ => {
                names[depth] = name;
                depth += 1;
                let is_reached =
                    |root: &&str| root[1..].split('/').map(str::as_bytes).eq(names[..depth].iter().copied());
                if let Some(root) = sysfs::ROOTS.into_iter().find(is_reached) {
                    return Some((root, &path[end - 1..]));
                }
            }
        }
    }
    None
}

/// Takes a tree's own directory off the front of a resolved path.
///
/// # Safety
/// `resolved` must be a writable C string.
pub unsafe fn hide_tree(resolved: *mut c_char) {
    // SAFETY: the caller's promise. The string only gets shorter.
    unsafe {
        let path = CStr::from_ptr(resolved).to_bytes_with_nul();
        let within = tree::strip(path, Store::Sysfs).or_else(|| tree::strip(path, Store::Counters));
        if let Some((start, len)) = within.map(|within| (path.len() - within.len(), within.len())) {
            resolved.copy_from(resolved.add(start), len);
        }
    }
}

#[test]
fn a_root_is_found_however_it_is_spelt() {
    let split = |path: &'static str| split_at_root(path.as_bytes());
    for root in sysfs::ROOTS {
        assert_eq!(split(root), Some((root, &b""[..])));
        assert!(root.contains(str::from_utf8(WORD).unwrap()));
    }
    for path in ["//sys/./class//infiniband/rxe0/", "/../sys/class/net/a/b/c/../../../../infiniband/rxe0/"] {
        assert_eq!(split(path), Some(("/sys/class/infiniband", &b"/rxe0/"[..])), "{path}");
    }
    for path in [
        "/",
        "/sys/class",
        "/sys/class/infiniband_mad",
        "/mnt/sys/class/infiniband",
        "/a/b/c/d/dev/infiniband",
    ] {
        assert_eq!(split(path), None, "{path}");
    }
}
