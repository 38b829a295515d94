//! Posting a chain of work requests under one lock.

use rxe_core::{Instant, Qpn, RecvWr, Result, SendWr, Urgency};

use super::{Hca, Locked, QpId};

/// A QP's queues, locked. Unless [`Self::ring`] is called, the sends wait for the next
/// [`Hca::progress`], which is then due.
pub struct Posting<'a> {
    lane: Locked<'a>,
    qpn: Qpn,
    /// Of the newest post.
    urgency: Urgency,
}

impl Hca {
    #[inline]
    pub fn posting(&self, id: QpId) -> Posting<'_> {
        Posting { lane: self.lock(id.lane), qpn: id.qpn, urgency: Urgency::Due }
    }
}

impl Posting<'_> {
    /// Whether [`Self::send`] would take `wr` after `ahead` others.
    #[inline]
    pub fn check(&mut self, wr: &SendWr<'_>, ahead: u32) -> Result<()> {
        self.lane.check_send(self.qpn, wr, ahead)
    }

    #[inline]
    pub fn send(&mut self, wr: SendWr<'_>) -> Result<()> {
        self.lane.post_send(self.qpn, wr).map(|urgency| self.urgency = urgency)
    }

    #[inline]
    pub fn receive(&mut self, wr: RecvWr<'_>) -> Result<()> {
        self.lane.post_recv(self.qpn, wr).map(|urgency| self.urgency = urgency)
    }

    /// Has the send just posted fail, if `chooses` says so of its QP.
    #[cold]
    pub fn inject_failure(&mut self, chooses: impl FnOnce(Qpn) -> bool) {
        if chooses(self.qpn) {
            self.lane.with_link(|lane, link| lane.fail_newest(self.qpn, link));
            self.urgency = Urgency::Flushed;
        }
    }

    /// Whether the newest post had better wait for more, to share a system call with them.
    #[inline]
    pub fn may_wait(&self) -> bool {
        self.urgency == Urgency::MayWait
    }

    /// Rings the doorbell: has the sends leave.
    #[inline]
    pub fn ring(&mut self, now: Instant) {
        self.lane.set_time(now);
        self.lane.run();
    }
}

impl Drop for Posting<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.urgency == Urgency::Flushed && self.lane.is_due() {
            self.lane.run();
        }
    }
}
