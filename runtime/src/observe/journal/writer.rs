//! A process's side of the journal.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rxe_core::Counters;
use urxe_net::ProcessStatic;

use super::record::{self, LINE};
use super::{Injected, Label, Misuse, Subject};
use crate::observe::stat::{command_line, program};
use crate::os::sync::Mutex;

/// More than a device has lanes.
const SLOTS: usize = 20;

type Words = &'static [AtomicU64];

#[derive(Default)]
struct Records {
    directory: PathBuf,
    /// Those of closed devices. A program that opens one again and again makes no more files for it.
    unused: Vec<Journal>,
    misuse: BTreeMap<Misuse, Option<Words>>,
}

static RECORDS: ProcessStatic<Mutex<Records>> = ProcessStatic::new();

pub(super) const fn stride(words: usize) -> usize {
    words.next_multiple_of(LINE / size_of::<u64>())
}

/// The numbers of one writer at a time.
#[derive(Clone, Copy)]
pub struct Slot(Words);

impl Slot {
    #[inline]
    pub fn store<const N: usize>(self, words: &[u64; N]) {
        self.0[..N].iter().zip(words).for_each(|(place, &word)| place.store(word, Relaxed));
    }
}

impl fmt::Debug for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slot").finish_non_exhaustive()
    }
}

/// The records of one open device. The first slot of each holds what its earlier openings counted.
pub struct Journal {
    device: String,
    counters: Words,
    faults: Words,
}

impl Journal {
    /// A failure is only warned of, since a daemon may outlive the run that has started it.
    pub fn open(directory: &Path, device: &str) -> Option<Self> {
        let mut records = RECORDS.get().lock();
        records.directory = directory.into();
        Misuse::observe(count_misuse);
        if let Some(index) = records.unused.iter().position(|unused| unused.device == device) {
            let journal = records.unused.swap_remove(index);
            fold(journal.counters, Counters::WORDS);
            fold(journal.faults, Injected::WORDS);
            return Some(journal);
        }
        Some(Self {
            device: device.into(),
            counters: create(directory, Subject::Counters(device.into()), SLOTS * stride(Counters::WORDS))?,
            faults: create(directory, Subject::Faults(device.into()), 2 * stride(Injected::WORDS))?,
        })
    }

    pub fn lanes(&self) -> impl Iterator<Item = Slot> + use<> {
        self.counters.chunks(stride(Counters::WORDS)).skip(1).map(Slot)
    }

    pub fn faults(&self) -> Slot {
        Slot(&self.faults[stride(Injected::WORDS)..])
    }

    /// Its slots are written no more.
    pub fn close(self) {
        RECORDS.get().lock().unused.push(self);
    }
}

fn create(directory: &Path, subject: Subject, words: usize) -> Option<Words> {
    let label = Label { pid: std::process::id(), program: program("self"), command: command_line(), subject };
    record::create(directory, &label, words)
        .inspect_err(|error| tracing::warn!("the summary will miss this process: {directory:?}: {error}"))
        .ok()
}

/// Moves what all slots hold into the first.
fn fold(record: Words, words: usize) {
    let (first, rest) = record.split_at(stride(words));
    for (sum, word) in first.iter().cycle().zip(rest) {
        sum.fetch_add(word.swap(0, Relaxed), Relaxed);
    }
}

fn count_misuse(kind: Misuse, what: fmt::Arguments<'_>) {
    let Some(records) = RECORDS.existing() else { return };
    let Records { directory, misuse, .. } = &mut *records.lock();
    let record =
        misuse.entry(kind).or_insert_with(|| create(directory, Subject::Misuse(kind, what.to_string()), 1));
    record.inspect(|record| _ = record[0].fetch_add(1, Relaxed));
}
