//! The kinds of packet that a `drop` fault can select.

use crate::wire::{Body, Header, Syndrome};
use crate::{Qpn, TransportMad};

/// The offset of the attribute id in a management datagram.
const MAD_ATTRIBUTE: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Any,
    Send,
    Write,
    Read,
    ReadResponse,
    Atomic,
    AtomicAck,
    Ack,
    Nak,
    RnrNak,
    Cnp,
    Hello,
    /// A management datagram with this attribute id, or with any if `None`.
    Cm(Option<u16>),
}

impl Kind {
    pub const NAMES: [(&str, Self); 22] = [
        ("any", Self::Any),
        ("send", Self::Send),
        ("write", Self::Write),
        ("read", Self::Read),
        ("read-response", Self::ReadResponse),
        ("atomic", Self::Atomic),
        ("atomic-ack", Self::AtomicAck),
        ("ack", Self::Ack),
        ("nak", Self::Nak),
        ("rnr-nak", Self::RnrNak),
        ("cnp", Self::Cnp),
        ("hello", Self::Hello),
        ("cm", Self::Cm(None)),
        ("cm-req", Self::Cm(Some(0x10))),
        ("cm-mra", Self::Cm(Some(0x11))),
        ("cm-rej", Self::Cm(Some(0x12))),
        ("cm-rep", Self::Cm(Some(0x13))),
        ("cm-rtu", Self::Cm(Some(0x14))),
        ("cm-dreq", Self::Cm(Some(0x15))),
        ("cm-drep", Self::Cm(Some(0x16))),
        ("cm-sidr-req", Self::Cm(Some(0x17))),
        ("cm-sidr-rep", Self::Cm(Some(0x18))),
    ];

    /// Returns the most specific kind that matches a packet.
    pub fn of(header: &Header, payload: &[u8]) -> Self {
        match header.body {
            _ if header.dest_qp == Qpn::GSI
                && matches!(TransportMad::parse(payload), Some(TransportMad::Hello(_))) =>
            {
                Self::Hello
            }
            _ if header.dest_qp == Qpn::GSI => {
                let attribute = payload.get(MAD_ATTRIBUTE..).and_then(|rest| rest.first_chunk());
                Self::Cm(attribute.map(|&bytes| u16::from_be_bytes(bytes)))
            }
            Body::Send(..) => Self::Send,
            Body::Write(..) | Body::AtomicWrite(_) => Self::Write,
            Body::ReadRequest(_) => Self::Read,
            Body::ReadResponse(..) => Self::ReadResponse,
            Body::Atomic(..) => Self::Atomic,
            Body::AtomicAck(..) => Self::AtomicAck,
            Body::Ack(aeth) => match aeth.syndrome {
                Syndrome::Ack => Self::Ack,
                Syndrome::Nak(_) => Self::Nak,
                Syndrome::Rnr(_) => Self::RnrNak,
            },
            Body::Cnp => Self::Cnp,
            _ => Self::Any,
        }
    }

    pub fn includes(self, other: Self) -> bool {
        self == other || matches!((self, other), (Self::Any, _) | (Self::Cm(None), Self::Cm(_)))
    }

    pub fn name(self) -> &'static str {
        Self::NAMES.iter().find(|&&(_, kind)| kind == self).map_or("other", |&(name, _)| name)
    }
}
