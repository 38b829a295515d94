//! Completion channels.
//!
//! A thread that is in a round puts off ringing their doorbells until its end. A thread that was woken at once
//! would run into the lane's lock, and one that serves its own wait needs no doorbell at all.

use std::cell::{Cell, RefCell};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use super::Engine;
use crate::Result;
use crate::os::{EventChannel, EventQueue, SourceId};

/// About how long it takes to set one doorbell's timer. The first takes four more, to program the interrupt.
const RING_TIME: Duration = Duration::from_nanos(500);

thread_local! {
    /// How many rings are put off, while there is a [`Deferral`].
    static DEFERRING: Cell<Option<usize>> = const { Cell::new(None) };
    static DEFERRED: RefCell<Vec<Arc<EventQueue<u64>>>> = const { RefCell::new(Vec::new()) };
}

/// Carries the tags of CQs.
pub struct CompletionChannel {
    pub(super) events: EventChannel<u64>,
    /// The device's count of the events in all its channels.
    unread: Arc<AtomicUsize>,
    /// Whether the descriptor lacked `O_NONBLOCK` when the channel was last found empty.
    pub(super) was_blocking: AtomicBool,
}

impl CompletionChannel {
    pub fn new(engine: &Engine) -> Result<Self> {
        Ok(Self {
            events: EventChannel::new()?,
            unread: engine.unread_events.clone(),
            was_blocking: false.into(),
        })
    }

    pub fn push(&self, source: SourceId, tag: u64) {
        let queue = &self.events.queue;
        self.unread.fetch_add(1, Relaxed);
        queue.push_quietly(source, tag);
        match DEFERRING.get() {
            // A thread that is exiting may have lost its list.
            Some(count)
                if DEFERRED.try_with(|deferred| deferred.borrow_mut().push(queue.clone())).is_ok() =>
            {
                DEFERRING.set(Some(count + 1));
            }
            _ => queue.ring(),
        }
    }

    /// Takes back the events of a CQ that is being destroyed.
    pub fn withdraw(&self, source: SourceId) {
        self.unread.fetch_sub(self.events.queue.withdraw(source).len(), Relaxed);
    }

    /// Takes the oldest event, if there is one.
    pub fn take(&self, engine: &Arc<Engine>) -> Option<u64> {
        let tag = self.events.queue.pop()?;
        let unread = self.unread.fetch_sub(1, Relaxed) - 1;
        engine.callers.with_own(|caller| caller.read_event(unread, engine.now()));
        super::event_loop::note_event(engine);
        Some(tag)
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

/// While it lives, this thread's rings are collected. They are made when it is dropped.
pub(super) struct Deferral(());

impl Deferral {
    #[inline]
    pub fn begin() -> Self {
        DEFERRING.set(Some(0));
        Self(())
    }

    /// Rings all but `own`, whose events this thread is about to take.
    pub fn end_but_for(self, own: Option<&CompletionChannel>) {
        ring_deferred(own);
    }

    /// For the background thread: has several doorbells ring at one moment. A thread that was woken by the first
    /// would often take this one's CPU, and then be woken for each of the others in turn.
    pub fn end_together(self, engine: &Engine) {
        if let Some(count @ 2..) = DEFERRING.get() {
            let time = Duration::from_nanos(engine.clock.absolute(engine.clock.nanos()))
                + RING_TIME * (count as u32 + 4);
            DEFERRED.with_borrow_mut(|deferred| deferred.drain(..).for_each(|queue| queue.ring_at(time)));
        }
    }
}

impl Drop for Deferral {
    #[inline]
    fn drop(&mut self) {
        ring_deferred(None);
    }
}

#[inline]
fn ring_deferred(own: Option<&CompletionChannel>) {
    if let Some(1..) = DEFERRING.take() {
        let is_others = |queue: &Arc<_>| own.is_none_or(|own| !Arc::ptr_eq(queue, &own.events.queue));
        DEFERRED
            .with_borrow_mut(|deferred| deferred.drain(..).filter(is_others).for_each(|queue| queue.ring()));
    }
}
