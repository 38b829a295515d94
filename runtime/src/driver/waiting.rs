//! Waiting for completion events.
//!
//! A thread that blocks on a channel, or in `epoll_wait`, serves the sockets itself. That saves a wake-up for
//! each message, and keeps the QPs in one CPU's cache.
//!
//! A wait alternates between steps, which take locks, and sleeps, which hold none. A signal handler or
//! `pthread_cancel` may jump out of any sleep, so the frames around a sleep must have nothing to drop.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::channel::Deferral;
use super::{CompletionChannel, Engine};
use crate::os::{BlockedSignals, Doorbell, Interrupted, sleep_until_readable};
use crate::policy::{Role, WaitKind, WaitStep};

/// How a step of a wait has ended.
#[derive(Clone, Copy, Debug)]
pub enum Served {
    /// The awaited event may have arrived.
    Ready,
    /// The thread should sleep on `sockets` as well as its own descriptor, and then serve again.
    Sleep { sockets: RawFd, timeout: Duration },
    /// The background thread serves from now on.
    Over,
}

/// Runs one step of a wait inside the caller's usual guards for a verb. Fails if the device is gone.
pub trait Enter: Copy {
    fn enter<T: Copy>(self, step: impl FnOnce(&Arc<Engine>) -> T) -> Result<T, Errno>;
}

impl Engine {
    /// Called before this thread sleeps until an event. Returns true if it should [`Self::serve`] meanwhile.
    pub(super) fn begin_wait(&self, kind: WaitKind) -> bool {
        let now = self.now();
        if self.callers.with_own(|caller| caller.begin_wait(kind, now)) {
            self.renew_lease(Role::Waiter, now);
        }
        let serves = self.callers.own_role() == Some(Role::Waiter);
        if !serves {
            self.release_lease();
        }
        serves
    }

    /// Does rounds until `is_ready` returns true or the thread should sleep. The doorbell of `own` is not
    /// rung, so the caller must take its events or ring it.
    pub(super) fn serve(
        &self,
        own: Option<&CompletionChannel>,
        mut is_ready: impl FnMut() -> bool,
    ) -> Served {
        loop {
            let (deferral, now) = (Deferral::begin(), self.now());
            // Send held posts first, so that the peer can work on them while this thread reads.
            self.adapter.progress(now);
            let outcome = self.round(self.callers.with_own(|caller| caller.round_in_wait(now)), None);
            let now = outcome.ended_at;
            self.callers.with_own(|caller| caller.note_look(outcome.has_received, now));
            deferral.end_but_for(own);
            if is_ready() {
                self.wake_if_due();
                return Served::Ready;
            }
            let (role, deadline, is_held_up) =
                (self.callers.own_role(), self.adapter.deadline(), self.is_held_up(now));
            match self.callers.with_own(|caller| caller.next_in_wait(role, deadline, is_held_up, now)) {
                WaitStep::Spin => {}
                WaitStep::YieldAndSpin => std::thread::yield_now(),
                WaitStep::Sleep(until) => {
                    self.wake_if_due();
                    return Served::Sleep {
                        sockets: self.port.readiness().as_raw_fd(),
                        timeout: until - now,
                    };
                }
                WaitStep::Stop => {
                    self.release_lease();
                    self.wake_if_due();
                    return Served::Over;
                }
            }
        }
    }
}

impl From<Interrupted> for Errno {
    fn from(Interrupted: Interrupted) -> Self {
        Self::INTR
    }
}

impl CompletionChannel {
    /// Returns the next tag for which `accept` returns true. Blocking and signals behave as for a `read` of
    /// the descriptor.
    pub fn next_event(&self, device: impl Enter, accept: impl Fn(u64) -> bool + Copy) -> Result<u64, Errno> {
        let take =
            move |engine: &Arc<Engine>| std::iter::from_fn(|| self.take(engine)).find(|&tag| accept(tag));
        if !self.was_blocking.load(Relaxed) {
            // A read of a non-blocking channel counts as a poll, not as a wait.
            let look = |engine: &Arc<Engine>| {
                let mut tag = take(engine);
                if tag.is_none() && !self.is_blocking() {
                    engine.poll_for(std::ptr::from_ref(self).addr(), None, || {
                        tag = take(engine);
                        tag.is_some().into()
                    });
                    return Some(tag.ok_or(Errno::AGAIN));
                }
                tag.map(Ok)
            };
            if let Some(outcome) = device.enter(look)? {
                return outcome;
            }
        }
        let signals = BlockedSignals::block();
        let outcome = self.wait_for_event(device, signals, take);
        signals.restore();
        outcome
    }

    fn wait_for_event(
        &self,
        device: impl Enter,
        signals: BlockedSignals,
        take: impl Fn(&Arc<Engine>) -> Option<u64> + Copy,
    ) -> Result<u64, Errno> {
        let (queue, doorbell) = (&*self.events.queue, self.events.doorbell.as_raw_fd());
        if let Some(tag) = device.enter(take)? {
            return Ok(tag);
        }
        if !self.is_blocking() {
            return Err(Errno::AGAIN);
        }
        let mut serves = device.enter(|engine| engine.begin_wait(WaitKind::Channel))?;
        let mut has_just_begun = !serves;
        while serves {
            match device.enter(|engine| engine.serve(Some(self), || !queue.is_empty()))? {
                Served::Sleep { sockets, timeout } => signals.sleep_in_read([sockets, doorbell], timeout)?,
                Served::Over => serves = false,
                Served::Ready if signals.check_read().is_err() => {
                    return device.enter(|_| queue.ring()).and(Err(Errno::INTR));
                }
                Served::Ready => {
                    if let Some(tag) = device.enter(take)? {
                        return Ok(tag);
                    }
                }
            }
        }
        loop {
            signals.check_read()?;
            // A signal that arrives between unmasking and the `read` would not interrupt it. At the start of
            // the call that is harmless, since it might as well have come just before the call. Later the
            // program could notice, so a `ppoll` is used.
            let last_sleep = match std::mem::take(&mut has_just_begun) {
                true => None,
                false => device.enter(|engine| signals.last_sleep(&engine.restart_watches))?,
            };
            if let Some(sleep) = last_sleep {
                sleep.until_readable(doorbell)?;
            } else {
                signals.restore();
                Doorbell::wait(doorbell)?;
                BlockedSignals::block();
            }
            if let Some(tag) = device.enter(take)? {
                return Ok(tag);
            }
        }
    }

    fn is_blocking(&self) -> bool {
        let is_blocking = self.events.doorbell.is_blocking();
        self.was_blocking.store(is_blocking, Relaxed);
        is_blocking
    }

    /// Sleeps until an event is queued or has been taken, for at most `timeout`. It may return early.
    pub fn wait(&self, engine: &Arc<Engine>, timeout: Duration) {
        self.with_doorbell(|| self.serve_or_sleep(engine, timeout));
    }

    fn serve_or_sleep(&self, engine: &Arc<Engine>, timeout: Duration) {
        let (start, doorbell) = (Instant::now(), self.events.doorbell.as_raw_fd());
        if !engine.begin_wait(WaitKind::Channel) {
            return sleep_until_readable([doorbell, -1], timeout);
        }
        loop {
            let is_over = || !self.events.queue.is_empty() || start.elapsed() >= timeout;
            let (served, left) = (engine.serve(Some(self), is_over), timeout.saturating_sub(start.elapsed()));
            match served {
                Served::Ready => {
                    self.take(engine);
                    return;
                }
                Served::Sleep { sockets, timeout } => {
                    sleep_until_readable([doorbell, sockets], timeout.min(left))
                }
                Served::Over => return sleep_until_readable([doorbell, -1], left),
            }
        }
    }
}
