//! The buffers that the program has lent to the device, from their posting until their completion is polled.
//!
//! A device keeps a [`Ledger`] of these buffers only in strict mode or under a [`Checker`]. Every access by
//! the device then passes through the ledger, which can therefore tell the program's writes from the device's
//! own.
//!
//! A buffer that awaits data is *hidden* from the program: it has a checksum in strict mode, is poisoned
//! under a checker, and holds garbage with `--worst-case`. If the device uses the same bytes for anything
//! else, the program may be entitled to read them, so the buffer is *disclosed*: restored and no longer
//! watched.

mod book;
mod buffer;
mod index;
mod relaxed;
mod watched;

use std::ops::Range;
use std::sync::Arc;

pub use book::Book;
use buffer::Stage;
pub(crate) use buffer::{Purpose, Span};
use watched::Watched;

use super::checker::addresses_of;
use super::{Access, Checker, Mapping, Memory};
use crate::{Interval, Limits, Share, Shared};

pub struct Ledger {
    book: Box<dyn Shared<Book>>,
    checker: Option<Arc<dyn Checker>>,
    is_strict: bool,
}

/// The buffers of one work request. Dropping this stops watching them, and touches no memory.
pub(crate) struct Loan {
    ledger: Arc<Ledger>,
    buffers: Range<u64>,
}

impl Ledger {
    /// Returns `None` if the device needs no ledger. `sleep` lets other threads run in the middle of an
    /// atomic.
    pub fn new(
        limits: &Limits,
        checker: Option<Arc<dyn Checker>>,
        sleep: fn(Interval),
        share: Share<Book>,
    ) -> Option<Arc<Self>> {
        (limits.strict || checker.is_some()).then(|| {
            let book = share(Book::new(limits, checker.clone(), sleep));
            Arc::new(Self { book, checker, is_strict: limits.strict })
        })
    }

    pub(crate) fn is_strict(&self) -> bool {
        self.is_strict
    }

    /// Returns the same mapping, with every access passing through the ledger.
    pub(super) fn watch(self: &Arc<Self>, mapping: Mapping) -> Mapping {
        let is_relaxed = mapping.access.contains(Access::RELAXED_ORDERING);
        let watched = Watched { ledger: self.clone(), memory: mapping.memory.clone(), is_relaxed };
        Mapping { memory: Arc::new(watched), unwatched: Some(mapping.memory), ..mapping }
    }

    /// Takes the buffers of a request. Also returns the `wr_id` of an earlier request that clashes with it:
    /// for a send, a READ or atomic that is still to fill its buffer; for a receive, another with the same
    /// buffers.
    pub(super) fn lend(
        self: &Arc<Self>,
        spans: Vec<Span>,
        purpose: Purpose,
        wr_id: u64,
    ) -> (Loan, Option<u64>) {
        if let Some(checker) = &self.checker {
            checker.release();
        }
        let (buffers, clash) = self.book.write(|book| book.lend(spans, purpose, wr_id));
        (Loan { ledger: self.clone(), buffers }, clash.filter(|_| self.is_strict))
    }

    /// Called when `memory` is deregistered. The ledger never touches it after this returns.
    pub(super) fn forget(&self, memory: &Arc<dyn Memory>) {
        self.book.write(|book| book.forget(memory));
    }

    /// Records that the device has copied `bytes` from the program, as it does for inline data.
    pub(crate) fn note_copy(&self, bytes: &[u8]) {
        if let Some(checker) = &self.checker {
            checker.define(addresses_of(bytes));
        }
    }

    /// Returns true if a WRITE with relaxed ordering has left bytes for [`Self::land_late_writes`].
    pub(crate) fn has_late_writes(&self) -> bool {
        self.book.read(Book::has_late_writes)
    }

    pub(crate) fn land_late_writes(&self) {
        self.book.write(Book::land_late_writes);
    }
}

impl Loan {
    fn each(&self, mut act: impl FnMut(&mut Book, u64)) {
        if !self.buffers.is_empty() {
            self.ledger.book.write(|book| self.buffers.clone().for_each(|id| act(book, id)));
        }
    }

    /// Returns true if the program has written to a buffer since it was posted.
    pub fn is_changed(&self) -> bool {
        let mut is_changed = false;
        self.each(|book, id| is_changed |= book.is_changed(id));
        is_changed
    }

    /// A message is about to fill this receive.
    pub fn begin_filling(&self) {
        self.each(|book, id| book.set_stage(id, Stage::Filling));
    }

    /// The request has succeeded.
    pub fn finish(&self) {
        self.each(|book, id| book.set_stage(id, Stage::Finished));
    }

    /// Lets the program see the data from now on, and stops watching.
    pub fn disclose(&self) {
        self.each(Book::disclose);
    }

    /// Returns the buffers to the program, which has polled the request's completion or a later one of its
    /// queue.
    pub fn give_back(&self) {
        self.disclose();
        if let Some(checker) = &self.ledger.checker {
            checker.acquire();
        }
    }

    /// Stops watching the buffers of a failed request, whose contents are undefined.
    pub fn abandon(&self) {
        self.each(Book::remove);
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.abandon();
    }
}
