//! Who occupies a work queue's slots.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};

use crate::{EventHandler, EventKind};

/// The count of a work queue's slots in use. One poster at a time takes them, and anyone frees them.
#[derive(Default)]
pub(crate) struct Slots {
    /// Counted apart from `freed`, so that a post needs no atomic addition. Both counts wrap.
    taken: AtomicU32,
    freed: AtomicU32,
}

impl Slots {
    pub fn used(&self) -> u32 {
        let freed = self.freed.load(Acquire);
        self.taken.load(Relaxed).wrapping_sub(freed)
    }

    pub fn take(&self) {
        self.taken.store(self.taken.load(Relaxed).wrapping_add(1), Relaxed);
    }

    pub fn free(&self, count: u32) {
        if count > 0 {
            self.freed.fetch_add(count, Release);
        }
    }
}

/// Raises a QP's asynchronous events. Last WQE Reached is delayed until all the QP's completions have entered
/// their CQs.
pub(crate) struct QpEvents {
    waiting: AtomicU32,
    owes_last_wqe: AtomicBool,
    is_destroyed: AtomicBool,
    events: EventHandler,
}

impl QpEvents {
    pub fn new(events: EventHandler) -> Arc<Self> {
        Arc::new(Self {
            waiting: AtomicU32::new(0),
            owes_last_wqe: AtomicBool::new(false),
            is_destroyed: AtomicBool::new(false),
            events,
        })
    }

    pub fn note_destroyed(&self) {
        self.is_destroyed.store(true, Relaxed);
    }

    /// True for the first caller after the QP's destruction.
    pub fn take_destroyed(&self) -> bool {
        self.is_destroyed.swap(false, Relaxed)
    }

    pub fn raise(&self, event: EventKind) {
        (self.events)(event);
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
            self.raise(EventKind::LastWqeReached);
        }
    }
}

/// Keeps a finished work request's slot while its completion waits.
pub(crate) struct Hold {
    slots: Arc<Slots>,
    qp: Arc<QpEvents>,
}

impl Hold {
    pub fn new(slots: &Arc<Slots>, qp: &Arc<QpEvents>) -> Self {
        qp.waiting.fetch_add(1, SeqCst);
        Self { slots: slots.clone(), qp: qp.clone() }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.slots.free(1);
        self.qp.waiting.fetch_sub(1, SeqCst);
        self.qp.settle();
    }
}
