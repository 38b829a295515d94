//! Serving the sockets in a program's polls.

use std::sync::atomic::Ordering::Relaxed;

use rxe_core::Cq;

use super::Engine;
use super::callers::this_thread;
use super::channel::Deferral;
use crate::adapter::Poller;
use crate::policy::CqId;

#[inline]
pub(super) fn id_of(cq: &Cq) -> CqId {
    std::ptr::from_ref(cq).addr()
}

impl Engine {
    /// Polls `cq`, serving the sockets if that is due. `take` takes completions and returns their count, and
    /// may call any verb.
    #[inline]
    pub fn poll(&self, cq: &Cq, take: impl FnMut() -> usize) -> usize {
        self.poll_for(id_of(cq), Some(Poller::new(this_thread(), cq)), take)
    }

    #[inline]
    pub(super) fn poll_for(
        &self,
        id: CqId,
        poller: Option<Poller>,
        mut take: impl FnMut() -> usize,
    ) -> usize {
        let (mut count, start) = (take(), self.now());
        let (mut end, mut has_received) = (start, false);
        if let Some(round) =
            self.callers.with_own(|caller| caller.poll(count > 0, self.callers.own_role(), start))
        {
            let deferral = Deferral::begin();
            let outcome = self.round(round, poller);
            drop(deferral);
            (end, has_received) = (outcome.ended_at, outcome.has_received);
            if count == 0 {
                count = take();
            }
        } else if count == 0 && self.adapter.deadline() <= start {
            let (holder, unread) = (self.callers.holder(), self.unread_events.load(Relaxed));
            if self.callers.with_own(|caller| caller.sends_held(holder, unread)) {
                self.adapter.progress(start);
                self.wake_if_due();
            }
        }
        self.yield_if_idle(id, count > 0 || has_received, start..end);
        count
    }

    /// Called when a poll of `cq` has found completions. May [keep serving](crate::policy::Linger) the
    /// sockets until an expected RDMA WRITE arrives.
    #[inline]
    pub fn linger(&self, cq: &Cq) {
        let stay = self.callers.with_own(|caller| {
            caller.linger.is_pending().then(|| caller.linger.complete(id_of(cq), self.now())).flatten()
        });
        let Some(stay) = stay else { return };
        let has_write = || self.written_at.load(Relaxed) >= stay.start;
        while !has_write() && self.now() < stay.end {
            self.poll(cq, || 0);
        }
        self.callers.with_own(|caller| caller.linger.end_stay(has_write()));
        if !has_write() {
            self.release_lease();
        }
    }

    /// Called when a CQ is armed, which means that this thread is about to sleep.
    pub fn note_arm(&self) {
        let role = self.callers.own_role();
        if self.callers.with_own(|caller| caller.arm(role)) {
            self.release_lease();
        }
    }
}
