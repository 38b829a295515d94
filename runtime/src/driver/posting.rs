//! Posting work requests.

use std::sync::atomic::Ordering::Relaxed;

use rxe_core::inspect::Queue;
use rxe_core::{Cq, Qpn, RecvWr, SendWr};

use super::Engine;
use super::callers::this_thread;
use super::polling::id_of;
use crate::Result;
use crate::adapter::{Posting, QpId};
use crate::observe::recorder::{note_receive, note_refusal};
use crate::policy::Departure;

/// A QP's send queue, locked. What has been posted is sent when this is dropped or, if more posts
/// are likely to follow, together with later posts within two milliseconds.
pub struct LockedSendQueue<'a> {
    posting: Posting<'a>,
    qpn: Qpn,
    send_cq: Option<&'a Cq>,
    /// Declared after `posting`, so that it is dropped once the lock is free.
    wake: WakeIfDue<'a>,
}

impl Engine {
    /// Locks a QP's send queue. The thread must call no other verb until the result is dropped.
    #[inline]
    pub fn lock_send_queue<'a>(&'a self, qp: QpId, send_cq: Option<&'a Cq>) -> LockedSendQueue<'a> {
        LockedSendQueue { posting: self.adapter.posting(qp), qpn: qp.qpn(), send_cq, wake: WakeIfDue(self) }
    }

    #[inline]
    pub fn post_recv(&self, qp: QpId, wr: RecvWr<'_>) -> Result<()> {
        self.delay_receive(qp);
        let mut posting = self.adapter.posting(qp);
        let posted = posting.receive(wr);
        match &posted {
            Ok(()) => note_receive(qp.qpn(), 0, wr),
            Err(error) => note_refusal(qp.qpn(), wr.wr_id, Queue::Recv, error),
        }
        drop(posting);
        self.wake_if_due();
        posted
    }
}

impl LockedSendQueue<'_> {
    /// Posts a request. Fails with `ENOMEM` if the queue is full.
    #[inline]
    pub fn post(&mut self, wr: SendWr<'_>) -> Result<()> {
        let wr_id = wr.wr_id;
        self.posting.send(wr).inspect_err(|error| note_refusal(self.qpn, wr_id, Queue::Send, error))?;
        if self.wake.0.tap.is_on() {
            self.posting.inject_failure(|qpn| self.wake.0.tap.posted(qpn));
        }
        Ok(())
    }

    /// Checks that [`Self::post`] would accept `wr` after `ahead` other requests, for all-or-nothing chains.
    #[inline]
    pub fn check(&mut self, wr: &SendWr<'_>, ahead: u32) -> Result<()> {
        self.posting
            .check(wr, ahead)
            .inspect_err(|error| note_refusal(self.qpn, wr.wr_id, Queue::Send, error))
    }
}

impl Drop for LockedSendQueue<'_> {
    #[inline]
    fn drop(&mut self) {
        let engine = self.wake.0;
        let (holder, unread) = (engine.callers.holder(), engine.unread_events.load(Relaxed));
        let is_served = !engine.timer.is_asleep();
        let departure =
            engine.callers.with_own(|caller| caller.post(this_thread(), holder, unread, is_served));
        if departure == Departure::Held || departure == Departure::Gathered && self.posting.may_wait() {
            return;
        }
        let start = engine.now();
        self.posting.ring_doorbell(start);
        engine.callers.with_own(|caller| {
            if caller.is_polling() {
                let written_at = engine.written_in_background_at.load(Relaxed);
                caller.linger.post(self.send_cq.map_or(0, id_of), written_at, start);
            }
            caller.note_sent(start, engine.now());
        });
    }
}

struct WakeIfDue<'a>(&'a Engine);

impl Drop for WakeIfDue<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.wake_if_due();
    }
}
