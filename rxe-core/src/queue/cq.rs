//! The completion queue as verbs see it.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use urxe_cq::{Arm, Ticket, TooSmall, Wake};

use super::slots::Hold;
use super::{QpEvents, Slots};
use crate::queue::Receipt;
use crate::queue::{Finished, WorkQueue};
use crate::strict::Misuse;
use crate::worst_case::granted;
use crate::{Completion, Error, EventHandler, EventKind, Limits, Result, Status, ensure};

type Entries<'i, 'a> = &'i mut dyn Iterator<Item = &'a Completion>;

/// What a full CQ does, and when a work request frees its slot.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Policy {
    /// A completion waits for room, and its slot is freed when it enters the CQ.
    PushBack,
    /// Like hardware: the CQ overruns and accepts nothing more, and a slot is freed when its completion is
    /// polled.
    Strict,
}

pub struct Cq {
    /// Under the strict policy each entry has a receipt.
    queue: urxe_cq::Cq<(Completion, Option<Box<Receipt>>), Hold>,
    policy: Policy,
    /// Raises the completion event.
    notify: Box<dyn Fn() + Send + Sync>,
    events: OnceLock<EventHandler>,
    moderation_nanos: AtomicU64,
    has_been_full: AtomicBool,
    /// True if a poll has found the CQ empty since the last inspection.
    was_polled_in_vain: AtomicBool,
    latest_timestamp: AtomicU64,
    /// The lane of the QPs that use this as their send CQ.
    pub lane: OnceLock<usize>,
    /// A bit for each lane that has had a QP which completes on this CQ.
    pub lanes: AtomicU32,
}

/// What a lane has to do for a CQ.
pub(crate) enum Attention {
    /// Call [`Cq::expire`] after this time.
    ExpireAfter(Duration),
    /// Fail the CQ's QPs.
    Overrun,
}

/// The result of publishing an outcome.
#[derive(Default)]
pub(crate) struct Published {
    /// How many completions have to wait for room.
    pub stalled: u64,
    pub discarded: u64,
    pub attention: Option<(Arc<Cq>, Attention)>,
}

/// The tickets that a run of completions got in its CQ.
#[derive(Default)]
pub(crate) struct Entered {
    pub waiting: Range<Ticket>,
    pub failed: Vec<Ticket>,
    /// Lower bounds on the tickets of all entries in the CQ, and of those that wait for room.
    pub first: Ticket,
    pub first_waiting: Ticket,
}

fn check_capacity(capacity: u32, limits: &Limits) -> Result<usize> {
    let most = limits.cq_entries;
    ensure!((1..=most).contains(&capacity), EINVAL, "a CQ has 1 to {most} entries, not {capacity}");
    Ok(capacity as usize)
}

impl Cq {
    pub fn new(capacity: u32, limits: &Limits, notify: Box<dyn Fn() + Send + Sync>) -> Result<Arc<Self>> {
        check_capacity(capacity, limits)?;
        let queue = urxe_cq::Cq::new(granted(capacity, limits.cq_entries, limits) as usize);
        let policy = if limits.strict { Policy::Strict } else { Policy::PushBack };
        Ok(Arc::new(Self {
            queue,
            policy,
            notify,
            events: OnceLock::new(),
            moderation_nanos: AtomicU64::new(0),
            has_been_full: AtomicBool::new(false),
            was_polled_in_vain: AtomicBool::new(false),
            latest_timestamp: AtomicU64::new(0),
            lane: OnceLock::new(),
            lanes: AtomicU32::new(0),
        }))
    }

    /// Sets the handler for asynchronous events, which only a strict CQ raises.
    pub fn set_event_handler(&self, events: EventHandler) {
        self.events.get_or_init(|| events);
    }

    pub fn capacity(&self) -> u32 {
        self.queue.capacity() as u32
    }

    /// Returns true if a poll would find nothing. Unlike a poll, this does not count as waiting for a
    /// completion.
    pub fn is_empty(&self) -> bool {
        self.queue.inspect(|ready, _| ready.next().is_none())
    }

    /// Passes up to `most` completions to `take`, oldest first, and returns their number.
    #[inline]
    pub fn poll(&self, most: usize, mut take: impl FnMut(Completion)) -> usize {
        let (count, wake) = self.queue.poll(most, |(completion, receipt)| {
            // Drop the receipt first, which frees the slot: the program may post again as soon as it has the
            // completion.
            take(receipt.map_or(completion, |receipt| receipt.polled(completion)));
        });
        self.wake(wake);
        if count == 0 && !self.was_polled_in_vain.load(Relaxed) {
            self.was_polled_in_vain.store(true, Relaxed);
        }
        count
    }

    /// Returns true if the program is waiting for a completion: the CQ is armed, or was polled while empty
    /// since the last call.
    pub(crate) fn take_awaited(&self) -> bool {
        self.was_polled_in_vain.swap(false, Relaxed) | self.queue.is_armed()
    }

    pub fn resize(&self, capacity: u32, limits: &Limits) -> Result<()> {
        let wake = self.queue.resize(check_capacity(capacity, limits)?).map_err(|TooSmall { held }| {
            Error::new(
                libc::EINVAL,
                format!("the CQ holds {held} completions, so cannot shrink to {capacity}; poll first"),
            )
        })?;
        self.wake(wake);
        Ok(())
    }

    pub fn arm(&self, solicited_only: bool) {
        self.queue.arm(if solicited_only { Arm::Solicited } else { Arm::Any });
    }

    pub fn disarm(&self) {
        self.queue.disarm();
    }

    /// Holds each event back until `count` completions have come, or for `period` at most.
    pub fn moderate(&self, count: u32, period: Duration) {
        self.moderation_nanos.store(period.as_nanos().try_into().unwrap_or(u64::MAX), Relaxed);
        self.queue.moderate(if period.is_zero() { 0 } else { count });
    }

    /// Calls `look` with the completions that are ready and with those that wait for room, each oldest first.
    pub(crate) fn inspect<R>(&self, look: impl FnOnce(Entries<'_, '_>, Entries<'_, '_>) -> R) -> R {
        self.queue.inspect(|ready, waiting| {
            look(&mut ready.map(|entry| &entry.0), &mut waiting.map(|entry| &entry.0))
        })
    }

    pub(crate) fn expire(&self) {
        self.wake(self.queue.expire());
    }

    /// Raises the completion event if it is due. If moderation has just begun to delay it, returns the
    /// longest delay.
    fn wake(&self, wake: Wake) -> Option<Duration> {
        if wake == Wake::Now {
            (self.notify)();
        }
        (wake == Wake::Soon).then(|| Duration::from_nanos(self.moderation_nanos.load(Relaxed)))
    }

    /// Adds completions of the work queue that owns `slots`. This is the only way into the CQ.
    #[inline]
    pub(crate) fn publish(
        self: &Arc<Self>,
        run: &mut [Finished],
        slots: &Arc<Slots>,
        qp: &Arc<QpEvents>,
    ) -> (Published, Entered) {
        let (mut entered, mut wake, mut freed, mut without_room) = (Entered::default(), Wake::No, 0, None);
        let mut producer = self.queue.producer();
        // Keep timestamps monotonic: lanes read the clock separately, and a receive may have waited for its
        // ACK.
        let mut timestamp = self.latest_timestamp.load(Relaxed);
        for &mut Finished { mut completion, solicited, ref mut receipt, ref queue } in run {
            let mut receipt = receipt.take();
            let (ticket, has_room) = (producer.next_ticket(), producer.has_room());
            match self.policy {
                Policy::PushBack if has_room => freed += 1,
                Policy::PushBack => {
                    crate::history::of::full_cq(&completion, false);
                    entered.waiting =
                        if entered.waiting.is_empty() { ticket } else { entered.waiting.start }..ticket + 1;
                    without_room = without_room.or(Some(completion));
                }
                Policy::Strict => {
                    let receipt = receipt.get_or_insert_default();
                    receipt.slots.get_or_insert_with(|| (slots.clone(), 1));
                    // An XRC SRQ's completions belong to no QP of the program's.
                    receipt.qp = (!matches!(queue, WorkQueue::Xrc(_))).then(|| qp.clone());
                    if !has_room || self.has_been_full.load(Relaxed) {
                        crate::history::of::full_cq(&completion, true);
                        without_room = without_room.or(Some(completion));
                        continue;
                    }
                }
            }
            timestamp = timestamp.max(completion.timestamp);
            completion.timestamp = timestamp;
            let has_failed = completion.status != Status::Success;
            if has_failed {
                entered.failed.push(ticket);
            }
            wake = wake
                .max(producer.push((completion, receipt), solicited || has_failed, || Hold::new(slots, qp)));
        }
        self.latest_timestamp.store(timestamp, Relaxed);
        (entered.first, entered.first_waiting) = producer.fronts();
        // Free the slots before anyone can poll: the program may post again as soon as it has a completion.
        slots.free(freed);
        drop(producer);

        let moderated = self.wake(wake).map(Attention::ExpireAfter);
        let attention = without_room.and_then(|completion| self.on_full(&completion)).or(moderated);
        let (stalled, attention) =
            (entered.waiting.end - entered.waiting.start, attention.map(|what| (self.clone(), what)));
        (Published { stalled, discarded: 0, attention }, entered)
    }

    #[cold]
    fn on_full(&self, Completion { qpn, wr_id, .. }: &Completion) -> Option<Attention> {
        if !self.has_been_full.swap(true, Relaxed) {
            let capacity = self.capacity();
            if self.policy == Policy::Strict {
                Misuse::CqOverrun.report(format_args!(
                    "QP {qpn} wr_id {wr_id}: its CQ of {capacity} entries has overrun; poll sooner or enlarge it"
                ));
                self.events.get().inspect(|events| events(EventKind::CqError));
            } else {
                tracing::warn!(
                    "a CQ of {capacity} entries is full, so QP {qpn} waits for a poll; hardware would overrun it"
                );
            }
        }
        (self.policy == Policy::Strict).then_some(Attention::Overrun)
    }

    /// Removes those of `tickets` that are ready to be polled, and returns how many there were.
    pub(crate) fn discard(&self, tickets: &mut dyn Iterator<Item = Ticket>) -> usize {
        let (count, wake) = self.queue.discard(tickets);
        self.wake(wake);
        count
    }

    /// Removes those of `tickets` that wait for room, and returns how many there were.
    pub(crate) fn withdraw(&self, tickets: &mut dyn Iterator<Item = Ticket>) -> usize {
        self.queue.withdraw(tickets)
    }
}
