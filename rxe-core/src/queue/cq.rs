//! The completion queue as verbs see it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use urxe_cq::{Arm, TooSmall, Wake};

use super::slots::Hold;
use super::{Ledger, Slots};
use crate::strict::{Receipt, StrictCq};
use crate::{Completion, Error, EventHandler, Limits, Qpn, Result, Status, ensure};

type Entries<'i, 'a> = &'i mut dyn ExactSizeIterator<Item = &'a Completion>;

pub struct Cq {
    queue: urxe_cq::Cq<Completion, Hold>,
    /// Raises the completion event.
    notify: Box<dyn Fn() + Send + Sync>,
    moderation_nanos: AtomicU64,
    has_stalled: AtomicBool,
    strict: Option<Box<StrictCq>>,
    /// The lane of the QPs that send through it.
    pub lane: OnceLock<usize>,
    /// A bit for each lane that has had a QP which completes on it.
    pub lanes: AtomicU32,
}

/// What came of adding completions.
#[derive(Default)]
pub struct Published {
    /// How many have to wait for room.
    pub stalled: u64,
    /// When to call [`Cq::expire`].
    pub expire_after: Option<Duration>,
}

fn check_capacity(capacity: u32, limits: &Limits) -> Result<usize> {
    let most = limits.cq_entries;
    ensure!((1..=most).contains(&capacity), EINVAL, "a CQ has 1 to {most} entries, not {capacity}");
    Ok(capacity as usize)
}

impl Cq {
    pub fn new(capacity: u32, limits: &Limits, notify: Box<dyn Fn() + Send + Sync>) -> Result<Arc<Self>> {
        let queue = urxe_cq::Cq::new(check_capacity(capacity, limits)?);
        let (moderation_nanos, has_stalled, lane, lanes) = Default::default();
        let strict = limits.strict.then(Box::default);
        Ok(Arc::new(Self { queue, strict, notify, moderation_nanos, has_stalled, lane, lanes }))
    }

    /// Takes its asynchronous events, which only a strict CQ has.
    pub fn set_event_handler(&self, events: EventHandler) {
        if let Some(strict) = &self.strict {
            strict.events.get_or_init(|| events);
        }
    }

    pub fn capacity(&self) -> u32 {
        self.queue.capacity() as u32
    }

    /// Gives up to `most` completions to `take`, oldest first, and counts them.
    #[inline]
    pub fn poll(&self, most: usize, take: impl FnMut(Completion)) -> usize {
        let poll = || {
            let (count, wake) = self.queue.poll(most, take);
            self.wake(wake);
            count
        };
        match &self.strict {
            None => poll(),
            Some(strict) => strict.poll(poll),
        }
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

    /// Shows `look` the completions that can be polled and then those that wait, oldest first.
    pub fn inspect<R>(&self, look: impl FnOnce(Entries<'_, '_>, Entries<'_, '_>) -> R) -> R {
        self.queue.inspect(look)
    }

    pub fn expire(&self) {
        self.wake(self.queue.expire());
    }

    /// Gives how long moderation may hold the event back, if it has just begun to.
    fn wake(&self, wake: Wake) -> Option<Duration> {
        if wake == Wake::Now {
            (self.notify)();
        }
        (wake == Wake::Soon).then(|| Duration::from_nanos(self.moderation_nanos.load(Relaxed)))
    }

    /// The one way in: adds a work queue's completions, each with whether it was solicited.
    pub fn publish(
        &self,
        completions: impl Iterator<Item = (Completion, bool)>,
        slots: &Arc<Slots>,
        ledger: &Arc<Ledger>,
    ) -> Published {
        let (mut published, mut wake, mut admitted) = (Published::default(), Wake::No, 0);
        let mut producer = self.queue.producer();
        let mut stalled_qp = None;
        for (completion, solicited) in completions {
            if producer.has_room() {
                admitted += 1;
            } else {
                published.stalled += 1;
                stalled_qp = Some(completion.qpn);
            }
            wake = wake.max(producer.push(completion, solicited, || Hold::new(slots, ledger)));
        }
        // Before the lock goes: whoever polls a completion may count on its slot.
        slots.free(admitted);
        drop(producer);

        published.expire_after = self.wake(wake);
        if let Some(qpn) = stalled_qp
            && !self.has_stalled.swap(true, Relaxed)
        {
            let capacity = self.capacity();
            tracing::warn!(
                "a CQ of {capacity} entries is full, so QP {qpn} waits for a poll; hardware would overrun it"
            );
        }
        published
    }

    /// As [`Self::publish`], on a strict device. Gives `None` if the CQ has overrun.
    pub fn publish_strictly(
        &self,
        (completion, solicited): (Completion, bool),
        receipt: Receipt,
        slots: &Arc<Slots>,
    ) -> Option<Published> {
        let mut wake = None;
        self.strict.as_ref()?.publish(&completion, receipt, slots, || {
            wake = self.queue.producer().try_push(completion, solicited).ok();
            wake.is_some()
        });
        Some(Published { stalled: 0, expire_after: self.wake(wake?) })
    }

    /// Discards the failed completions of one QP that could be polled, and counts them.
    pub fn discard_failures(&self, qpn: Qpn) -> usize {
        let discard = || {
            let (places, wake) =
                self.queue.discard(|entry| entry.qpn == qpn && entry.status != Status::Success);
            self.wake(wake);
            places
        };
        self.strict.as_ref().map_or_else(|| discard().len(), |strict| strict.discard(discard))
    }

    /// Discards the completions of one QP that cannot be polled yet, and counts them.
    pub fn withdraw(&self, ledger: &Arc<Ledger>) -> usize {
        if ledger.waiting() == 0 { 0 } else { self.queue.withdraw(|hold| hold.belongs_to(ledger)) }
    }
}
