//! Completion queues and completion channels.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustix::io::Errno;
use rxe_core::history::{self, CqId, Event, Moment, What};
use urxe_runtime::driver::{self, Engine, Enter, Ticket};
use urxe_runtime::observe::recorder;
use urxe_runtime::os::SourceId;

use super::{Completion, Context};
use crate::Result;

/// Carries the events of armed CQs. Its descriptor is readable while an event is pending.
#[derive(Clone)]
pub struct CompletionChannel {
    context: Context,
    events: Arc<driver::CompletionChannel>,
}

/// A completion queue. When it is full, work waits for room: nothing is dropped.
#[derive(Clone)]
pub struct Cq(Arc<Inner>);

struct Inner {
    core: Arc<rxe_core::Cq>,
    context: Context,
    channel: Option<CompletionChannel>,
    source: SourceId,
    id: CqId,
    /// A bit for each call site (hashed) whose empty poll has been recorded since the last completion or
    /// arming.
    polled_in_vain: AtomicU64,
    _ticket: Ticket,
}

impl Context {
    /// Makes a completion channel.
    pub fn create_channel(&self) -> Result<CompletionChannel> {
        Ok(CompletionChannel {
            context: self.clone(),
            events: driver::CompletionChannel::new(self.engine()?)?.into(),
        })
    }

    /// Makes a CQ for exactly `entries` completions. `tag` comes back in its events.
    pub fn create_cq(&self, entries: u32, channel: Option<&CompletionChannel>, tag: u64) -> Result<Cq> {
        let ticket = self.present()?.quotas.cqs.take(1)?;
        channel.map(|channel| self.ensure_same(&channel.context, "completion channel")).transpose()?;
        let (source, events) = (SourceId::unique(), channel.map(|channel| channel.events.clone()));
        let later_id = Arc::new(OnceLock::new());
        let id = later_id.clone();
        let notify = move || {
            if let Some(events) = &events {
                history::note(Moment::Now, || {
                    Event::of_no_qp(What::Notified(id.get().copied().unwrap_or_default()))
                });
                events.push(source, tag);
            }
        };
        let core = rxe_core::Cq::new(entries, self.limits(), Box::new(notify))?;
        let engine = self.engine()?;
        let id = *later_id.get_or_init(|| CqId::new(engine.recorded_as, engine.census.cqs.add(&core)));
        core.set_event_handler(self.recording_event_handler(source, tag, id));
        Ok(Cq(Arc::new(Inner {
            core,
            context: self.clone(),
            channel: channel.cloned(),
            source,
            id,
            polled_in_vain: 0.into(),
            _ticket: ticket,
        })))
    }
}

/// Runs each step on a context's engine, inside the caller's guard `G`.
#[derive(Clone, Copy)]
struct Guarded<'a, G>(&'a Context, G);

impl<G: Fn(&mut dyn FnMut()) + Copy> Enter for Guarded<'_, G> {
    fn enter<T: Copy>(self, step: impl FnOnce(&Arc<Engine>) -> T) -> std::result::Result<T, Errno> {
        // `ManuallyDrop`, because a thread may be cancelled in the guard, and then the frame must have
        // nothing to drop.
        let (mut step, mut outcome) = (std::mem::ManuallyDrop::new(Some(step)), None);
        self.1(&mut || outcome = self.0.engine().ok().and_then(|engine| Some(step.take()?(engine))));
        outcome.ok_or(Errno::IO)
    }
}

impl CompletionChannel {
    /// Returns the tag of the next CQ with an event. Blocks unless the descriptor has been made non-blocking.
    pub fn next_event(&self) -> io::Result<u64> {
        Ok(self.next_event_within(|step| step(), |_| true)?)
    }

    /// Like [`Self::next_event`], for the C library. `guard` runs everything but the sleeps. `accept` is
    /// called inside it for each event, until it returns true.
    #[doc(hidden)]
    pub fn next_event_within(
        &self,
        guard: impl Fn(&mut dyn FnMut()) + Copy,
        accept: impl Fn(u64) -> bool + Copy,
    ) -> std::result::Result<u64, Errno> {
        self.events.next_event(Guarded(&self.context, guard), accept)
    }

    /// Ends the current or next [`Self::wait`], with an event that belongs to no CQ.
    pub(crate) fn interrupt(&self) {
        self.events.push(SourceId::NONE, 0);
    }

    /// Has the background thread wake `tasks` itself, unless a thread is in [`Self::wait`].
    #[cfg(feature = "tokio")]
    pub(crate) fn wake_directly(&self, tasks: Arc<tokio::sync::Notify>) {
        self.events.set_task_waker(Box::new(move || tasks.notify_waiters()));
    }

    /// Discards the pending events.
    pub(crate) fn clear(&self) -> Result<()> {
        let engine = self.context.engine()?;
        while self.events.take(engine).is_some() {}
        Ok(())
    }

    /// Sleeps until an event is pending or has been taken, or for `timeout` at most. May return early.
    pub(crate) fn wait(&self, timeout: Duration) -> Result<()> {
        self.context.engine().map(|engine| self.events.wait(engine, timeout))
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

impl Cq {
    /// Passes up to `most` completions to `take`, oldest first, and returns how many. Never blocks.
    ///
    /// `take` may call any verb.
    #[inline]
    pub fn poll_with(&self, most: usize, take: impl FnMut(Completion)) -> Result<usize> {
        let mut take = self.recording(take);
        self.poll_by(|core| {
            let next = || {
                let mut next = None;
                core.poll(1, |completion| next = Some(completion));
                next
            };
            std::iter::from_fn(next).take(most).map(&mut take).count()
        })
    }

    /// Like [`Self::poll_with`], but holds the CQ's lock throughout, so `take` must not call a verb or drop
    /// an object.
    #[doc(hidden)]
    #[inline]
    pub fn poll_locked(&self, most: usize, take: impl FnMut(Completion)) -> Result<usize> {
        let mut take = self.recording(take);
        self.poll_by(|core| core.poll(most, &mut take))
    }

    /// Like [`Self::poll_locked`], for `ibv_poll_cq`. If the thread usually goes on to spin on memory, this
    /// may keep driving the device until the RDMA WRITE that it waits for has arrived.
    #[doc(hidden)]
    #[inline]
    pub fn poll_and_linger(&self, most: usize, take: impl FnMut(Completion)) -> Result<usize> {
        let count = self.poll_locked(most, take)?;
        if count > 0 {
            self.0.context.engine()?.linger(&self.0.core);
        }
        Ok(count)
    }

    #[inline]
    fn poll_by(&self, mut take: impl FnMut(&rxe_core::Cq) -> usize) -> Result<usize> {
        let count = self.0.context.engine()?.poll(&self.0.core, || take(&self.0.core));
        if history::is_on() {
            self.record_poll(count);
        }
        Ok(count)
    }

    /// Wraps `take` so that each completion goes to the flight recorder first.
    #[inline(always)]
    fn recording(&self, mut take: impl FnMut(Completion)) -> impl FnMut(Completion) {
        let mut moment = Moment::Now;
        move |completion| {
            let Completion { qpn, wr_id, status, .. } = completion;
            history::note(moment, move || Event {
                qpn,
                wr_id,
                what: What::Polled { cq: self.0.id, status: status as u8 },
            });
            moment = Moment::Same;
            take(completion);
        }
    }

    /// Records a poll. In a series of empty polls, only the first from each call site is recorded.
    #[cold]
    fn record_poll(&self, count: usize) {
        let places = &self.0.polled_in_vain;
        if count > 0 {
            return places.store(0, Relaxed);
        }
        let (seen, place) = (places.load(Relaxed), 1 << (recorder::site() % 61));
        if seen & place == 0 {
            places.store(seen | place, Relaxed);
            history::note(Moment::Now, || Event::of_no_qp(What::PolledInVain(self.0.id)));
        }
    }

    /// Fills the start of `completions`, oldest first, and returns that part. Never blocks.
    #[inline]
    pub fn poll<'a>(&self, completions: &'a mut [Completion]) -> Result<&'a [Completion]> {
        let mut count = 0;
        self.poll_locked(completions.len(), |completion| {
            completions[count] = completion;
            count += 1;
        })?;
        Ok(&completions[..count])
    }

    /// Returns how many completions the CQ has room for.
    pub fn capacity(&self) -> Result<u32> {
        self.0.context.engine().map(|_| self.0.core.capacity())
    }

    /// Changes the capacity, also under traffic. A CQ cannot shrink below the completions that it holds.
    pub fn resize(&self, entries: u32) -> Result<()> {
        self.0.core.resize(entries, self.0.context.engine()?.adapter.limits())?;
        history::note(Moment::Now, || Event::of_no_qp(What::Resized { cq: self.0.id, entries }));
        Ok(())
    }

    /// Asks for one event on its channel: for the next completion, or the next solicited or failed one.
    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        self.0.context.engine()?.delay_arming(&self.0.core);
        self.0.context.engine()?.note_arm();
        history::note(Moment::Now, || {
            self.0.polled_in_vain.store(0, Relaxed);
            Event::of_no_qp(What::Armed { cq: self.0.id, solicited_only })
        });
        self.0.core.arm(solicited_only);
        Ok(())
    }

    /// Holds each event back until `count` completions have come, or for `period` at most.
    pub fn moderate(&self, count: u32, period: Duration) -> Result<()> {
        self.0.context.engine().map(|_| self.0.core.moderate(count, period))
    }

    #[inline]
    pub(super) fn core(&self) -> &rxe_core::Cq {
        &self.0.core
    }

    pub(super) fn id(&self) -> CqId {
        self.0.id
    }

    /// Returns the core CQ for use by a QP or SRQ of `context`. Fails if that is on another device.
    pub(super) fn core_for(&self, context: &Context) -> Result<Arc<rxe_core::Cq>> {
        context.ensure_same(&self.0.context, "CQ").map(|()| self.0.core.clone())
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.context.engine().is_ok() {
            self.core.disarm();
            self.context.withdraw_events(self.source);
            if let Some(channel) = &self.channel {
                channel.events.withdraw(self.source);
            }
        }
    }
}
