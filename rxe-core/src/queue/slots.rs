//! Who occupies a work queue's slots.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};

use crate::{EventHandler, EventKind};

/// The count of a work queue's slots in use. Posters take them under the queue's lock; anyone frees them.
#[derive(Default)]
pub struct Slots(AtomicU32);

impl Slots {
    pub fn used(&self) -> u32 {
        self.0.load(Acquire)
    }

    pub fn take(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    pub fn free(&self, count: u32) {
        if count > 0 {
            self.0.fetch_sub(count, Release);
        }
    }
}

/// The part of a QP that its waiting completions keep in touch with.
pub struct Ledger {
    waiting: AtomicU32,
    owes_last_wqe: AtomicBool,
    pub events: EventHandler,
}

impl Ledger {
    pub fn new(events: EventHandler) -> Arc<Self> {
        Arc::new(Self { waiting: AtomicU32::new(0), owes_last_wqe: AtomicBool::new(false), events })
    }

    /// How many of the QP's completions wait for room in a CQ.
    pub fn waiting(&self) -> u32 {
        self.waiting.load(SeqCst)
    }

    /// Raises Last WQE Reached as soon as none of the QP's completions waits.
    pub fn owe_last_wqe(&self) {
        self.owes_last_wqe.store(true, SeqCst);
        self.settle();
    }

    pub fn cancel_last_wqe(&self) {
        self.owes_last_wqe.store(false, SeqCst);
    }

    fn settle(&self) {
        if self.owes_last_wqe.load(SeqCst) && self.waiting() == 0 && self.owes_last_wqe.swap(false, SeqCst) {
            (self.events)(EventKind::LastWqeReached);
        }
    }
}

/// Keeps a finished work request's slot while its completion waits.
pub struct Hold {
    slots: Arc<Slots>,
    ledger: Arc<Ledger>,
}

impl Hold {
    pub fn new(slots: &Arc<Slots>, ledger: &Arc<Ledger>) -> Self {
        ledger.waiting.fetch_add(1, SeqCst);
        Self { slots: slots.clone(), ledger: ledger.clone() }
    }

    pub fn belongs_to(&self, ledger: &Arc<Ledger>) -> bool {
        Arc::ptr_eq(&self.ledger, ledger)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.slots.free(1);
        self.ledger.waiting.fetch_sub(1, SeqCst);
        self.ledger.settle();
    }
}
