//! Writes a process's counters to the journal.

use std::fmt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rxe_core::Counters;
use urxe_net::ProcessStatic;

use super::record::{self, LINE};
use super::{Injected, Label, Subject};
use crate::observe::stat::{command_line, program};
use crate::os::sync::Mutex;

/// The slots in a counters record: one for earlier totals, and at least one for each lane of a device.
const SLOTS: usize = 20;

type Words = &'static [AtomicU64];

/// The records of closed devices, kept for reuse so that reopening a device creates no more files.
static UNUSED: ProcessStatic<Mutex<Vec<Journal>>> = ProcessStatic::new();

pub(super) const fn stride(words: usize) -> usize {
    words.next_multiple_of(LINE / size_of::<u64>())
}

/// A range of a record's words that only one thread writes at a time.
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

/// The records of one open device. The first slot of each holds the totals from earlier times it was open.
pub struct Journal {
    device: String,
    counters: Words,
    faults: Words,
}

impl Journal {
    /// Opens a device's records. A failure is only a warning, since a daemon may outlive the run that started
    /// it.
    pub fn open(directory: &Path, device: &str) -> Option<Self> {
        let mut unused = UNUSED.get().lock();
        if let Some(index) = unused.iter().position(|unused| unused.device == device) {
            let journal = unused.swap_remove(index);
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

    /// Keeps the records for reuse. The caller must no longer write to their slots.
    pub fn close(self) {
        UNUSED.get().lock().push(self);
    }
}

pub(in crate::observe) fn create(directory: &Path, subject: Subject, words: usize) -> Option<Words> {
    let label = Label { pid: std::process::id(), program: program("self"), command: command_line(), subject };
    record::create(directory, &label, words)
        .inspect_err(|error| tracing::warn!("the summary will miss this process: {directory:?}: {error}"))
        .ok()
}

/// Adds every other slot to the first, and zeroes them.
fn fold(record: Words, words: usize) {
    let (first, rest) = record.split_at(stride(words));
    for (sum, word) in first.iter().cycle().zip(rest) {
        sum.fetch_add(word.swap(0, Relaxed), Relaxed);
    }
}
