//! Posting work requests. Sends leave with the next [`Lane::transmit`].

use super::Lane;
use crate::qp::Qp;
use crate::wire::Wire;
use crate::{Error, Payload, Qpn, RecvWr, Result, SendWr};

#[cold]
fn destroyed() -> Error {
    Error::new(libc::EINVAL, "the QP has been destroyed")
}

impl Lane {
    /// Whether [`Self::post_send`] would take `wr` after `ahead` others.
    #[inline]
    pub fn check_send(&self, qpn: Qpn, wr: &SendWr<'_>, ahead: u32) -> Result<()> {
        self.qp(qpn).ok_or_else(destroyed)?.check_send(wr, ahead, &self.limits)
    }

    #[inline]
    pub fn post_send(&mut self, qpn: Qpn, wr: SendWr<'_>) -> Result<()> {
        let (qp, place) = &mut **self.qps.get_mut(&qpn).ok_or_else(destroyed)?;
        if let (Some(uses), Payload::Sges(sges)) = (&mut self.uses, wr.payload) {
            uses.posted(qpn, sges);
        }
        qp.post_send(wr, &self.limits)?;
        self.unsettled.extend(place.unsettle().then_some(qpn));
        Ok(())
    }

    #[inline]
    pub fn post_recv(&mut self, qpn: Qpn, wr: RecvWr<'_>) -> Result<()> {
        let (qp, place) = &mut **self.qps.get_mut(&qpn).ok_or_else(destroyed)?;
        self.uses.iter_mut().for_each(|uses| uses.posted(qpn, wr.sges));
        qp.post_recv(wr)?;
        self.unsettled.extend((qp.has_failed() && place.unsettle()).then_some(qpn));
        Ok(())
    }

    /// Whether what is posted to a QP is flushed, which the program may poll for at once.
    #[inline]
    pub fn has_failed(&self, qpn: Qpn) -> bool {
        self.qp(qpn).is_some_and(Qp::has_failed)
    }

    /// Whether a QP's newest send had better wait for later ones, to share a system call with them.
    #[inline]
    pub fn may_gather(&self, qpn: Qpn) -> bool {
        self.qp(qpn).is_some_and(Qp::may_gather)
    }

    /// Has the send just posted fail, as an injected fault.
    pub fn fail_newest(&mut self, qpn: Qpn, wire: &mut dyn Wire) {
        self.with(qpn, wire, Qp::fail_newest);
    }
}
