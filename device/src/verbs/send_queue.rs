//! Posting chains of sends.

use std::sync::atomic::Ordering::Relaxed;

use super::{Payload, Qp, SendWr, Sge};
use crate::Result;

/// A chain of sends for one QP. They enter its queue when this is dropped, with no other request between them.
///
/// A chain holds no lock, so any number of them may be open, and any verb may be called meanwhile. Each
/// request in a chain has a send slot reserved.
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

    /// Adds a request. Fails with `ENOMEM` if the queue is full.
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

    /// Checks that [`Self::post`] would accept `wr` after `ahead` more requests, and reserves the slots for
    /// all of them. For chains that are all or nothing.
    pub fn check(&mut self, wr: &SendWr<'_>, ahead: u32) -> Result<()> {
        let Self { qp, requests, reserved } = self;
        let own = requests.len() as u32 + ahead.min(qp.context().limits().work_requests);
        let mut posting = qp.context().engine()?.adapter.posting(qp.id);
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
