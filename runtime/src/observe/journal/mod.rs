//! What the processes of one `urxe run --summary` leave for it to read, however they end.
//!
//! The journal is a directory of [`record`]s, which each process keeps up to date through a shared
//! mapping. So nothing is sent, and nothing is left to do at an exit.

mod record;
mod writer;

use std::io;
use std::path::Path;

use rxe_core::Counters;
pub use rxe_core::fault::Injected;
pub use rxe_core::strict::Misuse;
use serde::{Deserialize, Serialize};
pub use writer::Journal;
pub use writer::Slot;

/// Names the directory.
pub const VARIABLE: &str = "URXE_JOURNAL";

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
    /// With the first report of its kind.
    Misuse(Misuse, String),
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

    pub fn count(&self) -> u64 {
        self.words.first().copied().unwrap_or(0)
    }
}

/// Every record in `directory`, and in those of the runs within its run.
pub fn read(directory: &Path) -> io::Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for file in directory.read_dir()? {
        let file = file?;
        match file.file_type()? {
            kind if kind.is_dir() => entries.extend(read(&file.path()).unwrap_or_default()),
            kind if kind.is_file() => entries.extend(record::read(&file.path())?),
            _ => {}
        }
    }
    Ok(entries)
}
