//! Posting a chain of work requests under one lock.

mod fault;

use super::{Hca, Locked, QpId};
use rxe_core::qp::{Cx, Qp};
use rxe_core::{Error, Instant, Limits, Qpn, RecvWr, Result, SendWr};

/// A QP's queues, locked. Unless [`Self::ring`] is called, the sends wait for the next
/// [`Hca::progress`], which is then due.
pub struct Posting<'a> {
    lane: Locked<'a>,
    qpn: Qpn,
    limits: &'a Limits,
    is_settled: bool,
}

impl Hca {
    #[inline]
    pub fn posting(&self, id: QpId) -> Posting<'_> {
        Posting { lane: self.lock(id.lane), qpn: id.qpn, limits: &self.limits, is_settled: false }
    }
}

impl Posting<'_> {
    #[inline]
    fn qp(&mut self) -> Result<&mut Qp> {
        self.is_settled = false;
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

    /// Has the sends leave now, unless `may_wait` and they had better wait for more, to share a
    /// system call with them. `now` is asked only if they leave.
    #[inline]
    pub fn ring(&mut self, may_wait: bool, now: impl FnOnce() -> Instant) {
        let gathers = self.settle() && may_wait;
        if !gathers {
            self.lane.set_time(now());
            self.lane.run();
        }
    }

    /// Schedules what has been posted, or flushes it. Gives whether it is worth gathering more.
    #[inline]
    fn settle(&mut self) -> bool {
        self.is_settled = true;
        let settle = |qp: &mut Qp, cx: &mut Cx<'_>| {
            qp.flush_posted(cx);
            qp.may_gather()
        };
        self.lane.with(self.qpn, settle) == Some(true)
    }
}

impl Drop for Posting<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.is_settled {
            self.settle();
        }
        if !self.lane.out.outcomes.is_empty() {
            self.lane.publish();
        }
    }
}
