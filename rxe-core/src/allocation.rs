//! Refusing a verb while memory is short, instead of aborting later.
//!
//! Most of Rust's allocations cannot fail, and a completion must not. So whoever owns the process's allocator keeps
//! a reserve, and each verb that takes on more work first asks whether the reserve can cover that work too.

use std::collections::{TryReserveError, VecDeque};
use std::sync::OnceLock;

use crate::{Error, Result};

/// Enlarges the reserve for a heap that is to grow by so many bytes, and returns whether it could.
type CoverGrowth = fn(usize) -> bool;

static RESERVE: OnceLock<CoverGrowth> = OnceLock::new();

/// Names the process's reserve. Only the first call counts. Without one, only the queues' own growth is checked.
pub fn set_reserve(cover_growth: CoverGrowth) {
    RESERVE.get_or_init(|| cover_growth);
}

/// Fails with `ENOMEM` unless the heap may grow by `bytes`, and by a few small objects.
pub fn ensure_room(bytes: usize) -> Result<()> {
    if RESERVE.get().is_none_or(|cover_growth| cover_growth(bytes)) { Ok(()) } else { Err(out_of_memory()) }
}

#[cold]
pub fn out_of_memory() -> Error {
    Error::new(libc::ENOMEM, "the process is out of memory; free some, or raise its limit (ulimit -v)")
}

/// A container whose growth may be refused.
pub trait MakeRoom {
    /// Ensures that `more` items can be added without an allocation, or fails with `ENOMEM`.
    fn make_room(&mut self, more: usize) -> Result<()>;
}

macro_rules! make_room {
    ($($container:ident),*) => {$(
        impl<T> MakeRoom for $container<T> {
            #[inline]
            fn make_room(&mut self, more: usize) -> Result<()> {
                if more <= self.capacity() - self.len() {
                    return Ok(());
                }
                // A container at least doubles.
                grow(more.max(self.capacity()).saturating_mul(size_of::<T>()), &mut || self.try_reserve(more))
            }
        }
    )*};
}

make_room!(Vec, VecDeque);

#[cold]
fn grow(bytes: usize, reserve: &mut dyn FnMut() -> Result<(), TryReserveError>) -> Result<()> {
    ensure_room(bytes)?;
    reserve().map_err(|_| out_of_memory())
}
