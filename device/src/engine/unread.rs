//! About how many completion events the program has yet to read.
//!
//! While there are some, its posts are likely replies with more to follow, and wait to share a GSO send.
//! But a program need not read its events, so the count is forgotten now and then.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rxe_core::Instant;

use super::AtomicInstant;
use super::timing::UNREAD_MEMORY;

#[derive(Default)]
pub(super) struct UnreadEvents {
    count: AtomicUsize,
    forgotten_at: AtomicInstant,
}

impl UnreadEvents {
    #[inline]
    pub fn any(&self) -> bool {
        self.count.load(Relaxed) > 0
    }

    #[inline]
    pub fn note_raised(&self, count: usize) {
        if count > 0 {
            self.count.fetch_add(count, Relaxed);
        }
    }

    pub fn note_read(&self) {
        let _ = self.count.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
    }

    pub fn forget(&self) {
        self.count.store(0, Relaxed);
    }

    pub fn forget_if_due(&self, now: Instant) {
        if now.since(self.forgotten_at.load(Relaxed)) >= UNREAD_MEMORY {
            self.forgotten_at.store(now, Relaxed);
            self.forget();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_count_outlasts_timers_but_not_for_ever() {
        let (unread, start) = (UnreadEvents::default(), Instant::default() + UNREAD_MEMORY);
        unread.forget_if_due(start);
        unread.note_raised(2);
        unread.note_read();
        unread.forget_if_due(start + UNREAD_MEMORY / 2);
        assert!(unread.any());
        unread.forget_if_due(start + UNREAD_MEMORY);
        unread.note_read();
        assert!(!unread.any());
    }
}
