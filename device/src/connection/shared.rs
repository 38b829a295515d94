//! What a connection's handles share, and how any number of threads and tasks wait on it.
//!
//! Whichever thread or task polls the CQ hands each completion to its handle, and then wakes all waiters. So
//! progress never depends on one particular task being polled.

use std::sync::{Arc, Condvar, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use urxe_net::ProcessLocal;

use super::Options;
use super::handshake::PeerInfo;
use super::posted::Posted;
use super::state::State;
use crate::verbs::{CompletionChannel, inherited};
use crate::{Context, Result};
use urxe_runtime::os::sync::{Mutex, MutexGuard};

pub(super) struct SharedConnection {
    /// Lock this before any of the device's locks.
    state: ProcessLocal<Mutex<State>>,
    channel: CompletionChannel,
    threads: Condvar,
    #[cfg(feature = "tokio")]
    tasks: Arc<tokio::sync::Notify>,
    pub peer: OnceLock<PeerInfo>,
    pub context: Context,
}

/// Checks a wait's condition, and returns the awaited value if it is ready.
pub(super) trait Attempt<T>: FnMut(&mut State) -> Result<Option<T>> {}

impl<T, F: FnMut(&mut State) -> Result<Option<T>>> Attempt<T> for F {}

impl SharedConnection {
    pub fn new(context: &Context, options: Options) -> Result<Arc<Self>> {
        let channel = context.create_channel()?;
        let state = State::new(Posted::new(context, &channel, &options)?, options);
        #[cfg(feature = "tokio")]
        let tasks = Arc::new(tokio::sync::Notify::new());
        #[cfg(feature = "tokio")]
        channel.wake_directly(tasks.clone());
        Ok(Arc::new(Self {
            state: ProcessLocal::new(Mutex::new(state)),
            channel,
            threads: Condvar::new(),
            #[cfg(feature = "tokio")]
            tasks,
            peer: OnceLock::new(),
            context: context.clone(),
        }))
    }

    /// Locks the state without waking waiters.
    pub fn lock(&self) -> Result<MutexGuard<'_, State>> {
        self.state.get().map(Mutex::lock).ok_or_else(inherited)
    }

    pub fn with<T>(&self, work: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let mut state = self.lock()?;
        let outcome = work(&mut state);
        self.unlock(state);
        outcome
    }

    /// Unlocks the state, and wakes all waiters if needed. Task wakers run the program's code, so they are
    /// called after the unlock.
    fn unlock(&self, mut state: MutexGuard<'_, State>) {
        if !std::mem::take(&mut state.must_wake_waiters) {
            return;
        }
        if state.is_channel_taken {
            self.channel.interrupt();
        }
        if state.sleeping_threads > 0 {
            self.threads.notify_all();
        }
        drop(state);
        #[cfg(feature = "tokio")]
        self.tasks.notify_waiters();
    }

    /// Runs `attempt`. If that returns `None`, the channel becomes readable at the next completion.
    fn attempt_or_arm<T>(&self, state: &mut State, attempt: &mut impl Attempt<T>) -> Result<Option<T>> {
        let outcome = attempt(state)?;
        if outcome.is_some() || state.is_channel_taken {
            return Ok(outcome);
        }
        self.channel.clear()?;
        state.posted.arm()?;
        // A completion that arrived before the CQ was armed raises no event, so check again.
        attempt(state)
    }

    /// Sleeps until `attempt` succeeds. Returns `None` after `timeout`.
    pub fn block_until<T>(&self, timeout: Duration, mut attempt: impl Attempt<T>) -> Result<Option<T>> {
        let (start, mut state) = (Instant::now(), self.lock()?);
        loop {
            let outcome = self.attempt_or_arm(&mut state, &mut attempt);
            let left = timeout.saturating_sub(start.elapsed());
            if left.is_zero() || !matches!(outcome, Ok(None)) {
                self.unlock(state);
                return outcome;
            }
            if state.must_wake_waiters {
                self.unlock(state);
                state = self.lock()?;
            } else if state.is_channel_taken {
                state.sleeping_threads += 1;
                state = self.threads.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0;
                state.sleeping_threads -= 1;
            } else {
                state.is_channel_taken = true;
                drop(state);
                let slept = self.channel.wait(left);
                state = self.lock()?;
                // Wake the others: if this thread now returns, one of them must arm the CQ and wait on the
                // channel.
                (state.is_channel_taken, state.must_wake_waiters) = (false, true);
                if let Err(error) = slept {
                    self.unlock(state);
                    return Err(error);
                }
            }
        }
    }

    /// Awaits the success of `attempt`. Dropping the future loses nothing.
    #[cfg(feature = "tokio")]
    pub async fn until<T>(&self, mut attempt: impl Attempt<T>) -> Result<T> {
        use std::future::{pending, poll_fn};
        use std::task::Poll;

        // A busy connection must not starve the runtime's other tasks.
        tokio::task::coop::consume_budget().await;
        if let Some(outcome) = self.with(&mut attempt)? {
            return Ok(outcome);
        }
        let channel = self.lock()?.reactors.register(&self.channel)?;
        let mut readiness: Option<tokio::io::unix::AsyncFdReadyGuard<'_, _>> = None;
        loop {
            let mut news = std::pin::pin!(self.tasks.notified());
            let (outcome, is_channel_taken) =
                self.with(|state| Ok((self.attempt_or_arm(state, &mut attempt)?, state.is_channel_taken)))?;
            if let Some(outcome) = outcome {
                return Ok(outcome);
            }
            // Clear readiness only after a failed attempt. A successful one may leave other completions in
            // the CQ.
            if let Some(readiness) = &mut readiness {
                readiness.clear_ready();
            }
            let mut readable = std::pin::pin!(async {
                if is_channel_taken { pending().await } else { channel.readable().await }
            });
            let woken = poll_fn(|task| match readable.as_mut().poll(task) {
                Poll::Pending => news.as_mut().poll(task).map(|()| None),
                ready => ready.map(Some),
            });
            readiness = woken
                .await
                .transpose()
                .map_err(|error| urxe_runtime::os::os_error("wait on a connection", error))?;
        }
    }
}
