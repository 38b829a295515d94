//! Posting work requests. Sends leave with the next [`Lane::transmit`].

use super::Lane;
use crate::qp::Qp;
use crate::wire::Wire;
use crate::{Error, Payload, Qpn, RecvWr, Result, SendWr};

/// How soon a post needs [`Lane::transmit`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    /// The post should wait for later ones, to share a system call with them.
    MayWait,
    Due,
    /// The QP has failed, and the program may poll for the flush as soon as the post returns.
    Flushed,
}

#[cold]
fn destroyed() -> Error {
    Error::new(libc::EINVAL, "the QP has been destroyed")
}

impl Lane {
    /// Checks that [`Self::post_send`] would accept `wr` after `ahead` other requests.
    #[inline]
    pub fn check_send(&mut self, qpn: Qpn, wr: &SendWr<'_>, ahead: u32) -> Result<()> {
        let (qp, _) = &mut **self.qps.get_mut(&qpn).ok_or_else(destroyed)?;
        qp.check_send(wr, ahead, &self.limits)
    }

    #[inline]
    pub fn post_send(&mut self, qpn: Qpn, wr: SendWr<'_>) -> Result<Urgency> {
        let (qp, place) = &mut **self.qps.get_mut(&qpn).ok_or_else(destroyed)?;
        if let (Some(uses), Payload::Sges(sges)) = (&mut self.uses, wr.payload) {
            uses.posted(qpn, sges);
        }
        qp.post_send(wr, &self.limits)?;
        if let Some(worst_case) = &mut self.out.worst_case {
            qp.hold_newest(worst_case);
        }
        place.mark_dirty(qpn, &mut self.dirty);
        Ok(if qp.has_failed() {
            Urgency::Flushed
        } else if qp.may_gather() {
            Urgency::MayWait
        } else {
            Urgency::Due
        })
    }

    #[inline]
    pub fn post_recv(&mut self, qpn: Qpn, wr: RecvWr<'_>) -> Result<Urgency> {
        let (qp, place) = &mut **self.qps.get_mut(&qpn).ok_or_else(destroyed)?;
        if let Some(uses) = &mut self.uses {
            uses.posted(qpn, wr.sges);
        }
        qp.post_recv(wr)?;
        if !qp.has_failed() {
            return Ok(Urgency::MayWait);
        }
        place.mark_dirty(qpn, &mut self.dirty);
        Ok(Urgency::Flushed)
    }

    /// Makes the newest send fail, as an injected fault.
    pub fn fail_newest(&mut self, qpn: Qpn, wire: &mut dyn Wire) {
        self.with(qpn, wire, Qp::fail_newest);
    }
}
