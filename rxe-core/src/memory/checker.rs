//! What the device tells a checker that the program runs under, such as valgrind or a sanitizer.

use std::ops::Range;

/// A memory or thread checker. Ranges are addresses in the process. Each checker implements only the methods
/// that apply to it.
pub trait Checker: Send + Sync {
    /// Returns true if the program may use a range. Otherwise, as for freed memory, the checker reports it.
    fn check(&self, _range: Range<u64>) -> bool {
        true
    }

    /// Makes any access by the program an error.
    fn poison(&self, _range: Range<u64>) {}

    fn unpoison(&self, _range: Range<u64>) {}

    /// Runs one of the device's own accesses to poisoned memory, without a report.
    fn excuse(&self, access: &mut dyn FnMut()) {
        access();
    }

    /// Marks these bytes as initialised, since a card sends and delivers padding like any other byte.
    fn define(&self, _range: Range<u64>) {}

    /// What this thread has done so far happens before any later [`Self::acquire`].
    fn release(&self) {}

    fn acquire(&self) {}
}

pub(super) fn addresses_of(bytes: &[u8]) -> Range<u64> {
    let Range { start, end } = bytes.as_ptr_range();
    start.addr() as u64..end.addr() as u64
}
