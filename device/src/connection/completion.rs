//! The two ways in which a buffer comes back.

use std::{fmt, io};

use crate::verbs::{self, Extra};
use crate::{CompletionKind, Error, Result, Status};

/// The end of one request, with the buffer that it was given.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// What posting it returned. A connection numbers its requests from zero.
    pub id: u64,
    /// What it was.
    pub kind: CompletionKind,
    /// How it ended. After one failure, the connection's other requests are [`Status::Flushed`].
    pub status: Status,
    /// The message's length, if it succeeded.
    pub len: usize,
    /// The immediate data that a received message brought.
    pub immediate: Option<u32>,
    /// The buffer, as long as when it was posted, and so ready to be posted again.
    pub buffer: Vec<u8>,
}

/// A request that was not posted, with the buffer that it was given.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refused {
    /// The reason. Its `errno` is `ENOMEM` if the queue was full: take a completion and post again.
    pub error: Error,
    /// The buffer, untouched.
    pub buffer: Vec<u8>,
}

impl Completion {
    pub(super) fn new(completion: &verbs::Completion, buffer: Vec<u8>) -> Self {
        let verbs::Completion { wr_id: id, kind, status, byte_len, extra, .. } = *completion;
        let immediate = if let Extra::Immediate(data) = extra { Some(data) } else { None };
        Self { id, kind, status, len: byte_len as usize, immediate, buffer }
    }

    /// The part of the buffer that was sent, written, read or received, or an error if the request failed.
    ///
    /// It is empty for a receive that a write with immediate data took, as those bytes went to a region.
    pub fn bytes(&self) -> Result<&[u8]> {
        let Self { id, kind, status, .. } = self;
        rxe_core::ensure!(*status == Status::Success, EIO, "request {id} ({kind:?}) ended with {status:?}");
        let len = if *kind == CompletionKind::ReceiveWrite { 0 } else { self.len };
        Ok(self.buffer.get(..len).unwrap_or(&self.buffer))
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("id", &self.id)
            .field("kind", &self.kind)
            .field("status", &self.status)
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
