//! Work completions.

use crate::{Extra, Instant, Operation, Qpn};

/// How a work request ended. The values are those of libibverbs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// The request succeeded.
    #[default]
    Success = 0,
    /// The message was too long for its buffer or its transport.
    LocalLengthError = 1,
    /// The local QP could not carry out the request.
    LocalQpOperationError = 2,
    /// The request's own scatter/gather list broke a rule of keys, bounds or rights.
    LocalProtectionError = 4,
    /// The QP entered an error state before the request finished.
    Flushed = 5,
    /// A bind, registration or invalidation was refused.
    BindError = 6,
    /// The peer's response did not fit the request.
    BadResponse = 7,
    /// The message that consumed this receive broke an access rule.
    LocalAccessError = 8,
    /// The responder found the request invalid.
    RemoteInvalidRequest = 9,
    /// The responder refused the key, bounds or rights.
    RemoteAccessError = 10,
    /// The responder failed for a reason of its own.
    RemoteOperationError = 11,
    /// The peer did not answer.
    RetryExceeded = 12,
    /// The peer had no receive posted.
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
    /// A receive that was consumed by an RDMA WRITE with immediate data.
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

/// The result of one work request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The `wr_id` that the request was posted with.
    pub wr_id: u64,
    /// How the request ended.
    pub status: Status,
    /// The kind of operation.
    pub kind: CompletionKind,
    /// The message's length. A datagram's includes the 40 bytes of its GRH.
    pub byte_len: u32,
    /// The immediate data or invalidated key of a received message.
    pub extra: Extra,
    /// The QP that did the work.
    pub qpn: Qpn,
    /// The sender of a received datagram, whose buffer then starts with a GRH.
    pub source_qpn: Option<Qpn>,
    /// True if a received message came over IPv6.
    pub ipv6: bool,
    /// The LID of a received message's sender, where ports have LIDs.
    #[doc(hidden)]
    pub source_lid: u16,
    /// Whether the sender of a received message gave a LID and no GRH.
    #[doc(hidden)]
    pub is_by_lid: bool,
    /// When the request ended, in nanoseconds of the device's clock.
    pub timestamp: u64,
}

impl Completion {
    pub(crate) fn new(wr_id: u64, status: Status, kind: CompletionKind, qpn: Qpn, now: Instant) -> Self {
        Self { wr_id, status, kind, qpn, timestamp: now.as_nanos(), ..Self::default() }
    }
}
