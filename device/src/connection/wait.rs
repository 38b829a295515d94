//! Taking completions.

use std::time::Duration;

use super::state::State;
use super::{Completion, Connection};
use crate::{Error, Result};

impl Connection {
    /// Takes the next completion if there is one, without waiting. Spinning on this has the lowest latency.
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        self.shared.with(|state| state.poll(self.handle, None))
    }

    /// Sleeps until the next completion. [`Duration::MAX`] waits for ever.
    ///
    /// # Errors
    ///
    /// `ETIMEDOUT` after `timeout`, and the work stays posted. `EINVAL` if nothing is outstanding,
    /// since then nothing can come. A request that failed is no error here: see [`Completion::status`].
    pub fn wait(&mut self, timeout: Duration) -> Result<Completion> {
        self.sleep_until(None, timeout)
    }

    /// Sleeps until request `id` has completed. Other completions stay where they are, to be taken later.
    ///
    /// # Errors
    ///
    /// The same as [`Self::wait`], and `EINVAL` if `id` is not among this handle's outstanding requests.
    pub fn wait_for(&self, id: u64, timeout: Duration) -> Result<Completion> {
        self.sleep_until(Some(id), timeout)
    }

    fn sleep_until(&self, id: Option<u64>, timeout: Duration) -> Result<Completion> {
        self.shared.block_until(timeout, |state: &mut State| state.expect(self.handle, id))?.ok_or_else(
            || {
                let reason = match id {
                    Some(id) => format!("request {id} did not complete in {timeout:?}"),
                    None => {
                        format!("no completion came in {timeout:?}, with {} outstanding", self.outstanding())
                    }
                };
                Error::new(libc::ETIMEDOUT, reason)
            },
        )
    }

    /// Awaits the next completion, on a tokio runtime with I/O enabled. It needs the feature `tokio`.
    ///
    /// It is cancel-safe: a future that is dropped, as by `select!` or `timeout`, has taken nothing.
    ///
    /// ```
    /// # tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap().block_on(async {
    /// let (mut a, mut b) = urxe::pair()?;
    /// b.recv(vec![0; 64])?;
    /// a.send("hello")?;
    /// assert_eq!(b.completion().await?.bytes()?, b"hello");
    /// # Ok::<(), urxe::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `EINVAL` if nothing is outstanding, since then nothing can come.
    #[cfg(feature = "tokio")]
    pub async fn completion(&mut self) -> Result<Completion> {
        self.shared.until(|state: &mut State| state.expect(self.handle, None)).await
    }

    /// Awaits the completion of request `id`, as [`Self::wait_for`] does. It needs the feature `tokio`.
    ///
    /// If the future is dropped, the request goes on. Its completion, with its buffer, can be awaited again,
    /// or taken in any other way.
    ///
    /// ```
    /// # tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap().block_on(async {
    /// let (mut a, mut b) = urxe::pair()?;
    /// let (first, second) = (b.recv(vec![0; 64])?, b.recv(vec![0; 64])?);
    /// a.send("one")?;
    /// a.send("two")?;
    /// assert_eq!(b.completion_of(second).await?.bytes()?, b"two");
    /// assert_eq!(b.completion_of(first).await?.bytes()?, b"one");
    /// # Ok::<(), urxe::Error>(()) }).unwrap();
    /// ```
    #[cfg(feature = "tokio")]
    pub async fn completion_of(&self, id: u64) -> Result<Completion> {
        self.shared.until(|state: &mut State| state.expect(self.handle, Some(id))).await
    }

    /// Ends the connection for all its handles, and returns the completions of this handle's outstanding
    /// requests.
    ///
    /// Requests that had finished keep their status. The rest are
    /// [`Status::Flushed`](crate::Status::Flushed), as are any posted later. A flushed request may still have
    /// reached the peer.
    ///
    /// ```
    /// let (mut a, _b) = urxe::pair()?;
    /// a.recv(vec![0; 64])?;
    /// let [flushed] = &a.drain()?[..] else { panic!("one was posted") };
    /// assert_eq!((flushed.status, flushed.buffer.len()), (urxe::Status::Flushed, 64));
    /// # Ok::<(), urxe::Error>(())
    /// ```
    pub fn drain(&mut self) -> Result<Vec<Completion>> {
        self.shared.with(|state| {
            state.end(false)?;
            // Flushing is synchronous, so every completion is already there.
            std::iter::from_fn(|| state.poll(self.handle, None).transpose()).collect()
        })
    }
}
