//! The events that the protocol reports to the flight recorder, and the hook that delivers them.
//!
//! As with `tracing`, the process has one observer, which owns the clock and the storage. Until it is
//! installed, [`note`] only tests a flag.

mod event;
pub(crate) mod of;
mod packets;
mod words;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub use event::{CqId, Event, What};
pub use packets::Packets;

use crate::Instant;

/// When an event happened. Events of the same moment share one clock reading, which costs as much as the rest
/// of a record.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Moment {
    Now,
    /// At this protocol time, which the caller passed in for the current batch of work.
    Of(Instant),
    /// At the same time as the thread's previous event.
    Same,
}

type Observer = fn(Moment, [u64; Event::WORDS]);

static IS_ON: AtomicBool = AtomicBool::new(false);
static OBSERVER: OnceLock<Observer> = OnceLock::new();

/// Installs `observer`, which receives every event in the process as [`Event::words`]. Only the first call
/// has an effect.
pub fn observe(observer: Observer) {
    OBSERVER.get_or_init(|| observer);
    IS_ON.store(true, Relaxed);
}

#[inline(always)]
pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

#[inline(always)]
pub fn note(moment: Moment, event: impl FnOnce() -> Event) {
    #[cold]
    #[inline(never)]
    fn tell(moment: Moment, event: impl FnOnce() -> Event) {
        if let Some(observer) = OBSERVER.get() {
            observer(moment, event().words());
        }
    }

    if is_on() {
        tell(moment, event);
    }
}
