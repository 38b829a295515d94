//! The preload library that this executable carries, and its place on disk.
//!
//! It has to be a real file: a `memfd` would be lost to children that close their descriptors or
//! outlive their parent.
//!
//! `LD_PRELOAD` reaches every process of a job, including those that cannot load the library. So its entry contains
//! `${PLATFORM}`, which glibc's loader replaces with a name for the processor. The 64-bit names are links to the library,
//! and the 32-bit names are [`empty`] libraries. musl's loader replaces nothing, and skips the missing file in silence.

mod empty;

use std::env;
use std::ffi::{CStr, OsStr, OsString};
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::bail;
use rustix::fs::{Mode, OFlags, StatVfsMountFlags, fchmod, open, statvfs};
use rustix::process::geteuid;

static LIBRARY: &[u8] = include_bytes!(env!("URXE_LIBRARY"));

/// The files are named for the library's content, so that several versions of urxe can share a directory.
const STEM: &str = concat!("liburxe-", env!("URXE_LIBRARY_DIGEST"));

/// What `${PLATFORM}` can be in a 64-bit program: the kernel's name, or one that glibc prefers on Intel's processors.
/// It is empty where a shell or `make` has expanded the entry by mistake.
const PLATFORMS: &[&str] =
    if cfg!(target_arch = "aarch64") { &["", "aarch64"] } else { &["", "x86_64", "haswell", "xeon_phi"] };
const PLATFORMS_32_BIT: &[&str] = if cfg!(target_arch = "aarch64") { &["v7l", "v8l"] } else { &["i686"] };

/// Returns `LD_PRELOAD` with the library in it, instead of any that an outer `urxe run` put there.
///
/// The library comes last, because sanitizers insist on being first and tracers want to wrap it.
pub fn preload_list() -> anyhow::Result<OsString> {
    let mut library = unpack()?;
    if has_known_platform() {
        library.set_file_name(name_for("${PLATFORM}"));
    }
    let inherited = env::var_os("LD_PRELOAD").unwrap_or_default();
    let others = inherited.as_bytes().split(is_separator).map(OsStr::from_bytes);
    let list = others.filter(|entry| !entry.is_empty() && !is_ours(entry)).chain([library.as_os_str()]);
    Ok(list.collect::<Vec<_>>().join(OsStr::new(":")))
}

fn name_for(platform: &str) -> String {
    format!("{STEM}-{platform}.so")
}

/// gVisor's kernel names no platform, and glibc then refuses a path that contains the variable.
#[allow(unsafe_code)]
fn has_known_platform() -> bool {
    // SAFETY: the value is 0, or the address of a C string that lasts as long as the process.
    let name = unsafe {
        Some(libc::getauxval(libc::AT_PLATFORM))
            .filter(|&name| name != 0)
            .map(|name| CStr::from_ptr(name as _))
    };
    name.is_some_and(|name| {
        !name.is_empty() && PLATFORMS.iter().any(|known| known.as_bytes() == name.to_bytes())
    })
}

fn is_separator(byte: &u8) -> bool {
    b": ".contains(byte)
}

fn is_ours(entry: &OsStr) -> bool {
    Path::new(entry).file_name().is_some_and(|name| name.as_bytes().starts_with(b"liburxe-"))
}

/// Writes the library to the first directory that can hold it, unless it is there already, and returns its path.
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

/// Checks only the existing directories above `directory`, since [`prepare`] opens the new ones to everyone.
fn can_everyone_enter(directory: &Path) -> bool {
    directory.ancestors().skip(1).flat_map(fs::metadata).all(|above| above.mode() & 0o001 != 0)
}

fn unpack_into(directory: &Path) -> io::Result<PathBuf> {
    prepare(directory)?;
    let name = format!("{STEM}.so");
    write_once(directory, &name, LIBRARY)?;
    for platform in PLATFORMS {
        match symlink(&name, directory.join(name_for(platform))) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
    }
    for platform in PLATFORMS_32_BIT {
        write_once(directory, &name_for(platform), &empty::bytes())?;
    }
    Ok(directory.join(name))
}

fn write_once(directory: &Path, name: &str, content: &[u8]) -> io::Result<()> {
    let path = directory.join(name);
    if !path.metadata().is_ok_and(|file| file.len() == content.len() as u64) {
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(content)?;
        // A child that gives up its privileges still has to read the file.
        file.as_file().set_permissions(Permissions::from_mode(0o444))?;
        file.as_file().sync_data()?;
        file.persist(&path)?;
    }
    Ok(())
}

/// Makes `directory`, and checks that the loader can use it and that nobody else can write there.
fn prepare(directory: &Path) -> io::Result<()> {
    if directory.as_os_str().as_bytes().iter().any(|byte| is_separator(byte) || *byte == b'$') {
        return Err(io::Error::other("LD_PRELOAD cannot name a path with a space, colon or $"));
    }
    let new: Vec<_> = directory.ancestors().take_while(|path| !path.exists()).collect();
    DirBuilder::new().recursive(true).mode(0o755).create(directory)?;
    // Root's directories must be readable whatever its umask. The mode is set through a descriptor, since a name in a
    // shared directory could be replaced with a link.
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
