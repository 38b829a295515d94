//! A record is a file with a JSON label and then 64-bit words. One process updates it through a mapping.

#![allow(unsafe_code)]

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::{ptr, slice};

use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};

use super::{Entry, Label, Subject};

/// The size of a cache line. The words start at a multiple of it, so that slots do not share lines.
pub(super) const LINE: usize = 64;
const HISTORY: &str = "history";

/// Creates a record of `words` zeros. It stays mapped for the life of the process, and holds no descriptor.
pub(super) fn create(directory: &Path, label: &Label, words: usize) -> io::Result<&'static [AtomicU64]> {
    let mut contents = serde_json::to_vec(label)?;
    let start = (contents.len() + 1).next_multiple_of(LINE);
    contents.resize(start - 1, b' ');
    contents.push(b'\n');
    // The zeros are written, since a store to a hole in a full file system would raise SIGBUS.
    contents.resize(start + words * size_of::<u64>(), 0);

    let mut path = directory.join(format!("{}-{:x}", label.pid, fastrand::u64(..)));
    if matches!(label.subject, Subject::History) {
        path.set_extension(HISTORY);
    }
    let mut file = File::options().read(true).write(true).create_new(true).open(path)?;
    // The reader may be another user, whatever the umask.
    file.set_permissions(Permissions::from_mode(0o444))?;
    file.write_all(&contents)?;
    let rights = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new, is never removed, and has `words` aligned numbers from `start` on.
    unsafe {
        let base = mmap(ptr::null_mut(), contents.len(), rights, MapFlags::SHARED, &file, 0)?;
        Ok(slice::from_raw_parts(base.byte_add(start).cast(), words))
    }
}

/// Like [`create`], but in anonymous memory. Pages are allocated when they are first written.
pub(in crate::observe) fn in_memory(words: usize) -> io::Result<&'static [AtomicU64]> {
    let (bytes, rights) = (words * size_of::<u64>(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the mapping is new, is never removed, and has `words` aligned zeros.
    Ok(unsafe {
        slice::from_raw_parts(
            mmap_anonymous(ptr::null_mut(), bytes, rights, MapFlags::PRIVATE)?.cast(),
            words,
        )
    })
}

pub(super) fn is_history(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == HISTORY)
}

/// Reads a record. Returns `None` if its writer has not yet finished the label.
pub(super) fn read(path: &Path) -> io::Result<Option<Entry>> {
    if fs::metadata(path)?.len() == 0 {
        return Ok(None);
    }
    let contents = fs::read(path)?;
    let mut parts = contents.splitn(2, |&byte| byte == b'\n');
    let label = parts.next().and_then(|label| serde_json::from_slice(label).ok());
    let words = parts.next().unwrap_or_default().as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word));
    Ok(label.map(|label| Entry { label, words: words.collect() }))
}
