//! Posting a chain of work requests under one lock.

use rxe_core::{Instant, Qpn, RecvWr, Result, SendWr, Urgency};

use super::{Adapter, Locked, QpId};

/// A QP's queues, locked for posting. Unless [`Self::ring_doorbell`] is called, the sends wait for the next
/// [`Adapter::progress`], which becomes due at once.
pub struct Posting<'a> {
    lane: Locked<'a>,
    qpn: Qpn,
    /// The urgency of the newest post.
    urgency: Urgency,
}

impl Adapter {
    #[inline]
    pub fn posting(&self, id: QpId) -> Posting<'_> {
        Posting { lane: self.lock(id.lane), qpn: id.qpn, urgency: Urgency::Due }
    }
}

impl Posting<'_> {
    /// Checks that [`Self::send`] would accept `wr` after `ahead` other requests.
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

    /// Makes the newest send fail, if `chooses` returns true for its QP.
    #[cold]
    pub fn inject_failure(&mut self, chooses: impl FnOnce(Qpn) -> bool) {
        if chooses(self.qpn) {
            self.lane.with_link(|lane, link| lane.fail_newest(self.qpn, link));
            self.urgency = Urgency::Flushed;
        }
    }

    /// Returns true if the newest post should wait for later ones, to share a system call with them.
    #[inline]
    pub fn may_wait(&self) -> bool {
        self.urgency == Urgency::MayWait
    }

    /// Sends what has been posted. This is the equivalent of ringing a card's doorbell.
    #[inline]
    pub fn ring_doorbell(&mut self, now: Instant) {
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
