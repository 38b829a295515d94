//! Completion channels.
//!
//! During a round, a thread defers signalling the channels' descriptors until the round ends. A thread that
//! was woken at once would only block on the lane's lock, and a thread that serves its own wait needs no
//! signal at all.

use std::cell::{Cell, RefCell};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

use super::Engine;
use crate::Result;
use crate::os::{EventChannel, EventQueue, SourceId};

thread_local! {
    /// The number of deferred doorbell rings, or `None` outside a [`Deferral`].
    static DEFERRING: Cell<Option<usize>> = const { Cell::new(None) };
    static DEFERRED: RefCell<Vec<Arc<Waiters>>> = const { RefCell::new(Vec::new()) };
}

/// Who is to hear of a channel's events.
struct Waiters {
    queue: Arc<EventQueue<u64>>,
    wake_tasks: OnceLock<Box<dyn Fn() + Send + Sync>>,
    /// How many threads are in [`CompletionChannel::wait`].
    sleeping_threads: AtomicUsize,
}

/// A completion channel. Each event is the tag of the CQ that raised it.
pub struct CompletionChannel {
    pub(super) events: EventChannel<u64>,
    waiters: Arc<Waiters>,
    /// The device's count of the events in all its channels.
    unread: Arc<AtomicUsize>,
    /// True if the descriptor lacked `O_NONBLOCK` when the channel was last found empty.
    pub(super) was_blocking: AtomicBool,
}

impl CompletionChannel {
    pub fn new(engine: &Engine) -> Result<Self> {
        let events = EventChannel::new()?;
        let waiters =
            Waiters { queue: events.queue.clone(), wake_tasks: OnceLock::new(), sleeping_threads: 0.into() };
        Ok(Self {
            events,
            waiters: Arc::new(waiters),
            unread: engine.unread_events.clone(),
            was_blocking: false.into(),
        })
    }

    /// Lets the background thread call `wake_tasks` in place of ringing the doorbell. That saves two system calls for
    /// each event, and gains tokio 25% with 50 connections. Threads may then sleep only in [`Self::wait`].
    pub fn set_task_waker(&self, wake_tasks: Box<dyn Fn() + Send + Sync>) {
        self.waiters.wake_tasks.get_or_init(|| wake_tasks);
    }

    /// Runs `sleep`, during which the doorbell rings for every event.
    pub(super) fn with_doorbell(&self, sleep: impl FnOnce()) {
        self.waiters.sleeping_threads.fetch_add(1, SeqCst);
        // An earlier event may have woken only tasks.
        self.events.queue.ring();
        sleep();
        self.waiters.sleeping_threads.fetch_sub(1, SeqCst);
    }

    pub fn push(&self, source: SourceId, tag: u64) {
        let queue = &self.events.queue;
        self.unread.fetch_add(1, Relaxed);
        queue.push_quietly(source, tag);
        match DEFERRING.get() {
            // An exiting thread's thread-local list may already be destroyed.
            Some(count)
                if DEFERRED.try_with(|deferred| deferred.borrow_mut().push(self.waiters.clone())).is_ok() =>
            {
                DEFERRING.set(Some(count + 1));
            }
            _ => queue.ring(),
        }
    }

    /// Removes the events of a CQ that is being destroyed.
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

/// Defers this thread's doorbell rings until it is dropped.
pub(super) struct Deferral(());

impl Deferral {
    #[inline]
    pub fn begin() -> Self {
        DEFERRING.set(Some(0));
        Self(())
    }

    /// Rings every deferred doorbell except that of `own`, whose events this thread is about to take.
    pub fn end_but_for(self, own: Option<&CompletionChannel>) {
        ring_deferred(own);
    }

    /// For the background thread, which holds no lock by now and so may run the wakers of tasks. A doorbell is rung
    /// only if the channel has no such waker, or a thread sleeps on it.
    pub fn end_in_background(self) {
        DEFERRING.set(None);
        // A waker may call verbs, so the list is not borrowed meanwhile.
        let mut deferred = DEFERRED.take();
        // A lone event comes sooner through the runtime's own `epoll_wait`.
        let is_batch = deferred.len() > 1;
        for waiters in deferred.drain(..) {
            match waiters.wake_tasks.get().filter(|_| is_batch && waiters.sleeping_threads.load(SeqCst) == 0)
            {
                Some(wake_tasks) => wake_tasks(),
                None => waiters.queue.ring(),
            }
        }
        DEFERRED.set(deferred);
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
        let is_others = |waiters: &Arc<_>| own.is_none_or(|own| !Arc::ptr_eq(waiters, &own.waiters));
        DEFERRED.with_borrow_mut(|deferred| {
            deferred.drain(..).filter(is_others).for_each(|waiters| waiters.queue.ring())
        });
    }
}
