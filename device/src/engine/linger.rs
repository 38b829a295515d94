//! Programs that wait by spinning on memory.
//!
//! Such a program posts, polls for its completion, and then calls nothing until the peer's RDMA
//! WRITE has landed. Waking the background thread for that write takes longer than the whole round
//! trip. So once it has seen the pattern, the poll stays a moment longer and receives the write itself.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::time::Duration;

use rxe_core::{Cq, Instant};

use super::Engine;

/// How soon after a post a write counts as its answer, and so the longest that a poll lingers.
const PATIENCE: Duration = Duration::from_micros(250);
/// How many polls in a row may linger in vain.
const CREDIT: u8 = 2;

#[derive(Default)]
pub(crate) struct Linger {
    /// When the latest post stops awaiting an answer, or zero once it has.
    awaited_until: AtomicU64,
    answered: AtomicBool,
    credit: AtomicU8,
}

impl Linger {
    #[inline]
    pub fn note_post(&self, now: Instant) {
        self.awaited_until.store((now + PATIENCE).as_nanos(), Relaxed);
    }

    #[inline]
    pub(super) fn note_write(&self, now: Instant) {
        if now.as_nanos() < self.awaited_until.load(Relaxed) {
            self.awaited_until.store(0, Relaxed);
            self.answered.store(true, Relaxed);
        }
    }

    /// Runs `receive`, and gives whether that brought a post's answer. If so, later polls linger.
    pub(super) fn learn_from(&self, receive: impl FnOnce()) -> bool {
        self.answered.store(false, Relaxed);
        receive();
        let answered = self.answered.load(Relaxed);
        if answered {
            self.credit.store(CREDIT, Relaxed);
        }
        answered
    }
}

impl Engine {
    /// To be called by a poll that is about to return completions.
    #[inline]
    pub fn linger(&self, cq: &Cq) {
        let Linger { awaited_until, credit, .. } = &*self.linger;
        let left = credit.load(Relaxed);
        if left == 0 || awaited_until.load(Relaxed) == 0 {
            return;
        }
        // Other threads' later posts must not keep it here.
        let latest = awaited_until.load(Relaxed);
        let answered = self.linger.learn_from(|| {
            while self.now().as_nanos() < awaited_until.load(Relaxed).min(latest) {
                self.poll(cq);
            }
        });
        if !answered {
            awaited_until.store(0, Relaxed);
            credit.store(left - 1, Relaxed);
            self.expect_sleep();
        }
    }
}
