//! Shared receive queues, and the XRC domains that make them reachable by number.

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::{Arc, Weak};

use urxe_cq::Ticket;

use super::{Cq, RecvLoans, RecvQueue, RecvWqe, Slots, Taken, Tickets};
use crate::memory::{Keys, PdId};
use crate::number_map::NumberMap;
use crate::secret::Secrets;
use crate::worst_case::granted;
use crate::{EventHandler, EventKind, Limits, Lkey, RecvWr, Result, Share, Shared, ensure};

/// The size and limit of a shared receive queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SrqAttr {
    /// How many receives the SRQ can hold.
    pub max_wr: u32,
    /// How many scatter entries each receive may have.
    pub max_sge: u32,
    /// An event is raised, once, when fewer receives than this are left. Zero is off.
    pub limit: u32,
}

pub struct Srq {
    state: Box<dyn Shared<SrqState>>,
    pub(crate) pd: PdId,
    pub(crate) slots: Arc<Slots>,
    /// An XRC SRQ has its own CQ.
    pub(crate) cq: Option<Arc<Cq>>,
    events: EventHandler,
}

/// The part of an SRQ that changes.
pub struct SrqState {
    queue: RecvQueue,
    /// The CQ tickets of the SRQ's completions that wait for room.
    waiting: Tickets,
    limit: u32,
}

fn check_depth(max_wr: u32, limits: &Limits) -> Result<()> {
    let most = limits.work_requests;
    ensure!((1..=most).contains(&max_wr), EINVAL, "an SRQ holds 1 to {most} receives, not {max_wr}");
    Ok(())
}

impl Srq {
    /// Creates an SRQ. As in libibverbs, the limit in `attr` is ignored and starts at zero.
    pub fn new(
        pd: PdId,
        attr: SrqAttr,
        cq: Option<Arc<Cq>>,
        limits: &Limits,
        keys: &Arc<Keys>,
        events: EventHandler,
        share: Share<SrqState>,
    ) -> Result<Arc<Self>> {
        check_depth(attr.max_wr, limits)?;
        ensure!(
            attr.max_sge <= limits.sges,
            EINVAL,
            "max_sge is {}, and the most is {}",
            attr.max_sge,
            limits.sges
        );
        let max_wr = granted(attr.max_wr, limits.work_requests, limits);
        let queue = RecvQueue::new(max_wr, attr.max_sge.max(1), RecvLoans::new(keys, pd, None));
        Ok(Arc::new(Self {
            pd,
            slots: queue.slots.clone(),
            state: share(SrqState { queue, waiting: Tickets::default(), limit: 0 }),
            cq,
            events,
        }))
    }

    #[inline]
    pub fn post(&self, wr: RecvWr<'_>) -> Result<()> {
        self.state.write(|state| state.queue.push(wr))
    }

    pub fn attr(&self) -> SrqAttr {
        self.state.read(|state| SrqAttr {
            max_wr: state.queue.max_wr,
            max_sge: state.queue.max_sge,
            limit: state.limit,
        })
    }

    /// How many receives no message has taken yet.
    pub fn available(&self) -> u32 {
        self.state.read(|state| state.queue.len())
    }

    /// Changes the size and the limit, or on an error neither.
    pub fn modify(&self, max_wr: Option<u32>, limit: Option<u32>, limits: &Limits) -> Result<()> {
        self.state.write(|state| {
            let (max_wr, limit) = (max_wr.unwrap_or(state.queue.max_wr), limit.unwrap_or(state.limit));
            check_depth(max_wr, limits)?;
            let used = self.slots.used();
            ensure!(
                max_wr >= used,
                EINVAL,
                "the SRQ has {used} receives outstanding, so cannot shrink to {max_wr}"
            );
            ensure!(limit <= max_wr, EINVAL, "the SRQ's limit of {limit} is above its size of {max_wr}");
            (state.queue.max_wr, state.limit) = (max_wr, limit);
            Ok(())
        })
    }

    /// Called when the SRQ is destroyed. Discards its completions that still wait for room, and returns their
    /// number.
    pub fn withdraw_waiting(&self) -> u64 {
        self.state.write(|state| std::mem::take(&mut state.waiting)).take_back(Cq::withdraw)
    }

    #[inline]
    pub(crate) fn note_waiting(&self, cq: &Arc<Cq>, tickets: Range<Ticket>, oldest: Ticket) {
        if !tickets.is_empty() {
            self.state.write(|state| state.waiting.note(cq, tickets, oldest));
        }
    }

    /// Returns the `wr_id` of a receive that no message has taken, and that uses the region `key`.
    pub(crate) fn request_using(&self, key: Lkey) -> Option<u64> {
        self.state.read(|state| state.queue.find(|sges| key.is_used_by(sges)))
    }

    #[inline]
    pub(crate) fn pop(&self, taken: &mut Taken) -> Option<RecvWqe> {
        self.state.write(|state| {
            let wqe = state.queue.pop(taken);
            if state.queue.len() < state.limit {
                state.limit = 0;
                (self.events)(EventKind::SrqLimitReached);
            }
            wqe
        })
    }
}

/// The SRQs of an XRC domain, by their numbers.
#[derive(Default)]
pub struct XrcSrqs(NumberMap<u32, Weak<Srq>>);

/// An XRC domain: the SRQs that its receiving QPs serve.
pub struct Xrcd {
    srqs: Box<dyn Shared<XrcSrqs>>,
    secrets: Secrets,
}

impl Xrcd {
    pub fn new(seed: u128, share: Share<XrcSrqs>) -> Self {
        Self { srqs: share(XrcSrqs::default()), secrets: Secrets::new(seed) }
    }

    /// Assigns `srq` a random number in this domain.
    pub fn add(&self, srq: &Arc<Srq>) -> u32 {
        self.srqs.write(|XrcSrqs(srqs)| {
            loop {
                let number = self.secrets.draw() >> 8;
                if let (1.., Entry::Vacant(entry)) = (number, srqs.entry(number)) {
                    entry.insert(Arc::downgrade(srq));
                    return number;
                }
            }
        })
    }

    pub fn remove(&self, number: u32) {
        self.srqs.write(|XrcSrqs(srqs)| srqs.remove(&number));
    }

    pub(crate) fn find(&self, number: u32) -> Option<Arc<Srq>> {
        self.srqs.read(|XrcSrqs(srqs)| srqs.get(&number)?.upgrade())
    }
}
