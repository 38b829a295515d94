//! Which process of a host a packet is for.

/// Offsets of the big-endian words that decide a packet's addressee, from the start of the BTH. On QP 1 a DETH and a
/// MAD follow that.
pub mod offset {
    pub const DEST_QP: usize = 4;
    pub const MAD: usize = 20;
    pub const TRANSACTION: usize = MAD + 8;
    pub const ATTRIBUTE: usize = MAD + 16;
    /// The sender's communication id, or a SIDR request id.
    pub const LOCAL_ID: usize = MAD + 24;
    pub const REMOTE_ID: usize = MAD + 28;
    pub const SERVICE: usize = MAD + 36;
}

/// The connection manager's messages, as the top half of the word at [`offset::ATTRIBUTE`].
pub mod attribute {
    pub const MASK: u32 = 0xffff << 16;
    pub const REQ: u32 = 0x10 << 16;
    pub const REJ: u32 = 0x12 << 16;
    pub const SIDR_REQ: u32 = 0x17 << 16;
    pub const SIDR_REP: u32 = 0x18 << 16;
}

pub const QP_MASK: u32 = 0xff_ffff;
/// The QP of the connection manager, which every process has.
pub const GSI: u32 = 1;
const CM_CLASS: u8 = 0x07;
/// The management class of the MADs that two urxe QPs exchange. Other stacks drop them.
pub const VENDOR_CLASS: u8 = 0x0f;
/// The attribute id of [`VENDOR_CLASS`] MADs. They have the sender's QP number at [`offset::LOCAL_ID`] and
/// the receiver's at [`offset::REMOTE_ID`].
pub const VENDOR_ATTRIBUTE: u16 = 0xff01;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addressee {
    /// The owner of this QP number. The low 24 bits of a communication id are a QP number of its process too.
    Qp(u32),
    /// The process that has bound this service, which is the low half of a service id.
    Listener(u32),
    /// The listener whose connection request this REJ withdraws. urxe puts the service in the REJ's
    /// transaction id.
    Withdrawal(u32),
    /// The packet is malformed, or a MAD of an unknown kind.
    Anyone,
}

impl Addressee {
    #[inline]
    pub fn of(packet: &[u8]) -> Self {
        match word(packet, offset::DEST_QP).map(|word| word & QP_MASK) {
            None => Self::Anyone,
            Some(GSI) => Self::of_mad(packet.get(offset::MAD..).unwrap_or_default()),
            Some(qp) => Self::Qp(qp),
        }
    }

    pub fn of_mad(mad: &[u8]) -> Self {
        let word = |at| word(mad, at - offset::MAD);
        let parse = || {
            let (class, kind) = (*mad.get(1)?, word(offset::ATTRIBUTE)? & attribute::MASK);
            let is_vendors = class == VENDOR_CLASS && kind >> 16 == u32::from(VENDOR_ATTRIBUTE);
            Some(match (kind, word(offset::REMOTE_ID)?) {
                _ if class != CM_CLASS && !is_vendors => Self::Anyone,
                (attribute::REQ | attribute::SIDR_REQ, _) => Self::Listener(word(offset::SERVICE)?),
                (attribute::SIDR_REP, _) => Self::Qp(word(offset::LOCAL_ID)? & QP_MASK),
                (attribute::REJ, 0) => Self::Withdrawal(word(offset::TRANSACTION)?),
                (_, id) => Self::Qp(id & QP_MASK),
            })
        };
        parse().unwrap_or(Self::Anyone)
    }

    /// A QP number of the receiving process, or [`GSI`] if the packet does not tell one.
    #[inline]
    pub fn qp(self) -> u32 {
        if let Self::Qp(qp) = self { qp } else { GSI }
    }
}

#[inline]
fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}
