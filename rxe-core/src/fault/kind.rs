//! The kinds of packet that a fault can aim at.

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
    /// A management datagram with this attribute, or with any.
    Cm(Option<u16>),
}

impl Kind {
    pub const NAMES: [(&str, Self); 21] = [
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
}
