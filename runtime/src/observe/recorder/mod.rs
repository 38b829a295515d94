//! The flight recorder: a process's latest [events](rxe_core::history), with their times and callers.
//!
//! All devices of a process write to one pair of ring buffers, without a lock. Entries are raw, and are
//! interpreted only when they are read.

mod blocked;
mod finding;
mod misuse;
mod requests;
mod ring;
mod sites;

use std::cell::Cell;
use std::path::Path;
use std::sync::OnceLock;

pub use blocked::{Blocked, Wait};
pub use finding::{Finding, Step, wr_id_text};
pub use requests::{Fate, History, Request};
use ring::Rings;
pub use rxe_core::history::is_on;
use rxe_core::history::{self, CqId, Event, Moment, What};
use rxe_core::inspect::Queue;
use rxe_core::{Error, EventKind, Instant, Qpn, RecvWr};
use serde::{Deserialize, Serialize};
pub use sites::site;
use urxe_net::{Clock, ProcessStatic};

use super::journal::{self, Subject};
pub use crate::os::modules::Module;
pub use crate::os::stack::Callers;
use crate::os::sync::Mutex;

/// The entries in each ring, unless `URXE_HISTORY` is set. The two rings then take 2 MiB when full.
const USUAL_ENTRIES: u32 = 1 << 14;
/// The most entries in each ring. The two rings then take 512 MiB.
pub(crate) const MOST_ENTRIES: u32 = 1 << 22;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(into = "ring::Words", try_from = "ring::Words")]
pub struct Entry {
    /// In nanoseconds of `CLOCK_MONOTONIC`, which all processes share.
    pub time: u64,
    pub event: Event,
    pub callers: Callers,
}

/// What a process's recorder holds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Recording {
    /// Oldest first.
    pub entries: Vec<Entry>,
    /// How many older entries have been overwritten.
    pub forgotten: u64,
    pub modules: Vec<Module>,
    /// The names of the devices, indexed by the device number in a [`history::CqId`].
    pub devices: Vec<String>,
}

#[derive(Default)]
struct Recorder {
    rings: OnceLock<Option<(Rings<'static>, Clock)>>,
    devices: Mutex<Vec<String>>,
}

static RECORDER: ProcessStatic<Recorder> = ProcessStatic::new();

thread_local! {
    /// The protocol time of this thread's last event, and its timestamp. Events at one protocol time share
    /// it.
    static LAST_READING: Cell<(Instant, u64)> = const { Cell::new((Instant::NEVER, 0)) };
    /// The QP of this thread's last refused post, and the count of the call ring just after it.
    static LAST_REFUSAL: Cell<(Qpn, u64)> = const { Cell::new((Qpn::new(0), 0)) };
}

/// A device's settings for the recorder.
pub(crate) struct Settings<'a> {
    /// The entries in each ring. If `None`, the recorder runs only in strict mode or with a journal.
    pub entries: Option<u32>,
    pub is_strict: bool,
    pub journal: Option<&'a Path>,
    /// If set, the rings are stored in the journal.
    pub is_kept: bool,
}

/// Starts the recorder if the settings ask for it, and returns the device's number for a [`history::CqId`]. The first
/// device that asks decides the size, and the recorder then runs until the process ends.
pub(crate) fn start(Settings { entries, is_strict, journal, is_kept }: Settings<'_>, device: &str) -> u8 {
    let recorder = RECORDER.get();
    if is_strict {
        misuse::start(journal);
    }
    if let entries @ 1.. = entries.unwrap_or(if is_strict || journal.is_some() { USUAL_ENTRIES } else { 0 }) {
        let directory = journal.filter(|_| is_kept);
        recorder
            .rings
            .get_or_init(|| Some((allocate(entries.min(MOST_ENTRIES), directory)?, Clock::start())));
        history::observe(record);
    }
    let mut devices = recorder.devices.lock();
    let known = devices.iter().position(|known| known == device);
    known.unwrap_or_else(|| {
        devices.push(device.into());
        devices.len() - 1
    }) as u8
}

/// With a `directory`, the rings are in a file there, and so outlast the process.
fn allocate(entries: u32, directory: Option<&Path>) -> Option<Rings<'static>> {
    let count = Rings::words_for(entries);
    let kept = directory.and_then(|directory| {
        sites::keep_modules_in(directory);
        journal::create(directory, Subject::History, count)
    });
    let words = kept.map_or_else(|| journal::in_memory(count), Ok);
    Rings::new(
        words.inspect_err(|error| tracing::warn!("no history is kept: {error}; lower URXE_HISTORY")).ok()?,
    )
}

fn running() -> Option<&'static (Rings<'static>, Clock)> {
    RECORDER.existing()?.rings.get()?.as_ref()
}

fn record(moment: Moment, event: [u64; Event::WORDS]) {
    let Some((rings, clock)) = running() else { return };
    let time = LAST_READING.with(|last| {
        let (given, time) = last.get();
        let given = match moment {
            Moment::Same if time != 0 => return time,
            Moment::Of(now) if now == given => return time,
            Moment::Of(now) => now,
            _ => given,
        };
        let time = clock.absolute(clock.nanos());
        last.set((given, time));
        time
    });
    rings.push(time, event, sites::of(&event));
}

/// Records a posted receive. `srq` is zero for a QP's own queue, and `qpn` is zero for an SRQ.
#[inline(always)]
pub fn note_receive(qpn: Qpn, srq: u32, RecvWr { wr_id, sges }: RecvWr<'_>) {
    history::note(Moment::Now, || {
        let length = sges.iter().fold(0u32, |sum, sge| sum.saturating_add(sge.length));
        Event { qpn, wr_id, what: What::PostedReceive { length, srq } }
    });
}

/// Records a refused post. A program may retry in a loop, so consecutive refusals on a QP are recorded once.
#[cold]
pub fn note_refusal(qpn: Qpn, wr_id: u64, queue: Queue, error: &Error) {
    let Some((rings, _)) = running() else { return };
    if LAST_REFUSAL.get() != (qpn, rings.calls()) {
        history::note(Moment::Now, || Event {
            qpn,
            wr_id,
            what: What::Refused { queue, errno: error.errno() as u8 },
        });
        LAST_REFUSAL.set((qpn, rings.calls()));
    }
}

pub fn note_event(kind: EventKind, qpn: Qpn, cq: CqId) {
    history::note(Moment::Now, || Event::of_qp(qpn, What::Raised { kind: kind as u8, cq }));
}

impl Recording {
    /// Copies this process's recording, if its recorder is on.
    pub fn take() -> Option<Self> {
        let (entries, forgotten) = running()?.0.read();
        Some(Self {
            entries,
            forgotten,
            modules: sites::modules(),
            devices: RECORDER.get().devices.lock().clone(),
        })
    }

    /// Decodes the rings that a process stored in the journal.
    pub fn of_words(words: &[u64]) -> Self {
        let words: Vec<_> = words.iter().map(|&word| word.into()).collect();
        let (entries, forgotten) = Rings::new(&words).map(|rings| rings.read()).unwrap_or_default();
        Self { entries, forgotten, ..Self::default() }
    }
}

/// Returns the current time on the clock of [`Entry::time`].
pub fn now() -> u64 {
    Clock::start().absolute(0)
}
