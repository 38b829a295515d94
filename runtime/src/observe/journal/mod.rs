//! The journal: the data that the processes of one `urxe run --summary` leave for it, however they end.
//!
//! The journal is a directory of [`record`] files, which each process updates through a shared mapping. So a
//! process sends nothing and has nothing to do at exit, and a crash loses no data.

mod record;
mod writer;

use std::io;
use std::path::{Path, PathBuf};

pub(super) use record::in_memory;
use rxe_core::Counters;
pub use rxe_core::fault::Injected;
pub use rxe_core::strict::Misuse;
use serde::{Deserialize, Serialize};
pub(super) use writer::create;
pub use writer::{Journal, Slot};

use super::recorder::{Finding, Module, Recording};

/// The environment variable that names the journal's directory.
pub const VARIABLE: &str = "URXE_JOURNAL";
/// The environment variable that makes each process keep its flight recorder's history in the journal.
pub const HISTORY_VARIABLE: &str = "URXE_JOURNAL_HISTORY";

/// The header of a record: which process wrote it, and what its numbers mean.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Label {
    pub pid: u32,
    pub program: String,
    #[serde(default)]
    pub command: Vec<String>,
    pub subject: Subject,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Subject {
    /// The counters of the device with this name.
    Counters(String),
    Faults(String),
    /// The first misuse report from one call site. The record's number counts the repeats.
    Misuse(Box<Finding>),
    /// The flight recorder's rings. `Modules` records list the libraries that its addresses refer to.
    History,
    Modules(Vec<Module>),
}

/// A snapshot of one record.
#[derive(Clone, Debug)]
pub struct Entry {
    pub label: Label,
    words: Vec<u64>,
}

impl Entry {
    pub fn counters(&self) -> Counters {
        let mut sum = Counters::default();
        self.words.chunks(writer::stride(Counters::WORDS)).for_each(|slot| sum.add_words(slot));
        sum
    }

    pub fn faults(&self) -> Injected {
        let mut sum = Injected::default();
        self.words.chunks(writer::stride(Injected::WORDS)).for_each(|slot| sum.add_words(slot));
        sum
    }

    /// Decodes a history record. The result has no modules or devices.
    pub fn recording(&self) -> Recording {
        Recording::of_words(&self.words)
    }

    pub fn count(&self) -> u64 {
        self.words.first().copied().unwrap_or(0)
    }
}

/// Reads every record in `directory` and in the subdirectories of nested runs, except the large histories.
pub fn read(directory: &Path) -> io::Result<Vec<Entry>> {
    let files = files(directory)?.into_iter().filter(|path| !record::is_history(path));
    files.filter_map(|path| record::read(&path).transpose()).collect()
}

/// Reads the history records that [`read`] skips, one at a time.
pub fn histories(directory: &Path) -> io::Result<impl Iterator<Item = io::Result<Entry>>> {
    let files = files(directory)?.into_iter().filter(|path| record::is_history(path));
    Ok(files.filter_map(|path| record::read(&path).transpose()))
}

fn files(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for file in directory.read_dir()? {
        let file = file?;
        match file.file_type()? {
            kind if kind.is_dir() => paths.extend(files(&file.path()).unwrap_or_default()),
            kind if kind.is_file() => paths.push(file.path()),
            _ => {}
        }
    }
    Ok(paths)
}
