//! The kinds of misuse that strict mode detects, and the hook that reports them.

use std::fmt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

/// A kind of misuse. The names appear in `urxe run --report`, and so must never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Misuse {
    CqOverrun,
    UnsignaledQueue,
    BufferChanged,
    DeregisteredInUse,
    Memlock,
    StaleRegion,
    ReadDepth,
    OversizedDatagram,
    ClampedAttribute,
    PolledAfterDestroy,
    Leak,
    ReceiveChanged,
    PostedTwice,
    MissingFence,
}

/// How often a process that is not strict warns of one kind of misuse.
const MAX_WARNINGS: u64 = 8;

type Observer = fn(Misuse, fmt::Arguments<'_>);

static OBSERVER: OnceLock<Observer> = OnceLock::new();

impl Misuse {
    /// Installs `observer`, which receives and logs every report in the process. Only the first call has an
    /// effect.
    pub fn observe(observer: Observer) {
        OBSERVER.get_or_init(|| observer);
    }

    #[cold]
    pub fn report(self, what: fmt::Arguments<'_>) {
        match OBSERVER.get() {
            Some(observer) => observer(self, what),
            None => tracing::warn!("strict: {what}"),
        }
    }

    /// Reports a misuse that a default device warns of too. It does so only a few times in a process, since a program
    /// may repeat the mistake with every packet.
    #[cold]
    pub(crate) fn report_or_warn(self, is_strict: bool, what: fmt::Arguments<'_>) {
        static WARNINGS: [AtomicU64; 32] = [const { AtomicU64::new(0) }; _];
        if is_strict {
            return self.report(what);
        }
        match WARNINGS.get(self as usize).map_or(1, |count| count.fetch_add(1, Relaxed) + 1) {
            ..MAX_WARNINGS => tracing::warn!("{what}"),
            MAX_WARNINGS => tracing::warn!("{what}; more of this kind are logged at the level debug"),
            _ => tracing::debug!("{what}"),
        }
    }
}
