//! Checks that a peer process is alive, without involving any of its QPs.
//!
//! When nothing is answered, either the process is not running, or everything sent was for QPs that no longer
//! exist. A *ping* tells which. It is a DREQ for a connection that does not exist, which every connection
//! manager answers with a DREP, changing nothing. Its communication ids hold a QP number of each side, which
//! steers it to the right process on a shared port.
//!
//! In strict mode a ping also tells a responder how many READs and atomics its requester has in flight.

use zerocopy::network_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::FlightId;
use crate::Qpn;
use crate::cm::attribute::{DREP, DREQ};
use crate::cm::{CM_SEND, CommId, Head, Ids, Mad, mad_from};

/// These high bits mark both communication ids and the transaction id as a ping's. The transaction id's low
/// bits hold the ping's flight, and a read depth is subtracted from its mark.
const ID_MARK: u32 = 0xff00_0000;
const TRANSACTION_MARK: u64 = 0xffff << 48;

/// The start of a DREQ or DREP. All the rest is zero.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Start {
    head: Head,
    /// In a DREQ, the receiver's QP. No connection has QP 0.
    qpn: U32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ping {
    pub is_reply: bool,
    pub sender: Qpn,
    pub receiver: Qpn,
    pub(crate) flight: FlightId,
    /// If nonzero, the ping only announces this read depth, and needs no reply.
    pub(crate) read_depth: u8,
}

impl Ping {
    pub(crate) fn new(sender: Qpn, receiver: Qpn, flight: FlightId) -> Self {
        Self { is_reply: false, sender, receiver, flight, read_depth: 0 }
    }

    pub(crate) fn of_read_depth(sender: Qpn, receiver: Qpn, read_depth: u8) -> Self {
        Self { read_depth, ..Self::new(sender, receiver, FlightId(0)) }
    }

    /// Returns `None` for any other management datagram.
    pub fn parse(mad: &[u8]) -> Option<Self> {
        let (start, _) = Start::ref_from_prefix(mad).ok()?;
        let ids = start.head.ids();
        let ping = Self {
            is_reply: start.head.is(CM_SEND, DREP),
            sender: Qpn::new(ids.remote.0),
            receiver: Qpn::new(ids.local.0),
            flight: FlightId(ids.transaction & !TRANSACTION_MARK),
            read_depth: !(ids.transaction >> 48) as u8,
        };
        (ping.start().as_bytes() == start.as_bytes()).then_some(ping)
    }

    pub fn reply(self) -> Self {
        Self { is_reply: true, sender: self.receiver, receiver: self.sender, ..self }
    }

    pub fn mad(self) -> Mad {
        mad_from(&self.start())
    }

    fn start(self) -> Start {
        let ids = Ids {
            transaction: (TRANSACTION_MARK - (u64::from(self.read_depth) << 48)) | self.flight.0,
            local: CommId(ID_MARK | self.sender.get()),
            remote: CommId(ID_MARK | self.receiver.get()),
        };
        Start { head: Head::new(if self.is_reply { DREP } else { DREQ }, ids), qpn: U32::ZERO }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cm::Manager;
    use crate::{Instant, Mtu};

    #[test]
    fn a_connection_manager_that_knows_nothing_of_pings_answers_one() {
        let ping = Ping::new(Qpn::new(0x4001), Qpn::new(0x8002), FlightId(7));
        let mut manager = Manager::new(1, Mtu::Mtu1024, 0x8000..0xc000, 1);
        manager.handle_mad(Instant::default(), [192, 0, 2, 2].into(), [192, 0, 2, 1].into(), &ping.mad());
        assert_eq!(Ping::parse(&manager.poll_transmit().unwrap().mad), Some(ping.reply()));
        assert!(manager.poll_event().is_none());
    }
}
