//! Recognises a wholly static program with libibverbs in it, which no preload reaches.
//!
//! In a dynamic program the library itself reports a static copy of libibverbs, when that copy looks for devices.

use std::env;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use object::{Object, ReadCache};

const CHUNK: u64 = 256 << 10;
/// Strings come before debugging information, so this covers all but the largest programs, and bounds the delay.
const MOST_CHUNKS: usize = 256;

pub fn is_static_with_libibverbs(program: &OsStr) -> bool {
    // The start of the library's own warnings. Written in one piece, it would be in this executable too.
    let mark = ["libibverbs", "Warning"].map(std::hint::black_box).join(": ");
    locate(program).is_some_and(|path| is_static(&path) && contains(&path, mark.as_bytes()).unwrap_or(false))
}

fn locate(program: &OsStr) -> Option<PathBuf> {
    if program.as_encoded_bytes().contains(&b'/') {
        return Some(PathBuf::from(program)).filter(|path| path.is_file());
    }
    env::split_paths(&env::var_os("PATH")?)
        .map(|directory| directory.join(program))
        .find(|path| path.is_file())
}

fn is_static(path: &Path) -> bool {
    let Ok(file) = File::open(path).map(ReadCache::new) else { return false };
    object::File::parse(&file).is_ok_and(|elf| elf.section_by_name(".interp").is_none())
}

fn contains(path: &Path, mark: &[u8]) -> io::Result<bool> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    for _ in 0..MOST_CHUNKS {
        bytes.drain(..bytes.len().saturating_sub(mark.len()));
        if (&mut file).take(CHUNK).read_to_end(&mut bytes)? == 0 {
            break;
        }
        if memchr::memmem::find(&bytes, mark).is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}
