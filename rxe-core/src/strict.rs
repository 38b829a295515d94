//! The kinds of misuse that strict mode finds, and the one way in which they are reported.

use std::fmt;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

/// The names are those of `urxe run --report`, and so must never change.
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

type Observer = fn(Misuse, fmt::Arguments<'_>);

static OBSERVER: OnceLock<Observer> = OnceLock::new();

impl Misuse {
    /// Has `observer` take every report in the process, and log it. Only the first call counts.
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

    /// For what a default device warns of too.
    #[cold]
    pub(crate) fn report_or_warn(self, is_strict: bool, what: fmt::Arguments<'_>) {
        if is_strict { self.report(what) } else { tracing::warn!("{what}") }
    }
}
