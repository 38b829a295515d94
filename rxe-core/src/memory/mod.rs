//! Registered memory: who may touch which bytes.

mod cache;
mod carry;
mod checker;
mod keys;
mod loans;
mod persist;
mod table;

use std::fmt;
use std::sync::Arc;

pub(crate) use cache::KeyCache;
pub(crate) use carry::Carry;
pub use checker::Checker;
pub use keys::Keys;
pub use loans::{Book, Ledger};
pub(crate) use loans::{Loan, Purpose};
pub use persist::Persist;
pub use table::KeyTable;
pub(crate) use table::{Accessor, Violation};

use crate::{Access, Result, ensure};

impl Access {
    /// WRITEs to the region may land in any order. This is a hint, which only `--worst-case` acts on.
    pub const RELAXED_ORDERING: Self = Self::from_bits_retain(1 << 20);
}

/// A protection domain's identity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PdId(pub u64);

/// The memory is not mapped, or not for this kind of access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault;

/// The bytes behind a region. Offsets count from its start.
pub trait Memory: Send + Sync {
    fn size(&self) -> u64;

    /// Returns the address of the first byte in this process, if it has one. Regions may overlap.
    fn address(&self) -> Option<u64> {
        None
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), Fault>;

    /// Writes `from` at `offset`. The last byte must land last, since programs spin on it.
    fn write(&self, offset: u64, from: &[u8]) -> Result<(), Fault>;

    /// Like [`Self::write`], for a peer's WRITE, which need keep no order in a region with relaxed ordering.
    fn write_for_peer(&self, offset: u64, from: &[u8]) -> Result<(), Fault> {
        self.write(offset, from)
    }

    /// Atomically replaces eight bytes with the result of `change`, and returns their old value.
    fn update(&self, offset: u64, change: &dyn Fn(u64) -> u64) -> Result<u64, Fault>;

    /// Writes a range back to the file behind it, if there is one.
    fn persist(&self, _offset: u64, _length: u64) -> Result<(), Fault> {
        Ok(())
    }

    /// Faults a range in, if it is paged.
    fn prefetch(&self, _offset: u64, _length: u64, _for_writing: bool) -> Result<(), Fault> {
        Ok(())
    }
}

/// Memory with the addresses and rights that a key gives it.
#[derive(Clone)]
pub struct Mapping {
    memory: Arc<dyn Memory>,
    /// The underlying memory, if `memory` is a wrapper that passes accesses through a ledger.
    unwatched: Option<Arc<dyn Memory>>,
    /// Where in `memory` the mapping starts.
    offset: u64,
    iova: u64,
    length: u64,
    access: Access,
}

impl Mapping {
    /// Maps all of `memory` at the addresses from `iova` on.
    #[doc(hidden)]
    pub fn new(memory: Arc<dyn Memory>, iova: u64, access: Access) -> Result<Self> {
        let (iova, length) = (if access.contains(Access::ZERO_BASED) { 0 } else { iova }, memory.size());
        let writable = access.contains(Access::LOCAL_WRITE);
        ensure!(
            writable || !access.lets_peers_write(),
            EINVAL,
            "remote write and atomic rights need LOCAL_WRITE too"
        );
        ensure!(
            iova.checked_add(length).is_some(),
            EINVAL,
            "{length} bytes from {iova:#x} pass the last address"
        );
        Ok(Self { memory, unwatched: None, offset: 0, iova, length, access })
    }

    /// Returns the address of the mapping's first byte.
    #[doc(hidden)]
    pub fn iova(&self) -> u64 {
        self.iova
    }

    /// Returns the offset in the memory of `length` bytes at `addr`, if they all lie within the mapping.
    fn locate(&self, addr: u64, length: u64) -> Option<u64> {
        let start = addr.checked_sub(self.iova)?;
        (start.checked_add(length)? <= self.length).then(|| self.offset + start)
    }
}

impl fmt::Debug for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes at {:#x} with {:?}", self.length, self.iova, self.access)
    }
}
