//! What the processes of one `urxe run --summary` leave for it to read, however they end.
//!
//! The journal is a directory of [`record`]s, which each process keeps up to date through a shared
//! mapping. So nothing is sent, and nothing is left to do at an exit.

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

/// Names the directory.
pub const VARIABLE: &str = "URXE_JOURNAL";
/// Has each process keep its flight recorder's history there too.
pub const HISTORY_VARIABLE: &str = "URXE_JOURNAL_HISTORY";

/// Who has written a record, and what its numbers count.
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
    /// Of the device with this name.
    Counters(String),
    Faults(String),
    /// The first of the reports from one place.
    Misuse(Box<Finding>),
    /// The flight recorder's rings, with the modules that were loaded at their start and those that came later.
    History,
    Modules(Vec<Module>),
}

/// One record, as it is now.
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

    /// Without its modules and devices.
    pub fn recording(&self) -> Recording {
        Recording::of_words(&self.words)
    }

    pub fn count(&self) -> u64 {
        self.words.first().copied().unwrap_or(0)
    }
}

/// Every record in `directory` and in those of the runs within its run, except for histories, which are large.
pub fn read(directory: &Path) -> io::Result<Vec<Entry>> {
    let files = files(directory)?.into_iter().filter(|path| !record::is_history(path));
    files.filter_map(|path| record::read(&path).transpose()).collect()
}

/// The records that [`read`] leaves out, one at a time.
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
