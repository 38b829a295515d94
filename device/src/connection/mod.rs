//! A reliable connection that owns what is posted to it.

mod completion;
mod endpoint;
mod posted;
mod setup;
mod wait;

use std::fmt;

pub use completion::{Completion, Refused};
pub use endpoint::Endpoint;
use posted::Posted;
pub use setup::{Options, pair};

use crate::verbs::{CompletionChannel, Context, Extra, MemoryRegion, Operation};
use crate::{Access, Buffer, Error, RemoteAddress, Result};

/// One end of a reliable connection: an RC queue pair with a CQ and a protection domain of its own.
///
/// Posting moves a `Vec<u8>` into the queue, without a copy, and gives the request's id. The vector
/// comes back exactly once: in the request's [`Completion`], whatever its status, or in [`Refused`].
/// Sends, writes and reads complete in the order in which they were posted, and so do receives.
///
/// Dropping a connection discards the work that is still posted. [`Self::drain`] hands it back.
pub struct Connection {
    posted: Posted,
    channel: CompletionChannel,
    endpoint: Endpoint,
    gid_index: u8,
    /// Until it is connected or drained.
    is_new: bool,
}

/// A [`Buffer`] that the peer may reach, until this is dropped.
pub struct Region(MemoryRegion);

impl Connection {
    /// Posts a buffer for the peer's next message, which may be as long as the buffer's `len`.
    pub fn recv(&mut self, buffer: Vec<u8>) -> Result<u64, Refused> {
        self.posted.post(None, buffer)
    }

    /// Sends `bytes` into the peer's next receive. If it has none, the send waits for one.
    pub fn send(&mut self, bytes: impl Into<Vec<u8>>) -> Result<u64, Refused> {
        self.post(Operation::Send(Extra::None), bytes)
    }

    /// Writes `bytes` to a [`Region`] of the peer's, whose program takes no part.
    pub fn write(&mut self, to: RemoteAddress, bytes: impl Into<Vec<u8>>) -> Result<u64, Refused> {
        self.post(Operation::Write(to, None), bytes)
    }

    /// Fills `buffer`, to its `len`, from a [`Region`] of the peer's, whose program takes no part.
    pub fn read(&mut self, from: RemoteAddress, buffer: Vec<u8>) -> Result<u64, Refused> {
        self.post(Operation::Read(from), buffer)
    }

    /// Posts any operation, such as one with immediate data or an atomic.
    ///
    /// ```
    /// use urxe::verbs::{Atomic, Operation};
    /// use urxe::{Access, Buffer};
    /// # let timeout = std::time::Duration::from_secs(30);
    ///
    /// let (mut a, b) = urxe::pair()?;
    /// let counter = b.expose(&Buffer::new(8)?, Access::REMOTE_ATOMIC)?;
    /// for before in [0u64, 5, 10] {
    ///     a.post(Operation::Atomic(counter.at(0), Atomic::FetchAdd(5)), [0; 8])?;
    ///     assert_eq!(a.wait(timeout)?.bytes()?, before.to_ne_bytes());
    /// }
    /// # Ok::<(), urxe::Error>(())
    /// ```
    pub fn post(&mut self, operation: Operation, buffer: impl Into<Vec<u8>>) -> Result<u64, Refused> {
        let buffer = buffer.into();
        if self.is_new {
            let error = Error::new(libc::ENOTCONN, "this end has no peer yet; call connect first");
            return Err(Refused { error, buffer });
        }
        self.posted.post(Some(operation), buffer)
    }

    /// Opens `buffer` to this connection's peer, with the remote rights in `access`.
    ///
    /// ```
    /// use urxe::{Access, Buffer};
    /// # let timeout = std::time::Duration::from_secs(30);
    ///
    /// let (mut a, b) = urxe::pair()?;
    /// let memory = Buffer::new(4096)?;
    /// let region = b.expose(&memory, Access::REMOTE_WRITE)?;
    ///
    /// a.write(region.at(100), "hello")?;
    /// a.wait(timeout)?.bytes()?;
    ///
    /// let mut seen = [0; 5];
    /// memory.read(100, &mut seen)?;
    /// assert_eq!(&seen, b"hello");
    /// # Ok::<(), urxe::Error>(())
    /// ```
    pub fn expose(&self, buffer: &Buffer, access: Access) -> Result<Region> {
        self.posted.expose(buffer, access | Access::LOCAL_WRITE | Access::ZERO_BASED)
    }

    /// How many requests have been posted whose completions have not been taken.
    pub fn outstanding(&self) -> usize {
        self.posted.len()
    }

    /// Changes the CQ's capacity, at any time. It cannot shrink below the completions that it holds.
    pub fn resize_cq(&self, entries: u32) -> Result<()> {
        self.posted.resize_cq(entries)
    }

    /// The device that it is on.
    pub fn context(&self) -> &Context {
        self.posted.context()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("endpoint", &self.endpoint)
            .field("outstanding", &self.outstanding())
            .finish_non_exhaustive()
    }
}

impl Region {
    /// The place `offset` bytes into the buffer: plain data, for the peer's reads and writes.
    pub fn at(&self, offset: u64) -> RemoteAddress {
        self.0.remote(offset)
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Region").field(&self.0.rkey()).finish()
    }
}
