//! Posting a chain of work requests under one lock.

mod fault;

use super::{Hca, Locked, QpId};
use crate::qp::Qp;
use crate::{Error, Instant, Limits, Qpn, RecvWr, Result, SendWr};

/// A QP's queues, locked. Unless [`Self::ring`] is called, the sends wait for the next
/// [`Hca::progress`], which is then due.
pub struct Posting<'a> {
    lane: Locked<'a>,
    qpn: Qpn,
    limits: &'a Limits,
}

impl Hca {
    #[inline]
    pub fn posting(&self, id: QpId) -> Posting<'_> {
        Posting { lane: self.lock(id.lane), qpn: id.qpn, limits: &self.limits }
    }
}

impl Posting<'_> {
    #[inline]
    fn qp(&mut self) -> Result<&mut Qp> {
        self.lane.qp(self.qpn).ok_or_else(|| Error::new(libc::EINVAL, "the QP has been destroyed"))
    }

    /// Whether [`Self::send`] would take `wr` after `ahead` others.
    #[inline]
    pub fn check(&mut self, wr: &SendWr<'_>, ahead: u32) -> Result<()> {
        let limits = self.limits;
        self.qp()?.check_send(wr, ahead, limits).map(drop)
    }

    #[inline]
    pub fn send(&mut self, wr: SendWr<'_>) -> Result<()> {
        let limits = self.limits;
        self.qp()?.post_send(wr, limits)
    }

    #[inline]
    pub fn receive(&mut self, wr: RecvWr<'_>) -> Result<()> {
        self.qp()?.post_recv(wr)
    }

    /// Whether the sends had better wait for more, to share a system call with them.
    #[inline]
    pub fn may_gather(&mut self) -> bool {
        self.qp().is_ok_and(|qp| qp.may_gather())
    }

    /// Sends now.
    pub fn ring(&mut self, now: Instant) {
        self.lane.set_time(now);
        self.lane.with(self.qpn, Qp::flush_posted);
        self.lane.run();
    }
}

impl Drop for Posting<'_> {
    #[inline]
    fn drop(&mut self) {
        self.lane.with(self.qpn, Qp::flush_posted);
        if !self.lane.out.outcomes.is_empty() {
            self.lane.publish();
        }
    }
}
