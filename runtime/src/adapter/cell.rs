//! A lane behind its lock, with the state that other threads can read or add to without that lock.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crossbeam_utils::CachePadded;
use rxe_core::wire::Wire;
use rxe_core::{Instant, Interval, Lane};

use super::Link;
use super::backlog::{Backlog, SharedBacklog};
use crate::observe::journal::Slot;
use crate::os::sync::{Mutex, MutexGuard};

/// [`Locked::run`] stops after this many packets, so that the lock is released and answers are read soon.
const RUN_PACKETS: u32 = 256;
/// The delay before retrying when the kernel's send buffer is full.
const SEND_BUFFER_RETRY: Interval = Interval::from_micros(100);

struct Inside {
    lane: Lane,
    link: Box<dyn Link>,
    /// Set while the link holds packets that the kernel had no room for.
    flush_at: Option<Instant>,
    /// An empty backlog to swap for the full one, which reuses their allocations.
    spare: Backlog,
    /// Where a copy of the counters is kept, for another process to read.
    journal: Option<Slot>,
}

pub(super) struct LaneCell {
    inside: CachePadded<Mutex<Inside>>,
    /// The lane's deadline when it was last unlocked.
    deadline: AtomicU64,
    /// The lane's earliest timer when it was last unlocked.
    timer: AtomicU64,
    /// The backlogs of all lanes. This lane's is at index `number`.
    backlogs: Arc<[SharedBacklog]>,
    number: usize,
    /// The thread that last polled a CQ of the lane's, and when.
    last_poller: CachePadded<(AtomicU64, AtomicU64)>,
}

impl LaneCell {
    pub fn new(lane: Lane, link: Box<dyn Link>, number: usize, backlogs: Arc<[SharedBacklog]>) -> Self {
        let inside =
            Mutex::new(Inside { lane, link, flush_at: None, spare: Backlog::default(), journal: None })
                .into();
        let [deadline, timer] = [(); 2].map(|()| Instant::NEVER.as_nanos().into());
        Self { inside, deadline, timer, backlogs, number, last_poller: CachePadded::default() }
    }

    #[inline]
    pub fn lock(&self) -> Locked<'_> {
        Locked { guard: self.inside.lock(), cell: self }
    }

    #[inline]
    pub fn try_lock(&self) -> Option<Locked<'_>> {
        self.inside.try_lock().map(|guard| Locked { guard, cell: self })
    }

    #[inline]
    pub fn deadline(&self) -> Instant {
        Instant::from_nanos(if self.has_backlog() { 0 } else { self.deadline.load(SeqCst) })
    }

    #[inline]
    pub fn timer(&self) -> Instant {
        Instant::from_nanos(self.timer.load(Relaxed))
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.backlogs[self.number].is_filled()
    }

    /// Locks this lane's backlog in order to add to it, and marks the lane as having work.
    pub fn backlog(&self) -> MutexGuard<'_, Backlog> {
        self.backlogs[self.number].fill()
    }

    /// Does all the lane's due work, with timers up to `read_until`, unless another thread holds its lock.
    /// Returns the result of [`Locked::receive_backlog`].
    pub fn serve(&self, now: Instant, read_until: Instant) -> bool {
        let Some(mut lane) = self.try_lock() else { return false };
        lane.set_time(now);
        let has_write = lane.receive_backlog();
        if lane.timer() <= read_until {
            lane.with_link(|lane, link| lane.expire(read_until, link));
        }
        lane.run();
        while let Some(job) = lane.take_persist() {
            drop(lane);
            let is_done = job.run();
            lane = self.lock();
            lane.with_link(|lane, link| lane.persisted(&job, is_done, link));
            lane.run();
        }
        has_write
    }

    #[inline]
    pub fn note_poller(&self, thread: u64, now: Instant) {
        self.last_poller.0.store(thread, Relaxed);
        self.last_poller.1.store(now.as_nanos(), Relaxed);
    }

    /// Returns true if the lane's last poller is not `thread`, and polled within `period`.
    #[inline]
    pub fn is_polled_by_other(&self, thread: u64, now: Instant, period: Interval) -> bool {
        let (last_poller, at) = (self.last_poller.0.load(Relaxed), self.last_poller.1.load(Relaxed));
        last_poller != 0 && last_poller != thread && now < Instant::from_nanos(at) + period
    }
}

/// A locked lane. Dropping it publishes the lane's deadline for other threads.
pub(super) struct Locked<'a> {
    guard: MutexGuard<'a, Inside>,
    cell: &'a LaneCell,
}

impl Locked<'_> {
    /// Sends what can be sent, up to a bound, and publishes what has finished.
    #[inline]
    pub fn run(&mut self) {
        let mut packets = 0;
        while self.guard.flush_at.is_none() || self.flush() {
            // Rule 7 of the completion contract: take the packets, send them, and only then publish.
            let transmitted = self.with_link(Lane::transmit);
            if !self.flush() {
                return;
            }
            self.publish();

            packets += transmitted.packets;
            if !(transmitted.has_more && packets < RUN_PACKETS || self.has_outcomes()) {
                return;
            }
        }
    }

    /// Like [`Self::run`], but publishes completions even if the send buffer is full.
    pub fn run_now(&mut self) {
        self.run();
        self.publish();
    }

    /// Publishes completions and events. The journal is updated first, since a program may be killed as soon
    /// as it has seen a completion.
    #[inline]
    fn publish(&mut self) {
        let Inside { lane, journal, .. } = &mut *self.guard;
        let Some(journal) = journal else { return lane.publish() };
        journal.store(lane.counters().words());
        let stalls = lane.counters().cq_stalls;
        lane.publish();
        if lane.counters().cq_stalls != stalls {
            journal.store(lane.counters().words());
        }
    }

    pub fn set_journal(&mut self, slot: Slot) {
        self.guard.journal = Some(slot);
    }

    /// Copies the counters to the journal, after a change outside [`Self::run`].
    pub fn update_journal(&mut self) {
        let Inside { lane, journal, .. } = &mut *self.guard;
        journal.inspect(|journal| journal.store(lane.counters().words()));
    }

    /// Sends all delayed ACKs and posts as the process exits. Nothing is published, since the exit may have
    /// interrupted a thread that holds a CQ's lock.
    pub fn send_last(&mut self) {
        self.with_link(|lane, link| {
            lane.stop_delaying_acks(link);
            lane.transmit(link);
        });
        self.flush();
    }

    /// Hands the queued packets to the kernel. Returns true if it took them all.
    #[inline]
    fn flush(&mut self) -> bool {
        let Inside { lane, link, flush_at, .. } = &mut *self.guard;
        let mut is_sent = link.flush();
        while let Some(qpn) = link.take_oversized() {
            lane.on_oversized(qpn, &mut **link);
            is_sent = link.flush();
        }
        lane.counters().send_err += link.take_refused();
        *flush_at = (!is_sent).then(|| lane.now() + SEND_BUFFER_RETRY);
        is_sent
    }

    #[inline]
    pub fn with_link<R>(&mut self, work: impl FnOnce(&mut Lane, &mut dyn Wire) -> R) -> R {
        let Inside { lane, link, .. } = &mut *self.guard;
        work(lane, &mut **link)
    }

    pub fn replace_link(&mut self, link: Box<dyn Link>) {
        self.run_now();
        self.guard.link = link;
    }

    /// Processes the backlog. Returns true if that finished an RDMA WRITE that raises no completion.
    #[inline]
    pub fn receive_backlog(&mut self) -> bool {
        if !self.cell.has_backlog() {
            return false;
        }
        let Inside { lane, link, spare, .. } = &mut *self.guard;
        self.cell.backlogs[self.cell.number].swap(spare);
        spare.woken.drain(..).for_each(|path| lane.wake(path));
        let mut has_write = false;
        spare.drain(|qpn, envelope, run, socket| {
            has_write |= lane.receive(qpn, envelope, run, socket, &mut **link)
        });
        has_write
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        while let Some(path) = self.take_woken() {
            self.cell.backlogs[path.lane].fill().woken.push(path);
        }
        let timer = self.timer();
        self.cell.timer.store(timer.as_nanos(), Relaxed);
        let deadline =
            self.guard.flush_at.unwrap_or(if self.is_due() { Instant::default() } else { timer }).as_nanos();
        if deadline != self.cell.deadline.load(SeqCst) {
            self.cell.deadline.store(deadline, SeqCst);
        }
    }
}

impl Deref for Locked<'_> {
    type Target = Lane;

    fn deref(&self) -> &Lane {
        &self.guard.lane
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Lane {
        &mut self.guard.lane
    }
}
