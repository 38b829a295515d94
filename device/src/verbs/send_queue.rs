//! Posting chains of sends.

use std::sync::atomic::Ordering::Relaxed;

use super::{Payload, Qp, SendWr, Sge};
use crate::Result;
use crate::engine::{Departure, Engine, Linger};
use crate::hca::{Posting, QpId};

/// A chain of sends for one QP. They enter its queue when this is dropped, with no other request between them.
///
/// It holds no lock, so any number of chains may be open, and any verb may be called meanwhile. A request
/// that the chain has taken has a slot reserved for it.
pub struct SendQueue<'a> {
    qp: &'a Qp,
    requests: Vec<(SendWr<'static>, Copied)>,
    /// This chain's share of the QP's reserved slots.
    reserved: u32,
}

enum Copied {
    Sges(Vec<Sge>),
    Inline(Vec<u8>),
}

impl<'a> SendQueue<'a> {
    pub(super) fn new(qp: &'a Qp) -> Self {
        Self { qp, requests: Vec::new(), reserved: 0 }
    }

    /// Adds a request. A full queue gives `ENOMEM`.
    pub fn post(&mut self, wr: SendWr<'_>) -> Result<()> {
        self.check(&wr, 0)?;
        let SendWr { wr_id, operation, payload, flags, target } = wr;
        let copied = match payload {
            Payload::Sges(sges) => Copied::Sges(sges.into()),
            Payload::Inline(bytes) => Copied::Inline(bytes.into()),
            _ => return Err(crate::Error::new(libc::EOPNOTSUPP, "a chain takes SGEs or inline bytes")),
        };
        self.requests.push((SendWr { wr_id, operation, payload: Payload::Sges(&[]), flags, target }, copied));
        Ok(())
    }

    /// Whether [`Self::post`] would take `wr` after `ahead` other requests: for chains that are all or nothing.
    /// If so, their slots are reserved.
    pub fn check(&mut self, wr: &SendWr<'_>, ahead: u32) -> Result<()> {
        let Self { qp, requests, reserved } = self;
        let own = requests.len() as u32 + ahead.min(qp.context().limits().work_requests);
        let mut posting = qp.context().engine()?.hca.posting(qp.id);
        let others = qp.reserved_slots.load(Relaxed) - *reserved;
        posting.check(wr, others + own)?;
        *reserved = (own + 1).max(*reserved);
        qp.reserved_slots.store(others + *reserved, Relaxed);
        Ok(())
    }
}

impl Drop for SendQueue<'_> {
    fn drop(&mut self) {
        let Ok(mut queue) = self.qp.lock_send_queue() else { return };
        self.qp.reserved_slots.fetch_sub(self.reserved, Relaxed);
        for (wr, copied) in self.requests.drain(..) {
            let payload = match &copied {
                Copied::Sges(sges) => Payload::Sges(sges),
                Copied::Inline(bytes) => Payload::Inline(bytes),
            };
            // This fails only if the QP has been reset since, which discards its work.
            let _ = queue.post(SendWr { payload, ..wr });
        }
    }
}

/// A QP's send queue, locked. What has been posted is sent when this is dropped or, if more posts
/// are likely to follow, together with later posts within two milliseconds.
#[allow(missing_debug_implementations)]
pub struct LockedSendQueue<'a> {
    posting: Posting<'a>,
    linger: Option<&'a Linger>,
    /// After `posting`, so that it is dropped once the lock is free.
    wake: WakeIfDue<'a>,
}

impl<'a> LockedSendQueue<'a> {
    #[inline]
    pub(super) fn new(engine: &'a Engine, qp: QpId, linger: Option<&'a Linger>) -> Self {
        Self { posting: engine.hca.posting(qp), linger, wake: WakeIfDue(engine) }
    }

    /// Adds a request. A full queue gives `ENOMEM`.
    #[inline]
    pub fn post(&mut self, wr: SendWr<'_>) -> Result<()> {
        self.posting.send(wr)?;
        if self.wake.0.tap.is_on() {
            self.posting.inject_failure(|qpn| self.wake.0.tap.posted(qpn));
        }
        Ok(())
    }

    /// Whether [`Self::post`] would take `wr` after `ahead` other requests: for chains that are all or nothing.
    #[inline]
    pub fn check(&mut self, wr: &SendWr<'_>, ahead: u32) -> Result<()> {
        self.posting.check(wr, ahead)
    }
}

impl Drop for LockedSendQueue<'_> {
    #[inline]
    fn drop(&mut self) {
        let engine = self.wake.0;
        let departure = engine.departure();
        if departure != Departure::AfterEvents {
            self.posting.ring(departure == Departure::Gathered, || {
                let now = engine.now();
                self.linger.inspect(|linger| engine.note_post(linger, now));
                now
            });
        }
    }
}

pub(super) struct WakeIfDue<'a>(pub &'a Engine);

impl Drop for WakeIfDue<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.wake_if_due();
    }
}
