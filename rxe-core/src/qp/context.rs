//! What the three pipelines of a QP work with.

use super::{QpAttr, QpType};
use crate::memory::{Accessor, KeyCache, PdId};
use crate::outbox::{Outbox, Outcome};
use crate::peer::{Hello, Path};
use crate::time::ib_timeout;
use crate::wire::{Header, Wire};
use crate::{EventKind, Instant, Interval, Ping, Qpn, Route};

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

    #[cold]
    pub fn send_hello(&self, cx: &mut Cx<'_>) {
        let hello = Hello {
            is_reply: false,
            sender: self.qpn,
            receiver: self.attr.dest_qpn,
            features: cx.out.features,
        };
        cx.out.send_mad(cx.wire, &self.route, &hello.mad());
    }

    #[cold]
    pub fn send_ping(&self, ping: impl FnOnce(Qpn, Qpn) -> Ping, cx: &mut Cx<'_>) {
        cx.out.send_mad(cx.wire, &self.route, &ping(self.qpn, self.attr.dest_qpn).mad());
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
    pub(crate) socket: SocketState,
}

/// How the socket was doing when a packet was read from it. Flow control goes by this.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SocketState {
    /// How long the packet had lain there.
    pub wait: Interval,
    /// Whether the socket has dropped packets just before, for want of room.
    pub has_overflowed: bool,
}

/// A pipeline has reported an error, and the QP must now leave service.
#[derive(Debug)]
pub(super) struct Failed;
