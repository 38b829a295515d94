//! A reliable connection that owns what is posted to it.

mod completion;
mod endpoint;
mod handles;
mod handshake;
mod listener;
mod monitor;
mod options;
mod posted;
#[cfg(feature = "tokio")]
mod reactor;
mod setup;
mod shared;
mod state;
mod wait;

use std::fmt;
use std::sync::Arc;

pub use completion::{Completion, Refused};
pub use endpoint::Endpoint;
use handles::Handle;
pub use handshake::ConnectError;
pub use listener::{Listener, Request};
pub use options::Options;
pub use setup::pair;
use shared::SharedConnection;

use crate::verbs::{Context, Extra, MemoryRegion, Operation};
use crate::{Access, Buffer, RemoteAddress, Result};

/// One end of a reliable connection: an RC queue pair with a CQ and a protection domain of its own.
///
/// Posting moves a `Vec<u8>` into the queue, without a copy, and returns the request's id. The vector comes
/// back exactly once: in the request's [`Completion`], whatever its status, or in [`Refused`]. Sends, writes
/// and reads complete in the order in which they were posted, and so do receives.
///
/// # Sharing
///
/// A clone is another handle to the same end, for another thread or task. Each handle gets the completions
/// of the requests that were posted through it. When one is dropped, its requests go on, and the oldest
/// handle that is left gets their completions.
///
/// Dropping the last handle disconnects, and discards the work that is still posted. [`Self::drain`] hands
/// that back.
pub struct Connection {
    shared: Arc<SharedConnection>,
    handle: Handle,
    endpoint: Endpoint,
    gid_index: u8,
}

/// A [`Buffer`] that the peer may access until this value is dropped.
pub struct Region(MemoryRegion);

impl Connection {
    /// Posts a buffer for the peer's next message, which may be as long as the buffer's `len`.
    pub fn recv(&mut self, buffer: Vec<u8>) -> Result<u64, Refused> {
        self.submit(None, buffer)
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
        self.submit(Some(operation), buffer.into())
    }

    fn submit(&self, operation: Option<Operation>, buffer: Vec<u8>) -> Result<u64, Refused> {
        match self.shared.lock() {
            Ok(mut state) => state.post(self.handle, operation, buffer),
            Err(error) => Err(Refused { error, buffer }),
        }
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
        self.shared.lock()?.posted.expose(buffer, access | Access::LOCAL_WRITE | Access::ZERO_BASED)
    }

    /// Returns how many requests were posted through this handle and have not had their completions taken.
    pub fn outstanding(&self) -> usize {
        self.shared.lock().map_or(0, |state| state.handles.outstanding(self.handle))
    }

    /// Changes the CQ's capacity, at any time. It cannot shrink below the completions that it holds.
    pub fn resize_cq(&self, entries: u32) -> Result<()> {
        self.shared.lock()?.posted.resize_cq(entries)
    }

    /// Returns the device that the connection is on.
    pub fn context(&self) -> &Context {
        &self.shared.context
    }
}

impl Clone for Connection {
    fn clone(&self) -> Self {
        let handle = self.shared.lock().map_or(self.handle, |mut state| state.handles.add());
        Self { shared: self.shared.clone(), handle, ..*self }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let _ = self.shared.with(|state| {
            state.must_wake_waiters |= state.handles.remove(self.handle);
            Ok(())
        });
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
    /// Returns the remote address of byte `offset` in the buffer. Send it to the peer for its reads and
    /// writes.
    pub fn at(&self, offset: u64) -> RemoteAddress {
        self.0.remote(offset)
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Region").field(&self.0.rkey()).finish()
    }
}
