//! What work requests, packets and keys have in common.

use crate::{Lkey, Rkey};

bitflags::bitflags! {
    /// Rights to a region or window, or through a QP. The values are those of libibverbs.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u32 {
        /// Receives, reads and atomics may land here. Local reading is always allowed.
        const LOCAL_WRITE = 1;
        /// Peers may write.
        const REMOTE_WRITE = 1 << 1;
        /// Peers may read.
        const REMOTE_READ = 1 << 2;
        /// Peers may do atomics.
        const REMOTE_ATOMIC = 1 << 3;
        /// Windows may be bound to the region.
        const MW_BIND = 1 << 4;
        /// The first byte's address is zero.
        const ZERO_BASED = 1 << 5;
        /// The memory need not be mapped until it is used, and may be unmapped at any time.
        const ON_DEMAND = 1 << 6;
        /// Peers may flush for global visibility.
        const FLUSH_GLOBAL = 1 << 8;
        /// Peers may flush for persistence.
        const FLUSH_PERSISTENT = 1 << 9;
    }
}

impl Access {
    /// Returns true if these rights let a peer change the memory.
    pub(crate) fn lets_peers_write(self) -> bool {
        self.intersects(Self::REMOTE_WRITE | Self::REMOTE_ATOMIC)
    }
}

/// A scatter/gather entry: a range of a memory region. It is laid out as `ibv_sge` is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Sge {
    /// The first byte's address, as the region was registered.
    pub addr: u64,
    /// The number of bytes.
    pub length: u32,
    /// The region's key.
    pub lkey: Lkey,
}

impl Lkey {
    pub(crate) fn is_used_by(self, sges: &[Sge]) -> bool {
        sges.iter().any(|sge| sge.lkey == self && sge.length > 0)
    }
}

pub(crate) fn total_length(sges: &[Sge]) -> u64 {
    sges.iter().map(|sge| u64::from(sge.length)).sum()
}

/// A place in the peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteAddress {
    /// The address, as the peer registered it.
    pub addr: u64,
    /// The key of the peer's region or window.
    pub rkey: Rkey,
}

/// What a message carries besides its data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Extra {
    /// Nothing.
    #[default]
    None,
    /// Immediate data, in host byte order.
    Immediate(u32),
    /// A key of the receiver's, which the message invalidates.
    Invalidate(Rkey),
}

/// An atomic operation on eight aligned bytes, which returns their old value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic {
    /// Stores a value if the old one is as expected.
    CompareSwap {
        /// The expected value.
        compare: u64,
        /// The value to store.
        swap: u64,
    },
    /// Adds, wrapping.
    FetchAdd(u64),
}

impl Atomic {
    /// Returns the value that this operation stores in place of `old`.
    #[doc(hidden)]
    pub fn apply(self, old: u64) -> u64 {
        match self {
            Self::CompareSwap { compare, swap } if old == compare => swap,
            Self::CompareSwap { .. } => old,
            Self::FetchAdd(addend) => old.wrapping_add(addend),
        }
    }
}

/// What a FLUSH asks of the earlier writes to a range.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flush {
    /// The range's length.
    pub length: u32,
    /// The writes must be visible to every observer.
    pub global: bool,
    /// The writes must have reached the file behind the memory.
    pub persistent: bool,
    /// Flush the whole region instead of the range.
    pub whole_region: bool,
}

/// The two kinds of memory window. The values are InfiniBand's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowType {
    /// Open to every QP of its PD, and unbound by a bind of length zero.
    One = 1,
    /// Open to the QP that bound it, and unbound by an invalidation.
    Two = 2,
}

/// Binds a memory window to part of a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bind {
    /// The window's key from then on. Only its low eight bits may differ from the present one.
    pub rkey: Rkey,
    /// The region.
    pub region: Lkey,
    /// The address of the window's first byte in the region.
    pub addr: u64,
    /// The window's length.
    pub length: u64,
    /// What peers may do through the window.
    pub access: Access,
}
