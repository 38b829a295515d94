//! Shared receive queues, and the XRC domains that make them reachable by number.

use std::collections::hash_map::Entry;
use std::sync::{Arc, Weak};

use super::{Cq, RecvQueue, RecvWqe, Slots};
use crate::memory::PdId;
use crate::secret::Secrets;
use crate::sync::{Mutex, NumberMap, RwLock};
use crate::{EventHandler, EventKind, Limits, RecvWr, Result, Sge, ensure};

/// The size and limit of a shared receive queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SrqAttr {
    /// How many receives it holds.
    pub max_wr: u32,
    /// How many scatter entries each may have.
    pub max_sge: u32,
    /// An event is raised, once, when fewer receives than this are left. Zero is off.
    pub limit: u32,
}

pub struct Srq {
    state: Mutex<State>,
    pub(crate) pd: PdId,
    pub(crate) slots: Arc<Slots>,
    /// An XRC SRQ has its own CQ.
    pub(crate) cq: Option<Arc<Cq>>,
    events: EventHandler,
}

struct State {
    queue: RecvQueue,
    limit: u32,
}

fn check_depth(max_wr: u32, limits: &Limits) -> Result<()> {
    let most = limits.work_requests;
    ensure!((1..=most).contains(&max_wr), EINVAL, "an SRQ holds 1 to {most} receives, not {max_wr}");
    Ok(())
}

impl Srq {
    /// As in libibverbs, the limit starts off whatever `attr` says.
    pub fn new(
        pd: PdId,
        attr: SrqAttr,
        cq: Option<Arc<Cq>>,
        limits: &Limits,
        events: EventHandler,
    ) -> Result<Arc<Self>> {
        check_depth(attr.max_wr, limits)?;
        ensure!(
            attr.max_sge <= limits.sges,
            EINVAL,
            "max_sge is {}, and the most is {}",
            attr.max_sge,
            limits.sges
        );
        let queue = RecvQueue::new(attr.max_wr, attr.max_sge.max(1));
        Ok(Arc::new(Self {
            pd,
            slots: queue.slots.clone(),
            state: Mutex::new(State { queue, limit: 0 }),
            cq,
            events,
        }))
    }

    pub fn post(&self, wr: RecvWr<'_>) -> Result<()> {
        self.state.lock().queue.push(wr)
    }

    pub fn attr(&self) -> SrqAttr {
        let state = self.state.lock();
        SrqAttr { max_wr: state.queue.max_wr, max_sge: state.queue.max_sge, limit: state.limit }
    }

    /// How many receives no message has taken yet.
    pub fn available(&self) -> u32 {
        self.state.lock().queue.len()
    }

    /// Changes both or, on an error, neither.
    pub fn modify(&self, max_wr: Option<u32>, limit: Option<u32>, limits: &Limits) -> Result<()> {
        let mut state = self.state.lock();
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
    }

    pub fn find(&self, matches: impl Fn(&[Sge]) -> bool) -> Option<u64> {
        self.state.lock().queue.find(matches)
    }

    pub fn pop(&self, sges: &mut Vec<Sge>) -> Option<RecvWqe> {
        let mut state = self.state.lock();
        let wqe = state.queue.pop(sges);
        if state.queue.len() < state.limit {
            state.limit = 0;
            (self.events)(EventKind::SrqLimitReached);
        }
        wqe
    }
}

/// An XRC domain: the SRQs that its receiving QPs serve.
pub struct Xrcd {
    srqs: RwLock<NumberMap<u32, Weak<Srq>>>,
    secrets: Secrets,
}

impl Xrcd {
    pub fn new(seed: u128) -> Self {
        Self { srqs: RwLock::default(), secrets: Secrets::new(seed) }
    }

    /// Gives `srq` a number in this domain.
    pub fn add(&self, srq: &Arc<Srq>) -> u32 {
        let mut srqs = self.srqs.write();
        loop {
            let number = self.secrets.draw() >> 8;
            if let (1.., Entry::Vacant(entry)) = (number, srqs.entry(number)) {
                entry.insert(Arc::downgrade(srq));
                return number;
            }
        }
    }

    pub fn remove(&self, number: u32) {
        self.srqs.write().remove(&number);
    }

    pub fn find(&self, number: u32) -> Option<Arc<Srq>> {
        self.srqs.read().get(&number)?.upgrade()
    }

    pub fn cqs(&self) -> Vec<Arc<Cq>> {
        self.srqs.read().values().filter_map(|srq| srq.upgrade()?.cq.clone()).collect()
    }
}
