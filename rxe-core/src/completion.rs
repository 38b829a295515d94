//! Work completions.

use crate::{Extra, Instant, Operation, Qpn};

/// How a work request ended. The values are those of libibverbs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// It did what it asked.
    #[default]
    Success = 0,
    /// The message was too long for its buffer or its transport.
    LocalLengthError = 1,
    /// The QP could not carry it out.
    LocalQpOperationError = 2,
    /// Its own scatter/gather list broke a rule of keys, bounds or rights.
    LocalProtectionError = 4,
    /// Its QP failed first.
    Flushed = 5,
    /// A bind, registration or invalidation was refused.
    BindError = 6,
    /// The peer's response did not fit the request.
    BadResponse = 7,
    /// The message that took this receive broke an access rule.
    LocalAccessError = 8,
    /// The responder found the request invalid.
    RemoteInvalidRequest = 9,
    /// The responder refused the key, bounds or rights.
    RemoteAccessError = 10,
    /// The responder failed for a reason of its own.
    RemoteOperationError = 11,
    /// The peer did not answer.
    RetryExceeded = 12,
    /// The peer had no receive.
    RnrRetryExceeded = 13,
}

/// What kind of work request completed. The values are those of libibverbs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum CompletionKind {
    #[default]
    Send = 0,
    Write = 1,
    Read = 2,
    CompareSwap = 3,
    FetchAdd = 4,
    Bind = 5,
    LocalInvalidate = 6,
    Flush = 8,
    AtomicWrite = 9,
    /// A fast registration, which libibverbs lacks.
    Register = 64,
    Receive = 128,
    /// A receive that an RDMA WRITE with immediate data took.
    ReceiveWrite = 129,
}

impl From<&Operation> for CompletionKind {
    fn from(operation: &Operation) -> Self {
        match operation {
            Operation::Send(_) => Self::Send,
            Operation::Write(..) => Self::Write,
            Operation::Read(_) => Self::Read,
            Operation::Atomic(_, crate::Atomic::CompareSwap { .. }) => Self::CompareSwap,
            Operation::Atomic(_, crate::Atomic::FetchAdd(_)) => Self::FetchAdd,
            Operation::AtomicWrite(..) => Self::AtomicWrite,
            Operation::Flush(..) => Self::Flush,
            Operation::Bind(_) => Self::Bind,
            Operation::Register(..) => Self::Register,
            Operation::LocalInvalidate(_) => Self::LocalInvalidate,
        }
    }
}

/// The end of one work request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The request's own.
    pub wr_id: u64,
    /// How it ended.
    pub status: Status,
    /// What it was.
    pub kind: CompletionKind,
    /// The message's length. A datagram's includes the 40 bytes of its GRH.
    pub byte_len: u32,
    /// What a received message brought beside its data.
    pub extra: Extra,
    /// The QP that did the work.
    pub qpn: Qpn,
    /// The sender of a received datagram, whose buffer then starts with a GRH.
    pub source_qpn: Option<Qpn>,
    /// Whether a received message came over IPv6.
    pub ipv6: bool,
    /// The LID of a received message's sender, where ports have LIDs.
    #[doc(hidden)]
    pub source_lid: u16,
    /// Whether the sender of a received message gave a LID and no GRH.
    #[doc(hidden)]
    pub is_by_lid: bool,
    /// When it ended, in nanoseconds of the device's clock.
    pub timestamp: u64,
}

impl Completion {
    pub(crate) fn new(wr_id: u64, status: Status, kind: CompletionKind, qpn: Qpn, now: Instant) -> Self {
        Self { wr_id, status, kind, qpn, timestamp: now.as_nanos(), ..Self::default() }
    }
}
