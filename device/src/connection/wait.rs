//! Taking completions.

use std::time::{Duration, Instant};

use rxe_core::ensure;

use super::{Completion, Connection};
use crate::Result;
use crate::verbs::{QpChange, QpState};

impl Connection {
    /// Takes the next completion if there is one. It never waits, and spinning on it is the fastest way.
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        self.posted.poll()
    }

    /// Sleeps until the next completion. [`Duration::MAX`] waits for ever.
    ///
    /// # Errors
    ///
    /// `ETIMEDOUT` after `timeout`, and the work stays posted. `EINVAL` if nothing is outstanding,
    /// since then nothing can come. A request that failed is no error here: see [`Completion::status`].
    pub fn wait(&mut self, timeout: Duration) -> Result<Completion> {
        let start = Instant::now();
        loop {
            if let Some(completion) = self.poll_or_arm()? {
                return Ok(completion);
            }
            let (left, count) = (timeout.saturating_sub(start.elapsed()), self.outstanding());
            ensure!(
                !left.is_zero(),
                ETIMEDOUT,
                "no completion came in {timeout:?}, with {count} outstanding"
            );
            self.channel.wait(left)?;
        }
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
        // A busy connection must not starve the runtime's other tasks.
        tokio::task::coop::consume_budget().await;
        loop {
            if let Some(completion) = self.poll_or_arm()? {
                return Ok(completion);
            }
            readable(&self.channel)
                .await
                .map_err(|error| crate::engine::os_error("wait for a completion", error))?;
        }
    }

    /// Ends the connection, and gives the completion of every outstanding request.
    ///
    /// What had finished keeps its status, and the rest is [`Status::Flushed`](crate::Status::Flushed),
    /// as is whatever is posted later. A flushed request may still have reached the peer.
    ///
    /// ```
    /// let (mut a, _b) = urxe::pair()?;
    /// a.recv(vec![0; 64])?;
    /// let [flushed] = &a.drain()?[..] else { panic!("one was posted") };
    /// assert_eq!((flushed.status, flushed.buffer.len()), (urxe::Status::Flushed, 64));
    /// # Ok::<(), urxe::Error>(())
    /// ```
    pub fn drain(&mut self) -> Result<Vec<Completion>> {
        self.posted.modify(QpChange::to(QpState::Error))?;
        self.is_new = false;
        // The flush is over by now, so there is nothing to wait for.
        (0..self.outstanding()).map(|_| self.wait(Duration::ZERO)).collect()
    }

    /// If this gives nothing, the channel becomes readable with the next completion.
    fn poll_or_arm(&mut self) -> Result<Option<Completion>> {
        ensure!(
            self.outstanding() > 0,
            EINVAL,
            "nothing is outstanding, so nothing can complete; post first"
        );
        if let Some(completion) = self.poll()? {
            return Ok(Some(completion));
        }
        self.channel.clear();
        self.posted.arm()?;
        // What came before the CQ was armed raises no event.
        self.poll()
    }
}

/// The channel is registered for this one sleep, so a connection is tied to no runtime.
#[cfg(feature = "tokio")]
#[allow(unsafe_code)]
async fn readable(channel: &impl std::os::fd::AsFd) -> std::io::Result<()> {
    use tokio::io::{Interest, unix::AsyncFd};

    // SAFETY: a borrowed descriptor stays open and the same for as long as it is held.
    let channel = unsafe { AsyncFd::register_with_interest(channel.as_fd(), Interest::READABLE) }?;
    channel.readable().await.map(drop)
}
