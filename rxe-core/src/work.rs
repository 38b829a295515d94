//! Work requests.

use std::sync::Arc;

use crate::{Atomic, Bind, Extra, Flush, Mapping, Qpn, RemoteAddress, Rkey, Route, Sge};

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
    /// Returns true if the operation sends no packet.
    pub(crate) fn is_local(&self) -> bool {
        matches!(self, Self::Bind(_) | Self::Register(..) | Self::LocalInvalidate(_))
    }

    pub(crate) fn takes_receive(&self) -> bool {
        matches!(self, Self::Send(_) | Self::Write(_, Some(_)))
    }

    /// Returns true if only the operation's own response completes it, and not a later ACK.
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
        /// Generate a completion on success too.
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
    /// In this slice, which is copied when the request is posted.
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
