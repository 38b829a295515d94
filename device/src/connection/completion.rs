//! The two ways in which a posted buffer is returned: [`Completion`] and [`Refused`].

use std::fmt;
use std::io::{self, ErrorKind};

use crate::verbs::{self, Extra};
use crate::{CompletionKind, Error, Result, Status};

/// The result of one request, with the buffer that was posted.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The id that posting returned. A connection numbers its requests from zero.
    pub id: u64,
    /// The kind of operation.
    pub kind: CompletionKind,
    /// The request's status. After one failure, the connection's other requests are [`Status::Flushed`].
    pub status: Status,
    /// True if the request failed because the peer disconnected, died or stopped answering.
    pub disconnected: bool,
    /// The message's length, if the request succeeded.
    pub len: usize,
    /// The immediate data that a received message brought.
    pub immediate: Option<u32>,
    /// The posted buffer. Its length is unchanged, so it is ready to be posted again.
    pub buffer: Vec<u8>,
}

/// A request that was not posted, with the buffer that it was given.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refused {
    /// The reason. If the queue was full, its kind is `WouldBlock` and its `errno` `ENOMEM`:
    /// take a completion and post again.
    pub error: Error,
    /// The buffer, untouched.
    pub buffer: Vec<u8>,
}

impl Completion {
    pub(super) fn new(completion: &verbs::Completion, buffer: Vec<u8>, is_peer_gone: bool) -> Self {
        let verbs::Completion { wr_id: id, kind, status, byte_len, extra, .. } = *completion;
        let immediate = if let Extra::Immediate(data) = extra { Some(data) } else { None };
        let disconnected = is_peer_gone && matches!(status, Status::Flushed | Status::RetryExceeded);
        Self { id, kind, status, disconnected, len: byte_len as usize, immediate, buffer }
    }

    /// The part of the buffer that was sent, written, read or received, or an error if the request failed.
    ///
    /// The slice is empty for a receive consumed by a write with immediate data, whose bytes went to a
    /// region.
    ///
    /// # Errors
    ///
    /// The `errno` is always `EIO`, and [`Error::kind`] tells the cause:
    ///
    /// | Kind | Cause |
    /// |---|---|
    /// | `ConnectionReset` | The peer has gone |
    /// | `TimedOut` | The peer did not answer this request, or had no receive for it |
    /// | `ConnectionAborted` | The connection had failed, or was drained |
    /// | `PermissionDenied` | A key, its bounds or its rights |
    /// | `InvalidData` | The message was too long for its receive, or malformed |
    pub fn bytes(&self) -> Result<&[u8]> {
        if self.status != Status::Success {
            return Err(self.failure());
        }
        let len = if self.kind == CompletionKind::ReceiveWrite { 0 } else { self.len };
        Ok(self.buffer.get(..len).unwrap_or(&self.buffer))
    }

    fn failure(&self) -> Error {
        let Self { id, kind, status, disconnected, .. } = self;
        let (cause, meaning) = match status {
            Status::Flushed if *disconnected => (ErrorKind::ConnectionReset, ": the peer has gone"),
            Status::Flushed => (ErrorKind::ConnectionAborted, ": the connection had failed or been drained"),
            Status::RetryExceeded => (ErrorKind::TimedOut, ": the peer did not answer"),
            Status::RnrRetryExceeded => (ErrorKind::TimedOut, ": the peer posted no receive"),
            Status::RemoteAccessError | Status::LocalAccessError => {
                (ErrorKind::PermissionDenied, ": the region's key, bounds or rights do not allow it")
            }
            Status::LocalLengthError => (ErrorKind::InvalidData, ": the message is longer than the buffer"),
            Status::RemoteInvalidRequest | Status::BadResponse => (ErrorKind::InvalidData, ""),
            _ => (ErrorKind::Other, ""),
        };
        Error::new(libc::EIO, format!("request {id} ({kind:?}) ended with {status:?}{meaning}"))
            .with_kind(cause)
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("id", &self.id)
            .field("kind", &self.kind)
            .field("status", &self.status)
            .field("disconnected", &self.disconnected)
            .field("len", &self.len)
            .field("immediate", &self.immediate)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refused").field("error", &self.error).finish_non_exhaustive()
    }
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for Refused {}

impl From<Refused> for Error {
    fn from(refused: Refused) -> Self {
        refused.error
    }
}

impl From<Refused> for io::Error {
    fn from(refused: Refused) -> Self {
        refused.error.into()
    }
}
