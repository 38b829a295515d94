//! Completion queues and completion channels.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use super::events::{EventQueue, SourceId};
use super::{Completion, Context, event_loop};
use crate::Result;
use crate::engine::{Awaited, BlockedSignals, Linger, os_error};
use crate::quota::Ticket;

/// Carries the events of armed CQs. Its descriptor is readable while one waits.
#[derive(Clone)]
pub struct CompletionChannel {
    context: Context,
    events: Arc<EventQueue<u64>>,
}

/// A completion queue. When it is full, work waits for room: nothing is dropped.
#[derive(Clone)]
pub struct Cq(Arc<Inner>);

struct Inner {
    core: Arc<rxe_core::Cq>,
    context: Context,
    channel: Option<CompletionChannel>,
    source: SourceId,
    linger: Linger,
    _ticket: Ticket,
}

impl Context {
    /// Makes a completion channel.
    pub fn create_channel(&self) -> Result<CompletionChannel> {
        self.engine()?;
        Ok(CompletionChannel { context: self.clone(), events: EventQueue::new()? })
    }

    /// Makes a CQ for exactly `entries` completions. `tag` comes back in its events.
    pub fn create_cq(&self, entries: u32, channel: Option<&CompletionChannel>, tag: u64) -> Result<Cq> {
        let ticket = self.present()?.quotas.cqs.take(1)?;
        channel.map(|channel| self.ensure_same(&channel.context, "completion channel")).transpose()?;
        let (source, events) = (SourceId::new(), channel.map(|channel| channel.events.clone()));
        let notify = move || events.iter().for_each(|events| events.push_deferred(source, tag));
        let core = rxe_core::Cq::new(entries, self.limits(), Box::new(notify))?;
        self.engine()?.census.cqs.add(&core);
        core.set_event_handler(self.event_handler(source, tag));
        Ok(Cq(Arc::new(Inner {
            core,
            context: self.clone(),
            channel: channel.cloned(),
            source,
            linger: Linger::default(),
            _ticket: ticket,
        })))
    }
}

impl CompletionChannel {
    /// Gives the tag of a CQ whose event has come. It waits for one unless the descriptor has been
    /// made non-blocking.
    pub fn next_event(&self) -> io::Result<u64> {
        self.receive_event()?.map_or_else(|| self.sleep_until_event(), Ok)
    }

    /// The first half of [`Self::next_event`]: if that would block, serves the sockets for a moment
    /// in the hope of an event.
    #[doc(hidden)]
    pub fn receive_event(&self) -> io::Result<Option<u64>> {
        let engine = self.context.engine().map_err(|error| io::Error::from_raw_os_error(error.errno()))?;
        let doorbell = &self.events.doorbell;
        if !self.events.is_empty() {
            engine.note_event_read();
            event_loop::note_event(&self.context);
            return Ok(None);
        }
        // A packet that has come already is taken without the system calls that a wait needs.
        let mut begun = engine.is_waiter().then(|| engine.begin_wait(Awaited::Channel(doorbell)));
        if begun.iter_mut().flatten().any(|wait| wait.look()) {
            return Ok(self.events.pop());
        }
        if !doorbell.is_blocking() {
            return Err(io::Error::from_raw_os_error(libc::EAGAIN));
        }
        if let Some(wait) = begun.unwrap_or_else(|| engine.begin_wait(Awaited::Channel(doorbell))) {
            let signals = BlockedSignals::new();
            if wait.serve(|| !self.events.is_empty(), Duration::MAX) {
                return Ok(self.events.pop());
            }
            if self.events.is_empty() && signals.would_interrupt(true) {
                return Err(io::Error::from_raw_os_error(libc::EINTR));
            }
        }
        Ok(None)
    }

    /// The second half: a `read` of the descriptor, with nothing held.
    #[doc(hidden)]
    pub fn sleep_until_event(&self) -> io::Result<u64> {
        self.events.next()
    }

    /// Ends a [`Self::wait`], or the next one, with an event of no CQ's.
    pub(crate) fn interrupt(&self) {
        self.events.push(None, 0);
    }

    /// Drops the events that wait. The descriptor must be non-blocking.
    pub(crate) fn clear(&self) {
        while !self.events.is_empty() && self.next_event().is_ok() {}
    }

    /// Sleeps until an event waits or has been taken, or for `timeout` at most. It may end early.
    pub(crate) fn wait(&self, timeout: Duration) -> Result<()> {
        if let Some(wait) = self.context.engine()?.begin_wait(Awaited::Channel(&self.events.doorbell)) {
            if wait.serve(|| !self.events.is_empty(), timeout) {
                self.events.pop();
            }
            return Ok(());
        }
        let channel = PollFd::new(self, PollFlags::IN);
        match rustix::event::poll(&mut [channel], Timespec::try_from(timeout).ok().as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(error) => Err(os_error("wait for a completion", error)),
        }
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

impl Cq {
    /// Gives up to `most` completions to `take`, oldest first, and counts them. It never waits.
    ///
    /// `take` may call any verb.
    #[inline]
    pub fn poll_with(&self, most: usize, mut take: impl FnMut(Completion)) -> Result<usize> {
        self.poll_by(|core| {
            let next = || {
                let mut next = None;
                core.poll(1, |completion| next = Some(completion));
                next
            };
            std::iter::from_fn(next).take(most).map(&mut take).count()
        })
    }

    /// As [`Self::poll_with`], but under one lock of the CQ, so `take` must not call a verb or drop an object.
    #[doc(hidden)]
    #[inline]
    pub fn poll_locked(&self, most: usize, mut take: impl FnMut(Completion)) -> Result<usize> {
        self.poll_by(|core| core.poll(most, &mut take))
    }

    #[inline]
    fn poll_by(&self, mut take: impl FnMut(&rxe_core::Cq) -> usize) -> Result<usize> {
        let engine = self.0.context.engine()?;
        let mut count = take(&self.0.core);
        if count == 0 {
            engine.poll(&self.0.core);
            count = take(&self.0.core);
        } else {
            engine.poll_if_overdue(&self.0.core);
        }
        if count > 0 {
            engine.linger(&self.0.linger, &self.0.core);
        }
        Ok(count)
    }

    /// Fills the start of `completions`, oldest first, and gives that part. It never waits.
    #[inline]
    pub fn poll<'a>(&self, completions: &'a mut [Completion]) -> Result<&'a [Completion]> {
        let mut count = 0;
        self.poll_locked(completions.len(), |completion| {
            completions[count] = completion;
            count += 1;
        })?;
        Ok(&completions[..count])
    }

    /// How many completions it has room for.
    pub fn capacity(&self) -> Result<u32> {
        self.0.context.engine().map(|_| self.0.core.capacity())
    }

    /// Changes its capacity, at any time. It cannot shrink below the completions that it holds.
    pub fn resize(&self, entries: u32) -> Result<()> {
        self.0.core.resize(entries, self.0.context.engine()?.hca.limits())
    }

    /// Asks for one event on its channel: for the next completion, or the next solicited or failed one.
    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        self.0.context.engine()?.note_arm();
        self.0.core.arm(solicited_only);
        Ok(())
    }

    /// Holds each event back until `count` completions have come, or for `period` at most.
    pub fn moderate(&self, count: u32, period: Duration) -> Result<()> {
        self.0.context.engine().map(|_| self.0.core.moderate(count, period))
    }

    #[inline]
    pub(super) fn linger(&self) -> &Linger {
        &self.0.linger
    }

    /// Its part in a QP or SRQ of `context`.
    pub(super) fn core_for(&self, context: &Context) -> Result<Arc<rxe_core::Cq>> {
        context.ensure_same(&self.0.context, "CQ").map(|()| self.0.core.clone())
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if let Ok(engine) = self.context.engine() {
            self.core.disarm();
            self.context.withdraw_events(self.source);
            if let Some(CompletionChannel { events, .. }) = &self.channel {
                // A ring that has been put off holds the doorbell. It must not come after its event has gone.
                if Arc::strong_count(&events.doorbell) > 1 {
                    engine.finish_ringing();
                }
                events.withdraw(self.source);
            }
        }
    }
}
