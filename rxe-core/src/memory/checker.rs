//! What the device tells a checker that the program runs under, such as valgrind or a sanitizer.

use std::ops::Range;

/// Ranges are of the process's addresses. A checker leaves out what it has no notion of.
pub trait Checker: Send + Sync {
    /// Has the checker report a range that the program may not use, such as freed memory. Returns whether it may.
    fn check(&self, _range: Range<u64>) -> bool {
        true
    }

    /// Makes any access by the program an error.
    fn poison(&self, _range: Range<u64>) {}

    fn unpoison(&self, _range: Range<u64>) {}

    /// Runs an access of the device's own to poisoned memory.
    fn excuse(&self, access: &mut dyn FnMut()) {
        access();
    }

    /// Has these bytes count as initialised. A card sends and delivers padding like any other byte.
    fn define(&self, _range: Range<u64>) {}

    /// What this thread has done so far happens before any later [`Self::acquire`].
    fn release(&self) {}

    fn acquire(&self) {}
}

pub(super) fn addresses_of(bytes: &[u8]) -> Range<u64> {
    let Range { start, end } = bytes.as_ptr_range();
    start.addr() as u64..end.addr() as u64
}
