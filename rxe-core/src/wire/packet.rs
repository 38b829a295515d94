//! Parses and writes a packet's transport headers.

use zerocopy::network_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::headers::{self, AtomicEth, Bth, Deth};
use super::icrc::ICRC_LEN;
use crate::{Atomic, Extra, Flush, Psn, Qpn, RemoteAddress, Rkey};

const DEFAULT_PKEY: u16 = 0xffff;
const SOLICITED: u8 = 0x80;
/// The MigReq bit, which is set by a QP that has no alternate path to migrate to.
const MIGRATED: u8 = 0x40;
const ACK_REQUEST: u32 = 1 << 31;
const BECN: u32 = 1 << 30;
/// The credit code in an ACK that means end-to-end credits are not used.
const NO_CREDITS_KEPT: u8 = 0x1f;

/// The top three bits of an opcode give the service, and the other five the operation.
mod opcode {
    pub const RC: u8 = 0x00;
    pub const UC: u8 = 0x20;
    pub const UD: u8 = 0x60;
    pub const XRC: u8 = 0xa0;
    pub const CNP: u8 = 0x81;

    /// Each starts a run of six: first, middle, last, last with immediate, only, only with immediate.
    pub const SEND: u8 = 0x00;
    pub const WRITE: u8 = 0x06;
    pub const READ_REQUEST: u8 = 0x0c;
    /// Starts a run of four: first, middle, last, only.
    pub const READ_RESPONSE: u8 = 0x0d;
    pub const ACK: u8 = 0x11;
    pub const ATOMIC_ACK: u8 = 0x12;
    pub const COMPARE_SWAP: u8 = 0x13;
    pub const FETCH_ADD: u8 = 0x14;
    pub const RESERVED: u8 = 0x15;
    pub const SEND_LAST_INVALIDATE: u8 = 0x16;
    pub const SEND_ONLY_INVALIDATE: u8 = 0x17;
    pub const FLUSH: u8 = 0x1c;
    pub const ATOMIC_WRITE: u8 = 0x1d;
}

/// The transport service, with the header that it adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Rc,
    Uc,
    Ud {
        qkey: u32,
        source_qp: Qpn,
    },
    /// Only requests carry the SRQ number.
    Xrc {
        srq: u32,
    },
}

/// A packet's place in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    First,
    Middle,
    Last,
    Only,
}

impl Position {
    const ALL: [Self; 4] = [Self::First, Self::Middle, Self::Last, Self::Only];

    pub fn new(starts: bool, ends: bool) -> Self {
        match (starts, ends) {
            (true, false) => Self::First,
            (false, false) => Self::Middle,
            (false, true) => Self::Last,
            (true, true) => Self::Only,
        }
    }

    pub fn starts(self) -> bool {
        matches!(self, Self::First | Self::Only)
    }

    pub fn ends(self) -> bool {
        matches!(self, Self::Last | Self::Only)
    }

    /// Returns the offset within a run of six SEND or WRITE opcodes.
    fn encode(self, immediate: bool) -> u8 {
        [0, 1, 2, 4][self as usize] + u8::from(immediate)
    }

    fn decode(place: u8) -> (Self, bool) {
        match place {
            0 | 1 => (Self::ALL[usize::from(place)], false),
            _ => (Self::ALL[usize::from(place / 2 + 1)], place % 2 == 1),
        }
    }
}

/// A range of the responder's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reth {
    pub remote: RemoteAddress,
    pub length: u32,
}

/// Why a responder refuses a request. The values are the AETH's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nak {
    Sequence = 0,
    InvalidRequest = 1,
    RemoteAccess = 2,
    RemoteOperation = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    Ack,
    /// Receiver not ready, with the code of the time to wait.
    Rnr(u8),
    Nak(Nak),
}

/// The acknowledge extended transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aeth {
    pub syndrome: Syndrome,
    /// The count of messages that the responder has finished.
    pub msn: u32,
}

impl Aeth {
    pub const fn new(syndrome: Syndrome, msn: u32) -> Self {
        Self { syndrome, msn }
    }
}

/// The operation, with its headers. Optional ones are there exactly when the position allows them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    Send(Position, Extra),
    Write(Position, Option<Reth>, Option<u32>),
    ReadRequest(Reth),
    Atomic(RemoteAddress, Atomic),
    AtomicWrite(Reth),
    Flush(RemoteAddress, Flush),
    /// A request whose opcode InfiniBand does not define.
    Reserved,
    ReadResponse(Position, Option<Aeth>),
    Ack(Aeth),
    AtomicAck(Aeth, u64),
    /// A congestion notification.
    Cnp,
}

impl Body {
    pub fn is_response(&self) -> bool {
        matches!(self, Self::ReadResponse(..) | Self::Ack(_) | Self::AtomicAck(..))
    }

    #[inline(always)]
    fn operation(&self) -> u8 {
        match *self {
            Self::Send(Position::Only, Extra::Invalidate(_)) => opcode::SEND_ONLY_INVALIDATE,
            Self::Send(_, Extra::Invalidate(_)) => opcode::SEND_LAST_INVALIDATE,
            Self::Send(position, extra) => opcode::SEND + position.encode(extra != Extra::None),
            Self::Write(position, _, immediate) => opcode::WRITE + position.encode(immediate.is_some()),
            Self::ReadRequest(_) => opcode::READ_REQUEST,
            Self::Atomic(_, Atomic::CompareSwap { .. }) => opcode::COMPARE_SWAP,
            Self::Atomic(_, Atomic::FetchAdd(_)) => opcode::FETCH_ADD,
            Self::AtomicWrite(_) => opcode::ATOMIC_WRITE,
            Self::Flush(..) => opcode::FLUSH,
            Self::Reserved => opcode::RESERVED,
            Self::ReadResponse(position, _) => opcode::READ_RESPONSE + position as u8,
            Self::Ack(_) => opcode::ACK,
            Self::AtomicAck(..) => opcode::ATOMIC_ACK,
            Self::Cnp => opcode::CNP,
        }
    }
}

/// All the headers of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub service: Service,
    pub dest_qp: Qpn,
    pub psn: Psn,
    pub solicited: bool,
    pub ack_request: bool,
    pub body: Body,
}

/// The reason why a packet cannot be parsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("it ends within its headers or padding")]
    Truncated,
    #[error("its length is no multiple of four")]
    Unaligned,
    #[error("its transport version is {0}")]
    Version(u8),
    #[error("its P_Key is {0:#06x}")]
    Pkey(u16),
    #[error("its opcode is {0:#04x}")]
    Opcode(u8),
    #[error("its AETH syndrome is {0:#04x}")]
    Syndrome(u8),
}

impl Header {
    /// The length of the longest headers: BTH, XRCETH and AtomicETH.
    pub const MOST_BYTES: usize = 12 + 4 + 28;

    pub fn new(service: Service, dest_qp: Qpn, psn: Psn, body: Body) -> Self {
        Self { service, dest_qp, psn, solicited: false, ack_request: false, body }
    }

    /// Returns a packet's destination QP, without validating the packet.
    #[inline]
    pub fn peek_dest_qp(packet: &[u8]) -> Option<Qpn> {
        Reader(packet).take().ok().map(|bth: Bth| Qpn::new(bth.dest_qp.get()))
    }

    /// Splits a packet into headers and payload. It does not check the ICRC.
    #[inline(always)]
    pub fn parse(packet: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        if !packet.len().is_multiple_of(4) {
            return Err(Malformed::Unaligned);
        }
        let mut reader = Reader(packet);
        let bth: Bth = reader.take()?;
        if bth.flags & 0x0f != 0 {
            return Err(Malformed::Version(bth.flags & 0x0f));
        }
        // Ignore the top bit, which only distinguishes full members of a partition from limited ones.
        if bth.pkey.get() | 0x8000 != DEFAULT_PKEY {
            return Err(Malformed::Pkey(bth.pkey.get()));
        }
        let service = reader.service(bth.opcode)?;
        let body = if bth.opcode == opcode::CNP { Body::Cnp } else { reader.body(bth.opcode & 0x1f)? };
        let trailer = usize::from(bth.flags >> 4 & 3) + ICRC_LEN;
        let payload = &reader.0[..reader.0.len().checked_sub(trailer).ok_or(Malformed::Truncated)?];
        let header = Self {
            solicited: bth.flags & SOLICITED != 0,
            ack_request: bth.psn.get() & ACK_REQUEST != 0,
            ..Self::new(service, Qpn::new(bth.dest_qp.get()), Psn::new(bth.psn.get()), body)
        };
        Ok((header, payload))
    }

    /// Writes the headers for a payload of `payload_len` bytes, and returns their length.
    #[inline(always)]
    pub fn write(&self, payload_len: usize, out: &mut [u8]) -> usize {
        let service = match self.service {
            _ if self.body == Body::Cnp => 0,
            Service::Rc => opcode::RC,
            Service::Uc => opcode::UC,
            Service::Ud { .. } => opcode::UD,
            Service::Xrc { .. } => opcode::XRC,
        };
        let pad = (payload_len.wrapping_neg() % 4) as u8;
        // The RoCEv2 annex requires a CNP's MigReq to be zero.
        let migrated = if self.body == Body::Cnp { 0 } else { MIGRATED };
        let mut writer = Writer { out, len: 0 };
        writer.put(Bth {
            opcode: service | self.body.operation(),
            flags: if self.solicited { SOLICITED } else { 0 } | migrated | pad << 4,
            pkey: DEFAULT_PKEY.into(),
            dest_qp: (self.dest_qp.get() | if self.body == Body::Cnp { BECN } else { 0 }).into(),
            psn: (self.psn.get() | if self.ack_request { ACK_REQUEST } else { 0 }).into(),
        });
        match self.service {
            _ if self.body == Body::Cnp || self.body.is_response() => {}
            Service::Ud { qkey, source_qp } => {
                writer.put(Deth { qkey: qkey.into(), source_qp: source_qp.get().into() })
            }
            Service::Xrc { srq } => writer.word(srq & 0xff_ffff),
            Service::Rc | Service::Uc => {}
        }
        writer.body(&self.body);
        writer.len
    }

    /// Patches `written`, a copy of these headers, into those of the packet `count` places later in a run.
    /// Each packet of a run has `payload_len` bytes, requests no ACK and has no immediate data.
    #[inline]
    pub(crate) fn advance(&self, written: &mut [u8], count: u32, payload_len: u32) {
        if let Ok((bth, _)) = Bth::mut_from_prefix(written) {
            bth.psn.set((self.psn + count).get());
        }
        if let Body::Write(_, Some(Reth { remote, .. }), _) = self.body
            && let Ok((_, reth)) = headers::Reth::mut_from_suffix(written)
        {
            reth.addr.set(remote.addr + u64::from(count * payload_len));
        }
    }
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn take<T: FromBytes>(&mut self) -> Result<T, Malformed> {
        let (value, rest) = T::read_from_prefix(self.0).map_err(|_| Malformed::Truncated)?;
        self.0 = rest;
        Ok(value)
    }

    fn word(&mut self) -> Result<u32, Malformed> {
        self.take().map(U32::get)
    }

    #[inline]
    fn service(&mut self, code: u8) -> Result<Service, Malformed> {
        Ok(match (code & 0xe0, code & 0x1f) {
            _ if code == opcode::CNP => Service::Rc,
            (opcode::RC, _) => Service::Rc,
            (opcode::UC, ..opcode::READ_REQUEST) => Service::Uc,
            (opcode::UD, place @ ..opcode::WRITE) if Position::decode(place).0 == Position::Only => {
                let deth: Deth = self.take()?;
                Service::Ud { qkey: deth.qkey.get(), source_qp: Qpn::new(deth.source_qp.get()) }
            }
            (opcode::XRC, opcode::READ_RESPONSE..=opcode::ATOMIC_ACK) => Service::Xrc { srq: 0 },
            (opcode::XRC, _) => Service::Xrc { srq: self.word()? & 0xff_ffff },
            _ => return Err(Malformed::Opcode(code)),
        })
    }

    #[inline]
    fn body(&mut self, operation: u8) -> Result<Body, Malformed> {
        Ok(match operation {
            opcode::SEND..opcode::WRITE => {
                let (position, immediate) = Position::decode(operation - opcode::SEND);
                Body::Send(position, if immediate { Extra::Immediate(self.word()?) } else { Extra::None })
            }
            opcode::WRITE..opcode::READ_REQUEST => {
                let (position, immediate) = Position::decode(operation - opcode::WRITE);
                let reth = position.starts().then(|| self.reth()).transpose()?;
                Body::Write(position, reth, immediate.then(|| self.word()).transpose()?)
            }
            opcode::READ_REQUEST => Body::ReadRequest(self.reth()?),
            opcode::READ_RESPONSE..opcode::ACK => {
                let position = Position::ALL[usize::from(operation - opcode::READ_RESPONSE)];
                Body::ReadResponse(position, (position != Position::Middle).then(|| self.aeth()).transpose()?)
            }
            opcode::ACK => Body::Ack(self.aeth()?),
            opcode::ATOMIC_ACK => Body::AtomicAck(self.aeth()?, self.take::<U64>()?.get()),
            opcode::COMPARE_SWAP | opcode::FETCH_ADD => {
                let eth: AtomicEth = self.take()?;
                let atomic = match operation {
                    opcode::FETCH_ADD => Atomic::FetchAdd(eth.swap_or_add.get()),
                    _ => Atomic::CompareSwap { compare: eth.compare.get(), swap: eth.swap_or_add.get() },
                };
                Body::Atomic(RemoteAddress { addr: eth.addr.get(), rkey: Rkey(eth.rkey.get()) }, atomic)
            }
            opcode::SEND_LAST_INVALIDATE => Body::Send(Position::Last, Extra::Invalidate(Rkey(self.word()?))),
            opcode::SEND_ONLY_INVALIDATE => Body::Send(Position::Only, Extra::Invalidate(Rkey(self.word()?))),
            opcode::FLUSH => {
                let (feth, Reth { remote, length }) = (self.word()?, self.reth()?);
                let [global, persistent, whole_region] = FETH_BITS.map(|bit| feth & bit != 0);
                Body::Flush(remote, Flush { length, global, persistent, whole_region })
            }
            opcode::ATOMIC_WRITE => Body::AtomicWrite(self.reth()?),
            _ => Body::Reserved,
        })
    }

    fn reth(&mut self) -> Result<Reth, Malformed> {
        let reth: headers::Reth = self.take()?;
        let remote = RemoteAddress { addr: reth.addr.get(), rkey: Rkey(reth.rkey.get()) };
        Ok(Reth { remote, length: reth.length.get() })
    }

    fn aeth(&mut self) -> Result<Aeth, Malformed> {
        let word = self.word()?;
        let code = (word >> 24) as u8;
        let syndrome = match (code >> 5 & 3, code & 0x1f) {
            (0, _credits) => Syndrome::Ack,
            (1, timer) => Syndrome::Rnr(timer),
            (3, 0) => Syndrome::Nak(Nak::Sequence),
            (3, 1) => Syndrome::Nak(Nak::InvalidRequest),
            (3, 2) => Syndrome::Nak(Nak::RemoteAccess),
            (3, 3) => Syndrome::Nak(Nak::RemoteOperation),
            _ => return Err(Malformed::Syndrome(code)),
        };
        Ok(Aeth { syndrome, msn: word & 0xff_ffff })
    }
}

/// The bits of the flush extended transport header: global visibility, persistence, the whole region.
const FETH_BITS: [u32; 3] = [0x01, 0x02, 0x10];

struct Writer<'a> {
    out: &'a mut [u8],
    len: usize,
}

impl Writer<'_> {
    fn put<T: IntoBytes + Immutable>(&mut self, value: T) {
        self.out[self.len..][..size_of::<T>()].copy_from_slice(value.as_bytes());
        self.len += size_of::<T>();
    }

    fn word(&mut self, word: u32) {
        self.put(U32::new(word));
    }

    #[inline(always)]
    fn body(&mut self, body: &Body) {
        match *body {
            Body::Send(_, Extra::None) | Body::ReadResponse(_, None) | Body::Reserved => {}
            Body::Send(_, Extra::Immediate(word) | Extra::Invalidate(Rkey(word))) => self.word(word),
            Body::Write(_, reth, immediate) => {
                if let Some(reth) = reth {
                    self.reth(reth);
                }
                if let Some(word) = immediate {
                    self.word(word);
                }
            }
            Body::ReadRequest(reth) | Body::AtomicWrite(reth) => self.reth(reth),
            Body::Atomic(RemoteAddress { addr, rkey }, atomic) => {
                let (swap_or_add, compare) = match atomic {
                    Atomic::CompareSwap { compare, swap } => (swap.into(), compare.into()),
                    Atomic::FetchAdd(addend) => (addend.into(), U64::ZERO),
                };
                self.put(AtomicEth { addr: addr.into(), rkey: rkey.0.into(), swap_or_add, compare });
            }
            Body::Flush(remote, Flush { length, global, persistent, whole_region }) => {
                let bits = FETH_BITS.into_iter().zip([global, persistent, whole_region]);
                self.word(bits.map(|(bit, set)| bit * u32::from(set)).sum());
                self.reth(Reth { remote, length });
            }
            Body::ReadResponse(_, Some(aeth)) | Body::Ack(aeth) => self.aeth(aeth),
            Body::AtomicAck(aeth, original) => {
                self.aeth(aeth);
                self.put(U64::new(original));
            }
            Body::Cnp => self.put([0u8; 16]),
        }
    }

    fn reth(&mut self, Reth { remote, length }: Reth) {
        self.put(headers::Reth {
            addr: remote.addr.into(),
            rkey: remote.rkey.0.into(),
            length: length.into(),
        });
    }

    fn aeth(&mut self, aeth: Aeth) {
        let code = match aeth.syndrome {
            Syndrome::Ack => NO_CREDITS_KEPT,
            Syndrome::Rnr(timer) => 0x20 | timer & 0x1f,
            Syndrome::Nak(nak) => 0x60 | nak as u8,
        };
        self.word(u32::from(code) << 24 | aeth.msn & 0xff_ffff);
    }
}
