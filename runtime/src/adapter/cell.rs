//! A lane, with what other threads may know of it and leave for it without its lock.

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

/// The most packets that one run sends, so that the lock is soon free and answers are soon read.
const RUN_PACKETS: u32 = 256;
/// How soon a full send buffer is tried again.
const SEND_BUFFER_RETRY: Interval = Interval::from_micros(100);

struct Inside {
    lane: Lane,
    link: Box<dyn Link>,
    /// Set while the link holds packets that the kernel had no room for.
    flush_at: Option<Instant>,
    /// Empty, to swap for a full one.
    spare: Backlog,
    /// Where a copy of the counters is kept, for another process to read.
    journal: Option<Slot>,
}

pub(super) struct LaneCell {
    inside: CachePadded<Mutex<Inside>>,
    /// The lane's deadline when it was last unlocked.
    deadline: AtomicU64,
    /// The same of its earliest timer.
    timer: AtomicU64,
    /// Those of all lanes, and which is its own.
    backlogs: Arc<[SharedBacklog]>,
    number: usize,
    /// The thread that last polled a CQ of the lane's, and when.
    attendant: CachePadded<(AtomicU64, AtomicU64)>,
}

impl LaneCell {
    pub fn new(lane: Lane, link: Box<dyn Link>, number: usize, backlogs: Arc<[SharedBacklog]>) -> Self {
        let inside =
            Mutex::new(Inside { lane, link, flush_at: None, spare: Backlog::default(), journal: None })
                .into();
        let [deadline, timer] = [(); 2].map(|()| Instant::NEVER.as_nanos().into());
        Self { inside, deadline, timer, backlogs, number, attendant: CachePadded::default() }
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

    /// For adding to it, which makes the lane due.
    pub fn backlog(&self) -> MutexGuard<'_, Backlog> {
        self.backlogs[self.number].fill()
    }

    /// Does all that is due, with timers up to `read_until`, unless another thread is in the lane.
    /// Gives what [`Locked::receive_backlog`] does.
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
    pub fn attend(&self, thread: u64, now: Instant) {
        self.attendant.0.store(thread, Relaxed);
        self.attendant.1.store(now.as_nanos(), Relaxed);
    }

    /// Whether a thread other than `thread` has attended to it within `period`.
    #[inline]
    pub fn is_anothers(&self, thread: u64, now: Instant, period: Interval) -> bool {
        let (attendant, at) = (self.attendant.0.load(Relaxed), self.attendant.1.load(Relaxed));
        attendant != 0 && attendant != thread && now < Instant::from_nanos(at) + period
    }
}

/// A locked lane, which shows its deadline as it is unlocked.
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

    /// As [`Self::run`], for a caller who cannot wait for a full send buffer.
    pub fn run_now(&mut self) {
        self.run();
        self.publish();
    }

    /// The journal comes first, since a program may be killed as soon as it has seen a completion.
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

    /// For counts that have changed outside [`Self::run`].
    pub fn update_journal(&mut self) {
        let Inside { lane, journal, .. } = &mut *self.guard;
        journal.inspect(|journal| journal.store(lane.counters().words()));
    }

    /// For a process that is ending. It publishes nothing, since a CQ may be locked for ever.
    pub fn send_last(&mut self) {
        self.with_link(|lane, link| {
            lane.stop_delaying_acks(link);
            lane.transmit(link);
        });
        self.flush();
    }

    /// Returns whether all has gone to the kernel.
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

    /// Receives the backlog, and gives whether [`Lane::receive`] said so of any packet.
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
