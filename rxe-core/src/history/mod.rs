//! What the flight recorder is told, and the one way in which it is told.
//!
//! As with `tracing`, the process has one observer, which owns the clock and the memory. Until there is one, each
//! [`note`] tests a flag and does nothing else.

mod event;
pub(crate) mod of;
mod packets;
mod words;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub use event::{CqId, Event, What};
pub use packets::Packets;

use crate::Instant;

/// When an event happened. Events of one moment share a reading of the clock, which costs as much as the rest of a record.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Moment {
    Now,
    /// The time that the protocol was given for the work that it is doing.
    Of(Instant),
    /// That of the thread's last event.
    Same,
}

type Observer = fn(Moment, [u64; Event::WORDS]);

static IS_ON: AtomicBool = AtomicBool::new(false);
static OBSERVER: OnceLock<Observer> = OnceLock::new();

/// Has `observer` hear of every event in the process, as [`Event::words`]. Only the first call counts.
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
