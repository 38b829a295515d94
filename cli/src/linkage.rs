//! Tells a program that has its own copy of libibverbs, which a preload cannot replace.

use std::env;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

const CHUNK: u64 = 256 << 10;
/// Strings come before debugging information, so this covers all but giants, and bounds the delay.
const MOST_CHUNKS: usize = 256;

pub fn has_static_libibverbs(program: &OsStr) -> bool {
    // The start of the library's own warnings. In one piece, this executable would have it too.
    let mark = ["libibverbs", "Warning"].map(std::hint::black_box).join(": ");
    locate(program).is_some_and(|path| is_elf_with(&path, mark.as_bytes()).unwrap_or(false))
}

fn locate(program: &OsStr) -> Option<PathBuf> {
    if program.as_encoded_bytes().contains(&b'/') {
        return Some(PathBuf::from(program)).filter(|path| path.is_file());
    }
    env::split_paths(&env::var_os("PATH")?)
        .map(|directory| directory.join(program))
        .find(|path| path.is_file())
}

fn is_elf_with(path: &Path, mark: &[u8]) -> io::Result<bool> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    for chunk in 0..MOST_CHUNKS {
        bytes.drain(..bytes.len().saturating_sub(mark.len()));
        if (&mut file).take(CHUNK).read_to_end(&mut bytes)? == 0
            || (chunk == 0 && !bytes.starts_with(b"\x7fELF"))
        {
            break;
        }
        if memchr::memmem::find(&bytes, mark).is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}
