//! What the three pipelines of a QP work with.

use super::{QpAttr, QpType};
use crate::memory::{Accessor, KeyCache, PdId};
use crate::outbox::{Outbox, Outcome};
use crate::peer::Path;
use crate::time::ib_timeout;
use crate::wire::{Header, Wire};
use crate::{EventKind, Instant, Interval, Qpn, Route};

/// 16.8 ms. A peer in software can be off its CPU for longer than hardware would ever wait.
const LEAST_TIMEOUT: u8 = 12;

/// The settings of a QP, which its pipelines only read.
pub(crate) struct QpContext {
    pub qpn: Qpn,
    pub kind: QpType,
    pub pd: PdId,
    pub attr: QpAttr,
    pub route: Route,
    pub is_strict: bool,
}

impl QpContext {
    #[inline]
    pub fn accessor(&self) -> Accessor {
        Accessor { pd: self.pd, qpn: self.qpn }
    }

    /// How long a packet's answer is waited for. With a `timeout` of zero that is for ever.
    #[inline]
    pub fn timeout(&self) -> Interval {
        if self.attr.timeout == 0 {
            Interval::FOR_EVER
        } else {
            ib_timeout(self.attr.timeout.max(LEAST_TIMEOUT))
        }
    }

    pub(super) fn raise(&self, event: EventKind, cx: &mut Cx<'_>) {
        cx.out.outcomes.push((self.qpn, Outcome::Event(event)));
    }
}

/// What a lane lends to a QP for one call.
pub(crate) struct Cx<'a> {
    pub now: Instant,
    pub keys: &'a mut KeyCache,
    pub out: &'a mut Outbox,
    pub wire: &'a mut dyn Wire,
    pub path: &'a mut Path,
}

/// A packet whose ICRC is right.
pub struct Packet<'a> {
    pub route: &'a Route,
    pub header: Header,
    pub payload: &'a [u8],
    /// Of the IPv4 header, and the length of the whole UDP payload. They go into a datagram's GRH.
    pub(crate) identification: u16,
    pub(crate) len: usize,
}

/// A pipeline has reported an error, and the QP must now leave service.
#[derive(Debug)]
pub(super) struct Failed;
