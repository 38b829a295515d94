//! Memory whose every access passes through a ledger.

use std::sync::Arc;

use super::{Ledger, Span};
use crate::memory::{Fault, Memory};

pub(super) struct Watched {
    pub ledger: Arc<Ledger>,
    pub memory: Arc<dyn Memory>,
    /// True if the region was registered with relaxed ordering.
    pub is_relaxed: bool,
}

impl Watched {
    fn span(&self, offset: u64, len: usize) -> Span {
        Span { memory: self.memory.clone(), offset, len: len as u64 }
    }
}

impl Memory for Watched {
    fn size(&self) -> u64 {
        self.memory.size()
    }

    fn address(&self) -> Option<u64> {
        self.memory.address()
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), Fault> {
        let span = self.span(offset, into.len());
        if into.is_empty() { Ok(()) } else { self.ledger.book.write(|book| book.read(&span, into)) }
    }

    fn write(&self, offset: u64, from: &[u8]) -> Result<(), Fault> {
        let span = self.span(offset, from.len());
        if from.is_empty() { Ok(()) } else { self.ledger.book.write(|book| book.write(&span, from, false)) }
    }

    fn write_for_peer(&self, offset: u64, from: &[u8]) -> Result<(), Fault> {
        let span = self.span(offset, from.len());
        if from.is_empty() {
            Ok(())
        } else {
            self.ledger.book.write(|book| book.write(&span, from, self.is_relaxed))
        }
    }

    fn update(&self, offset: u64, change: &dyn Fn(u64) -> u64) -> Result<u64, Fault> {
        self.ledger.book.write(|book| book.update(&self.span(offset, 8), change))
    }

    fn persist(&self, offset: u64, length: u64) -> Result<(), Fault> {
        self.ledger.land_late_writes();
        self.memory.persist(offset, length)
    }

    fn prefetch(&self, offset: u64, length: u64, for_writing: bool) -> Result<(), Fault> {
        self.memory.prefetch(offset, length, for_writing)
    }
}
