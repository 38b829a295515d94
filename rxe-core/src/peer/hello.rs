//! How two urxe processes recognise each other, and agree on extensions to the standard.
//!
//! A *hello* is a management datagram of a vendor's class. Another stack has no agent for that class
//! and drops it, and so is only ever sent standard packets. A urxe answers with a hello of its own.
//! Both ends then resend selectively and attach [reports](crate::wire::Report) to their ACKs.

use urxe_route::{VENDOR_ATTRIBUTE, VENDOR_CLASS};
use zerocopy::network_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::cm::{CommId, Head, Ids, Mad, mad_from};
use crate::{Instant, Interval, Qpn};

/// Base version 1, the class, its version 1, and the method Send, which asks no stack for a response.
const VENDOR_SEND: [u8; 4] = [1, VENDOR_CLASS, 1, 0x03];
/// Distinguishes a hello from another vendor's use of the class. A new format must change the last byte.
const SIGNATURE: [u8; 8] = *b"urxe\0\0\0\x01";
const IS_REPLY: u32 = 1;
const DELAYS_ACKS: u32 = 2;
/// A hello may be lost, so it is sent this many times before the peer counts as another stack. The wait
/// starts at `FIRST_WAIT` and quadruples each time.
const TRIES: u32 = 6;
const FIRST_WAIT: Interval = Interval::from_millis(10);

/// The start of the datagram. All the rest is zero.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Start {
    /// The communication ids hold a QP number of each side, which steers the hello to the right process on a
    /// shared port.
    head: Head,
    signature: [u8; 8],
    flags: U32,
    receive_window: U32,
}

/// The features that a urxe process announces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Features {
    /// True if the process acknowledges, after a short delay, messages that request no ACK.
    pub delays_acks: bool,
    /// How many bytes of the process's socket buffer peers may fill.
    pub receive_window: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    pub(crate) is_reply: bool,
    pub(crate) sender: Qpn,
    pub(crate) receiver: Qpn,
    pub(crate) features: Features,
}

impl Hello {
    /// Returns None for any other management datagram.
    pub(super) fn parse(mad: &[u8]) -> Option<Self> {
        let (start, _) = Start::ref_from_prefix(mad).ok()?;
        let is_hello = start.head.is(VENDOR_SEND, VENDOR_ATTRIBUTE) && start.signature == SIGNATURE;
        let (ids, flags) = (start.head.ids(), start.flags.get());
        is_hello.then(|| Self {
            is_reply: flags & IS_REPLY != 0,
            sender: Qpn::new(ids.remote.0),
            receiver: Qpn::new(ids.local.0),
            features: Features {
                delays_acks: flags & DELAYS_ACKS != 0,
                receive_window: start.receive_window.get(),
            },
        })
    }

    pub(crate) fn reply(self, features: Features) -> Self {
        Self { is_reply: true, sender: self.receiver, receiver: self.sender, features }
    }

    pub(crate) fn mad(self) -> Mad {
        let flag = |is_set: bool, flag: u32| if is_set { flag } else { 0 };
        let ids =
            Ids { transaction: 0, local: CommId(self.sender.get()), remote: CommId(self.receiver.get()) };
        mad_from(&Start {
            head: Head::new(VENDOR_ATTRIBUTE, ids).in_class(VENDOR_SEND),
            signature: SIGNATURE,
            flags: (flag(self.is_reply, IS_REPLY) | flag(self.features.delays_acks, DELAYS_ACKS)).into(),
            receive_window: self.features.receive_window.into(),
        })
    }
}

/// When to send a hello to a peer that has not answered one.
#[derive(Default)]
pub(super) struct HelloTimer {
    tries: u32,
    next: Instant,
    /// True if the peer has been silent since the last try. Retrying then would only use up the tries.
    is_unheard: bool,
}

impl HelloTimer {
    #[inline]
    pub fn heard(&mut self) {
        self.is_unheard = false;
    }

    /// Returns true if a hello should be sent now, and counts it as sent.
    #[inline]
    pub fn take(&mut self, now: Instant) -> bool {
        let is_due = self.tries < TRIES && !self.is_unheard && self.next <= now;
        if is_due {
            *self = Self {
                tries: self.tries + 1,
                next: now + FIRST_WAIT * (1 << (2 * self.tries)),
                is_unheard: true,
            };
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Mtu;
    use crate::cm::Manager;

    const HELLO: Hello = Hello {
        is_reply: false,
        sender: Qpn::new(0x4001),
        receiver: Qpn::new(0x8002),
        features: Features { delays_acks: true, receive_window: 141_994 },
    };

    #[test]
    fn a_hello_parses_back_and_another_vendors_datagram_does_not() {
        let mut mad = HELLO.mad();
        assert_eq!(Hello::parse(&mad), Some(HELLO));
        mad[32] ^= 1;
        assert_eq!(Hello::parse(&mad), None);
    }

    #[test]
    fn a_connection_manager_that_knows_nothing_of_hellos_drops_one() {
        let mut manager = Manager::new(1, Mtu::Mtu1024, 0x8000..0xc000, 1);
        manager.handle_mad(Instant::default(), [192, 0, 2, 2].into(), [192, 0, 2, 1].into(), &HELLO.mad());
        assert!(manager.poll_transmit().is_none() && manager.poll_event().is_none());
    }
}
