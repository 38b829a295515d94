//! The preload library that this executable carries, and its place on disk.
//!
//! It has to be a real file: a `memfd` would be lost to children that close their descriptors or
//! outlive their parent.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::bail;
use rustix::fs::{Mode, OFlags, StatVfsMountFlags, fchmod, open, statvfs};
use rustix::process::geteuid;

static LIBRARY: &[u8] = include_bytes!(env!("URXE_LIBRARY"));

/// Named for its content, so that several versions of urxe can share a directory.
const FILE_NAME: &str = concat!("liburxe-", env!("URXE_LIBRARY_DIGEST"), ".so");

/// `LD_PRELOAD` with the library in it, instead of any that an outer `urxe run` put there.
///
/// It comes last, because sanitizers insist on being first and tracers want to wrap it.
pub fn preload_list() -> anyhow::Result<OsString> {
    let library = unpack()?;
    let inherited = env::var_os("LD_PRELOAD").unwrap_or_default();
    let others = inherited.as_bytes().split(is_separator).map(OsStr::from_bytes);
    let list = others.filter(|entry| !entry.is_empty() && !is_ours(entry)).chain([library.as_os_str()]);
    Ok(list.collect::<Vec<_>>().join(OsStr::new(":")))
}

fn is_separator(byte: &u8) -> bool {
    b": ".contains(byte)
}

fn is_ours(entry: &OsStr) -> bool {
    Path::new(entry).file_name().is_some_and(|name| name.as_bytes().starts_with(b"liburxe-"))
}

/// The library's path, in the first directory that can hold it.
pub fn unpack() -> anyhow::Result<PathBuf> {
    let mut refusals = Vec::new();
    for directory in directories() {
        match unpack_into(&directory) {
            Ok(path) => return Ok(path),
            Err(error) => refusals.push(format!("{directory:?}: {error}")),
        }
    }
    bail!("no place for the library ({}); set TMPDIR to a directory of yours", refusals.join("; "))
}

fn directories() -> Vec<PathBuf> {
    let path = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    // Under sudo the home may be another user's, and is no place for files of ours.
    let home = path("HOME").filter(|home| home.metadata().is_ok_and(|home| home.uid() == geteuid().as_raw()));
    let cache = path("XDG_CACHE_HOME").or(home.map(|home| home.join(".cache")));
    let shared = path("TMPDIR").into_iter().chain(["/tmp", "/var/tmp", "/dev/shm"].map(PathBuf::from));
    let shared = shared.map(|directory| directory.join(format!("urxe-{}", geteuid().as_raw())));
    let mut all: Vec<_> = cache.map(|cache| cache.join("urxe")).into_iter().chain(shared).collect();
    // Root's program may become another user before it executes the next, which must still load the library.
    all.sort_by_key(|directory| geteuid().is_root() && !can_everyone_enter(directory));
    all
}

/// Looks at the directories above it that exist. The rest are ours to make.
fn can_everyone_enter(directory: &Path) -> bool {
    directory.ancestors().skip(1).flat_map(fs::metadata).all(|above| above.mode() & 0o001 != 0)
}

fn unpack_into(directory: &Path) -> io::Result<PathBuf> {
    claim(directory)?;
    let path = directory.join(FILE_NAME);
    if !path.metadata().is_ok_and(|file| file.len() == LIBRARY.len() as u64) {
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(LIBRARY)?;
        // A child that gives up its privileges still has to read it.
        file.as_file().set_permissions(Permissions::from_mode(0o444))?;
        file.as_file().sync_data()?;
        file.persist(&path)?;
    }
    Ok(path)
}

/// Makes `directory`, and checks that the loader can use it and that nobody else can write there.
fn claim(directory: &Path) -> io::Result<()> {
    if directory.as_os_str().as_bytes().iter().any(|byte| is_separator(byte) || *byte == b'$') {
        return Err(io::Error::other("LD_PRELOAD cannot name a path with a space, colon or $"));
    }
    let new: Vec<_> = directory.ancestors().take_while(|path| !path.exists()).collect();
    DirBuilder::new().recursive(true).mode(0o755).create(directory)?;
    // Whatever the umask. Through a descriptor, since a name in a shared directory could become a link.
    for path in new.into_iter().filter(|_| geteuid().is_root()) {
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        fchmod(open(path, flags, Mode::empty())?, Mode::from_raw_mode(0o755))?;
    }
    let found = fs::symlink_metadata(directory)?;
    if !found.is_dir() || found.uid() != geteuid().as_raw() || found.mode() & 0o022 != 0 {
        return Err(io::Error::other("another user can write there"));
    }
    if statvfs(directory)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        return Err(io::Error::other("mounted noexec"));
    }
    Ok(())
}
