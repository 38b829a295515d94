//! Work requests.

use std::sync::Arc;

use crate::memory::{Access, Mapping};
use crate::{Lkey, Qpn, Rkey, Route};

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

/// What a message brings the receiver beside its data.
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

/// An atomic operation on eight aligned bytes, which gives their old value.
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
    /// The value that this operation leaves where it finds `old`.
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
    /// They must be visible to every observer.
    pub global: bool,
    /// They must have reached the file behind the memory.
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

/// What a send work request does.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Operation {
    /// Sends the payload into the peer's next receive.
    Send(Extra),
    /// Writes the payload to the peer's memory. With immediate data it takes a receive too.
    Write(RemoteAddress, Option<u32>),
    /// Reads the peer's memory into the payload's entries.
    Read(RemoteAddress),
    /// Changes eight bytes of the peer's and puts their old value in the payload's entries.
    Atomic(RemoteAddress, Atomic),
    /// Writes eight aligned bytes at once.
    AtomicWrite(RemoteAddress, [u8; 8]),
    /// Waits until earlier writes to the peer's memory have landed.
    Flush(RemoteAddress, Flush),
    /// Binds a memory window.
    Bind(Bind),
    /// Gives a fast-registration region its memory, under a key whose low eight bits may be new.
    Register(Rkey, Arc<Mapping>),
    /// Invalidates a type 2 window or a fast-registration region.
    LocalInvalidate(Rkey),
}

impl Operation {
    /// Whether it sends nothing.
    pub(crate) fn is_local(&self) -> bool {
        matches!(self, Self::Bind(_) | Self::Register(..) | Self::LocalInvalidate(_))
    }

    pub(crate) fn takes_receive(&self) -> bool {
        matches!(self, Self::Send(_) | Self::Write(_, Some(_)))
    }

    /// Whether only a response of its own completes it, as opposed to any later ACK.
    pub(crate) fn wants_response(&self) -> bool {
        matches!(self, Self::Read(_) | Self::Atomic(..) | Self::AtomicWrite(..) | Self::Flush(..))
    }
}

bitflags::bitflags! {
    /// Options of a send work request. The values are those of libibverbs.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SendFlags: u32 {
        /// Wait for earlier reads and atomics. A local invalidation waits for everything.
        const FENCE = 1;
        /// Give a completion on success too.
        const SIGNALED = 2;
        /// Wake a receiver that waits for solicited completions only.
        const SOLICITED = 4;
    }
}

/// Where a send work request's bytes are.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Payload<'a> {
    /// In registered memory, which is used until the request completes.
    Sges(&'a [Sge]),
    /// Here: they are copied when the request is posted.
    Inline(&'a [u8]),
}

/// The receiver of a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination {
    pub(crate) route: Route,
    pub(crate) qpn: Qpn,
    pub(crate) qkey: u32,
}

impl Destination {
    #[doc(hidden)]
    pub fn new(route: Route, qpn: Qpn, qkey: u32) -> Self {
        Self { route, qpn, qkey }
    }
}

/// Whom a send work request is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// The peer of an RC or UC QP.
    #[default]
    Peer,
    /// The SRQ with this number, behind the peer of an XRC QP.
    Srq(u32),
    /// A UD QP or a multicast group.
    Datagram(Destination),
}

/// A work request for a send queue.
#[derive(Clone, Debug)]
pub struct SendWr<'a> {
    /// Comes back in the completion.
    pub wr_id: u64,
    /// What to do.
    pub operation: Operation,
    /// The local bytes.
    pub payload: Payload<'a>,
    /// Options.
    pub flags: SendFlags,
    /// The receiver.
    pub target: Target,
}

impl<'a> SendWr<'a> {
    /// A signaled request for a connected QP.
    pub fn new(wr_id: u64, operation: Operation, sges: &'a [Sge]) -> Self {
        Self {
            wr_id,
            operation,
            payload: Payload::Sges(sges),
            flags: SendFlags::SIGNALED,
            target: Target::Peer,
        }
    }
}

/// A work request for a receive queue.
#[derive(Clone, Copy, Debug)]
pub struct RecvWr<'a> {
    /// Comes back in the completion.
    pub wr_id: u64,
    /// Where the message goes.
    pub sges: &'a [Sge],
}
