//! Writing memory back to its file, for a FLUSH.

use std::ops::Range;
use std::sync::Arc;

use super::Memory;
use crate::{Psn, Qpn};

/// A job that the lane's caller runs without the lane's lock, since it waits for the disk.
pub struct Persist {
    pub(crate) qpn: Qpn,
    pub(crate) psn: Psn,
    memory: Arc<dyn Memory>,
    range: Range<u64>,
}

impl Persist {
    pub(crate) fn new(qpn: Qpn, psn: Psn, (memory, range): (Arc<dyn Memory>, Range<u64>)) -> Self {
        Self { qpn, psn, memory, range }
    }

    /// Writes the range back, and returns true on success.
    pub fn run(&self) -> bool {
        self.memory.persist(self.range.start, self.range.end - self.range.start).is_ok()
    }
}
