//! What the three pipelines of a QP work with.

use super::QpContext;
use crate::memory::KeyCache;
use crate::outbox::{Outbox, Outcome};
use crate::peer::{Hello, Path};
use crate::wire::{Header, Wire};
use crate::{EventKind, Instant, Interval, Ping, Qpn, Route};

impl QpContext {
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

/// A received packet with a valid ICRC.
pub struct Packet<'a> {
    pub route: &'a Route,
    pub header: Header,
    pub payload: &'a [u8],
    /// The IPv4 identification. This and `len`, the length of the UDP payload, go into a datagram's GRH.
    pub(crate) identification: u16,
    pub(crate) len: usize,
    pub(crate) socket: SocketState,
}

/// The state of the socket when a packet was read from it, which flow control uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SocketState {
    /// How long the packet waited in the socket.
    pub wait: Interval,
    /// True if the socket has recently dropped packets because its buffer was full.
    pub has_overflowed: bool,
}

/// A pipeline has reported an error, and the QP must now enter an error state.
#[derive(Debug)]
pub(super) struct Failed;
