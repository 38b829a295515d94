//! The management datagrams of the CM class (InfiniBand volume 1, chapter 12, and annex A11).

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{
    FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned, transmute, transmute_ref,
};

use super::{CommId, Ece, Error, Offer, Path, Reason, Service, Transport};
use crate::{Mtu, Psn, Qpn};

/// One management datagram, as QP 1 carries it.
pub type Mad = [u8; 256];

/// Base version 1, the CM class, its version 2, and the method Send.
pub(crate) const CM_SEND: [u8; 4] = [1, 0x07, 2, 0x03];
const DEFAULT_PKEY: u16 = 0xffff;
const PERMISSIVE_LID: u16 = 0xffff;
/// The time that each side may take to answer, as a timeout exponent. This is Linux's value: 4.3 s.
pub(super) const RESPONSE_TIMEOUT: u8 = 20;
pub(super) const MAX_RETRIES: u8 = 15;
/// The extra time that an MRA asks for, as a timeout exponent: 69 s.
pub(super) const SERVICE_TIMEOUT: u8 = 24;

macro_rules! views {
    ($($view:item)*) => {$(
        #[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
        #[repr(C)]
        $view
    )*};
}

views! {
    pub(crate) struct Header {
        class_and_method: [u8; 4],
        status: U32,
        pub transaction: U64,
        attribute: U16,
        reserved: U16,
        /// The ECE options in a REQ or REP.
        modifier: U32,
    }

    /// A 32-bit word that holds a 24-bit field and an 8-bit field.
    struct Split {
        high: [u8; 3],
        low: u8,
    }

    /// The IP addressing header at the start of a request's private data (annex A11).
    pub(super) struct IpHeader {
        version: u8,
        ip_version: u8,
        source_port: U16,
        source: [u8; 16],
        destination: [u8; 16],
    }

    struct PathRecord {
        local_lid: U16,
        remote_lid: U16,
        local_gid: [u8; 16],
        remote_gid: [u8; 16],
        flow_label_and_rate: U32,
        traffic_class: u8,
        hop_limit: u8,
        service_level: u8,
        ack_timeout: u8,
    }

    pub(super) struct Req {
        pub header: Header,
        sender: U32,
        vendor_id: U32,
        service: U64,
        pub guid: U64,
        reserved: U32,
        qkey: U32,
        qpn_and_responder_resources: Split,
        eecn_and_initiator_depth: Split,
        /// The low byte: response timeout (5 bits), transport (2), flow control (1).
        remote_eecn_and_transport: Split,
        /// The low byte: response timeout (5 bits), retry count (3).
        psn_and_retry_count: Split,
        pkey: U16,
        mtu_and_rnr_retry_count: u8,
        /// CM retries (4 bits), SRQ (1), extended transport (3).
        retries_and_srq: u8,
        primary: PathRecord,
        alternate: PathRecord,
        pub ip: IpHeader,
        private_data: [u8; 56],
    }

    /// The common start of every message except a REQ and the SIDR messages.
    pub(crate) struct Head {
        pub header: Header,
        sender: U32,
        receiver: U32,
    }

    pub(super) struct Mra {
        pub head: Head,
        answers: u8,
        service_timeout: u8,
        private_data: [u8; 222],
    }

    pub(super) struct Rej {
        pub head: Head,
        answers: u8,
        information_len: u8,
        reason: U16,
        information: [u8; 72],
        pub private_data: [u8; Rej::PRIVATE_DATA],
    }

    pub(super) struct Rep {
        pub head: Head,
        qkey: U32,
        qpn_and_vendor_high: Split,
        eecn_and_vendor_middle: Split,
        psn_and_vendor_low: Split,
        responder_resources: u8,
        initiator_depth: u8,
        /// ACK delay (5 bits), failover (2), flow control (1).
        delay_and_flow_control: u8,
        rnr_retry_count_and_srq: u8,
        pub guid: U64,
        private_data: [u8; 196],
    }

    /// An RTU or a DREP.
    pub(super) struct Bare {
        pub head: Head,
        private_data: [u8; 224],
    }

    pub(super) struct Dreq {
        pub head: Head,
        receiver_qpn: Split,
        private_data: [u8; 220],
    }

    pub(super) struct SidrReq {
        pub header: Header,
        sender: U32,
        pkey: U16,
        reserved: U16,
        service: U64,
        pub ip: IpHeader,
        pub private_data: [u8; 180],
    }

    pub(super) struct SidrRep {
        header: Header,
        receiver: U32,
        pub status: u8,
        information_len: u8,
        vendor_high: U16,
        qpn_and_vendor_low: Split,
        service: U64,
        qkey: U32,
        information: [u8; 72],
        private_data: [u8; SidrRep::PRIVATE_DATA],
    }
}

pub(crate) mod attribute {
    pub const REQ: u16 = 0x10;
    pub const MRA: u16 = 0x11;
    pub const REJ: u16 = 0x12;
    pub const REP: u16 = 0x13;
    pub const RTU: u16 = 0x14;
    pub const DREQ: u16 = 0x15;
    pub const DREP: u16 = 0x16;
    pub const SIDR_REQ: u16 = 0x17;
    pub const SIDR_REP: u16 = 0x18;
}

/// A MAD, viewed as what its header says it is.
#[derive(Clone, Copy)]
pub(super) enum Message<'a> {
    Req(&'a Req),
    Mra(&'a Mra),
    Rej(&'a Rej),
    Rep(&'a Rep),
    Rtu(&'a Bare),
    Dreq(&'a Dreq),
    Drep(&'a Bare),
    SidrReq(&'a SidrReq),
    SidrRep(&'a SidrRep),
}

/// Returns true if `mad` is an RTU, which tells the passive end that its connection is established.
pub fn is_ready_to_use(mad: &Mad) -> bool {
    matches!(Message::parse(mad), Some(Message::Rtu(_)))
}

impl<'a> Message<'a> {
    /// Returns `None` for another management class, and for the alternate-path messages, which IP routing
    /// makes useless.
    pub fn parse(mad: &'a Mad) -> Option<Self> {
        let (header, _) = Header::ref_from_prefix(mad).ok()?;
        if header.class_and_method != CM_SEND {
            return None;
        }
        Some(match header.attribute.get() {
            attribute::REQ => Self::Req(transmute_ref!(mad)),
            attribute::MRA => Self::Mra(transmute_ref!(mad)),
            attribute::REJ => Self::Rej(transmute_ref!(mad)),
            attribute::REP => Self::Rep(transmute_ref!(mad)),
            attribute::RTU => Self::Rtu(transmute_ref!(mad)),
            attribute::DREQ => Self::Dreq(transmute_ref!(mad)),
            attribute::DREP => Self::Drep(transmute_ref!(mad)),
            attribute::SIDR_REQ => Self::SidrReq(transmute_ref!(mad)),
            attribute::SIDR_REP => Self::SidrRep(transmute_ref!(mad)),
            _ => return None,
        })
    }
}

/// The identifiers that tie a message to its connection, from this side's view.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ids {
    pub transaction: u64,
    pub local: CommId,
    /// Zero until the peer has sent its id.
    pub remote: CommId,
}

/// The message that an MRA or a REJ answers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Answers {
    Req,
    Rep,
    Other,
}

/// Returns a MAD that begins with `start` and is padded with zeros.
pub(crate) fn mad_from<T: IntoBytes + Immutable>(start: &T) -> Mad {
    let mut mad = [0; size_of::<Mad>()];
    mad[..size_of::<T>()].copy_from_slice(start.as_bytes());
    mad
}

fn padded<const N: usize>(data: &[u8]) -> Result<[u8; N], Error> {
    let mut field = [0; N];
    field.get_mut(..data.len()).ok_or(Error::PrivateDataTooLong(N))?.copy_from_slice(data);
    Ok(field)
}

impl Split {
    fn new(high: u32, low: u8) -> Self {
        transmute!(U32::new(high << 8 | u32::from(low)))
    }

    fn high(self) -> u32 {
        let word: U32 = transmute!(self);
        word.get() >> 8
    }
}

impl Header {
    fn new(attribute: u16, transaction: u64) -> Self {
        let (attribute, transaction) = (attribute.into(), transaction.into());
        Self { class_and_method: CM_SEND, transaction, attribute, ..Self::new_zeroed() }
    }
}

impl Head {
    pub fn new(attribute: u16, ids: Ids) -> Self {
        let header = Header::new(attribute, ids.transaction);
        Self { header, sender: ids.local.0.into(), receiver: ids.remote.0.into() }
    }

    /// Returns the same head with another management class and method.
    pub fn in_class(self, class_and_method: [u8; 4]) -> Self {
        Self { header: Header { class_and_method, ..self.header }, ..self }
    }

    pub fn is(&self, class_and_method: [u8; 4], attribute: u16) -> bool {
        self.header.class_and_method == class_and_method && self.header.attribute == attribute
    }

    /// Returns the ids from the receiver's view.
    pub fn ids(&self) -> Ids {
        Ids { local: CommId(self.receiver.get()), ..request_ids(&self.header, self.sender) }
    }
}

fn request_ids(header: &Header, sender: U32) -> Ids {
    Ids { transaction: header.transaction.get(), local: CommId(0), remote: CommId(sender.get()) }
}

impl IpHeader {
    fn new(path: &Path) -> Self {
        // Unlike in a GID, an IPv4 address follows twelve zeros.
        let bytes = |address: SocketAddr| match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_compatible().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        Self {
            version: 0,
            ip_version: if path.remote.is_ipv4() { 4 << 4 } else { 6 << 4 },
            source_port: path.local.port().into(),
            source: bytes(path.local),
            destination: bytes(path.remote),
        }
    }

    /// Returns `None` if this is not a valid IP addressing header. The addresses in it are ignored in favour
    /// of the packet's own.
    pub fn source_port(&self) -> Option<u16> {
        (self.version == 0 && matches!(self.ip_version >> 4, 4 | 6)).then(|| self.source_port.get())
    }
}

impl PathRecord {
    fn new(path: &Path) -> Self {
        let gid = |address: SocketAddr| -> Ipv6Addr {
            match address.ip() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                IpAddr::V6(ip) => ip,
            }
        };
        Self {
            local_lid: PERMISSIVE_LID.into(),
            remote_lid: PERMISSIVE_LID.into(),
            local_gid: gid(path.local).octets(),
            remote_gid: gid(path.remote).octets(),
            flow_label_and_rate: (path.flow_label << 12).into(),
            traffic_class: path.traffic_class,
            hop_limit: path.hop_limit,
            service_level: 0,
            ack_timeout: path.ack_timeout << 3,
        }
    }
}

/// The sender's parameters that both a REQ and a REP carry.
#[derive(Clone, Copy)]
pub(super) struct Sender<'a> {
    pub ids: Ids,
    pub guid: u64,
    pub transport: Transport,
    /// The first PSN that the sender expects to receive.
    pub psn: Psn,
    pub offer: &'a Offer,
}

impl Req {
    pub fn build(sender: Sender, service: Service, path: &Path) -> Result<Mad, Error> {
        let Sender { ids, offer, .. } = sender;
        let (transport, extended) = match sender.transport {
            Transport::Uc => (1, 0),
            Transport::Xrc => (3, 1),
            Transport::Rc | Transport::Ud => (0, 0),
        };
        let transport = RESPONSE_TIMEOUT << 3 | transport << 1 | u8::from(offer.flow_control);
        Ok(transmute!(Self {
            header: Header {
                modifier: offer.ece.options.into(),
                ..Header::new(attribute::REQ, ids.transaction)
            },
            sender: ids.local.0.into(),
            vendor_id: (offer.ece.vendor_id & 0xff_ffff).into(),
            service: service.0.into(),
            guid: sender.guid.into(),
            qpn_and_responder_resources: Split::new(offer.qpn.get(), offer.responder_resources),
            eecn_and_initiator_depth: Split::new(0, offer.initiator_depth),
            remote_eecn_and_transport: Split::new(0, transport),
            psn_and_retry_count: Split::new(
                sender.psn.get(),
                RESPONSE_TIMEOUT << 3 | offer.retry_count.min(7)
            ),
            pkey: DEFAULT_PKEY.into(),
            mtu_and_rnr_retry_count: (path.mtu as u8) << 4 | offer.rnr_retry_count.min(7),
            retries_and_srq: MAX_RETRIES << 4 | u8::from(offer.srq) << 3 | extended,
            primary: PathRecord::new(path),
            ip: IpHeader::new(path),
            private_data: padded(&offer.private_data)?,
            ..Self::new_zeroed()
        }))
    }

    pub fn with_mtu(mad: Mad, mtu: Mtu) -> Mad {
        let mut req: Self = transmute!(mad);
        req.mtu_and_rnr_retry_count = (mtu as u8) << 4 | req.mtu_and_rnr_retry_count & 0xf;
        transmute!(req)
    }

    pub fn ids(&self) -> Ids {
        request_ids(&self.header, self.sender)
    }

    pub fn service(&self) -> Service {
        Service(self.service.get())
    }

    pub fn transport(&self) -> Option<Transport> {
        match (self.remote_eecn_and_transport.low >> 1 & 3, self.retries_and_srq & 7) {
            (0, _) => Some(Transport::Rc),
            (1, _) => Some(Transport::Uc),
            (3, 1) => Some(Transport::Xrc),
            _ => None,
        }
    }

    pub fn psn(&self) -> Psn {
        Psn::new(self.psn_and_retry_count.high())
    }

    /// Returns the path from the receiver's view, or `None` if the MTU code is invalid.
    pub fn path(&self, local: SocketAddr, remote: SocketAddr) -> Option<Path> {
        Some(Path {
            local,
            remote,
            mtu: Mtu::from_code(u32::from(self.mtu_and_rnr_retry_count >> 4))?,
            traffic_class: self.primary.traffic_class,
            hop_limit: self.primary.hop_limit.max(1),
            flow_label: self.primary.flow_label_and_rate.get() >> 12,
            ack_timeout: self.primary.ack_timeout >> 3,
        })
    }

    pub fn offer(&self) -> Offer {
        Offer {
            qpn: Qpn::new(self.qpn_and_responder_resources.high()),
            qkey: 0,
            responder_resources: self.eecn_and_initiator_depth.low,
            initiator_depth: self.qpn_and_responder_resources.low,
            flow_control: self.remote_eecn_and_transport.low & 1 != 0,
            retry_count: self.psn_and_retry_count.low & 7,
            rnr_retry_count: self.mtu_and_rnr_retry_count & 7,
            srq: self.retries_and_srq & 8 != 0,
            ece: Ece { vendor_id: self.vendor_id.get() & 0xff_ffff, options: self.header.modifier.get() },
            private_data: self.private_data.to_vec(),
        }
    }
}

impl Rep {
    pub fn build(sender: Sender) -> Result<Mad, Error> {
        let offer = sender.offer;
        let [_, high, middle, low] = offer.ece.vendor_id.to_be_bytes();
        // An XRC target puts its QP number in the end-to-end context field.
        let is_xrc = sender.transport == Transport::Xrc;
        let (qpn, eecn) = if is_xrc { (0, offer.qpn.get()) } else { (offer.qpn.get(), 0) };
        let mut head = Head::new(attribute::REP, sender.ids);
        head.header.modifier = offer.ece.options.into();
        Ok(transmute!(Self {
            head,
            qkey: U32::ZERO,
            qpn_and_vendor_high: Split::new(qpn, high),
            eecn_and_vendor_middle: Split::new(eecn, middle),
            psn_and_vendor_low: Split::new(sender.psn.get(), low),
            responder_resources: offer.responder_resources,
            initiator_depth: offer.initiator_depth,
            delay_and_flow_control: u8::from(offer.flow_control),
            rnr_retry_count_and_srq: offer.rnr_retry_count.min(7) << 5 | u8::from(offer.srq || is_xrc) << 4,
            guid: sender.guid.into(),
            private_data: padded(&offer.private_data)?,
        }))
    }

    pub fn psn(&self) -> Psn {
        Psn::new(self.psn_and_vendor_low.high())
    }

    pub fn offer(&self, transport: Transport) -> Offer {
        let (qpn, eecn) = (self.qpn_and_vendor_high, self.eecn_and_vendor_middle);
        let vendor_id = u32::from_be_bytes([0, qpn.low, eecn.low, self.psn_and_vendor_low.low]);
        Offer {
            qpn: Qpn::new(if transport == Transport::Xrc { eecn } else { qpn }.high()),
            responder_resources: self.initiator_depth,
            initiator_depth: self.responder_resources,
            flow_control: self.delay_and_flow_control & 1 != 0,
            rnr_retry_count: self.rnr_retry_count_and_srq >> 5,
            srq: self.rnr_retry_count_and_srq & 0x10 != 0,
            ece: Ece { vendor_id, options: self.head.header.modifier.get() },
            private_data: self.private_data.to_vec(),
            ..Offer::default()
        }
    }
}

impl Mra {
    pub fn build(ids: Ids, answers: Answers) -> Mad {
        let head = Head::new(attribute::MRA, ids);
        let (answers, service_timeout) = ((answers as u8) << 6, SERVICE_TIMEOUT << 3);
        transmute!(Self { head, answers, service_timeout, ..Self::new_zeroed() })
    }

    pub fn answers(&self, message: Answers) -> bool {
        self.answers >> 6 == message as u8
    }

    pub fn service_timeout(&self) -> u8 {
        self.service_timeout >> 3
    }
}

impl Rej {
    pub const PRIVATE_DATA: usize = 148;

    pub fn new(ids: Ids, answers: Answers, reason: Reason) -> Self {
        let head = Head::new(attribute::REJ, ids);
        Self { head, answers: (answers as u8) << 6, reason: reason.0.into(), ..Self::new_zeroed() }
    }

    /// Adds the additional reject information, whose meaning depends on the reason.
    fn informing<const N: usize>(mut self, information: [u8; N]) -> Self {
        self.information[..N].copy_from_slice(&information);
        Self { information_len: (N as u8) << 1, ..self }
    }

    /// Builds a timeout REJ. It carries our GUID, by which Linux looks up the connection.
    pub fn timeout(ids: Ids, guid: u64) -> Self {
        Self::new(ids, Answers::Other, Reason::TIMEOUT).informing(guid.to_be_bytes())
    }

    pub fn invalid_mtu(ids: Ids, largest: Mtu) -> Self {
        Self::new(ids, Answers::Req, Reason::INVALID_MTU).informing([(largest as u8) << 4])
    }

    pub fn with_private_data(self, data: &[u8]) -> Result<Self, Error> {
        Ok(Self { private_data: padded(data)?, ..self })
    }

    pub fn build(self) -> Mad {
        transmute!(self)
    }

    pub fn answers(&self, message: Answers) -> bool {
        self.answers >> 6 == message as u8
    }

    pub fn reason(&self) -> Reason {
        Reason(self.reason.get())
    }

    /// Returns the MTU that the sender would accept, if it rejected ours.
    pub fn largest_mtu(&self) -> Option<Mtu> {
        let informs = self.reason() == Reason::INVALID_MTU && self.information_len >> 1 > 0;
        Mtu::from_code(u32::from(self.information[0] >> 4)).filter(|_| informs)
    }
}

impl Bare {
    pub fn rtu(ids: Ids) -> Mad {
        transmute!(Self { head: Head::new(attribute::RTU, ids), ..Self::new_zeroed() })
    }

    pub fn drep(ids: Ids) -> Mad {
        transmute!(Self { head: Head::new(attribute::DREP, ids), ..Self::new_zeroed() })
    }
}

impl Dreq {
    pub fn build(ids: Ids, remote_qpn: Qpn) -> Mad {
        let (head, receiver_qpn) = (Head::new(attribute::DREQ, ids), Split::new(remote_qpn.get(), 0));
        transmute!(Self { head, receiver_qpn, ..Self::new_zeroed() })
    }

    pub fn receiver_qpn(&self) -> Qpn {
        Qpn::new(self.receiver_qpn.high())
    }
}

impl SidrReq {
    pub fn build(ids: Ids, service: Service, path: &Path, private_data: &[u8]) -> Result<Mad, Error> {
        Ok(transmute!(Self {
            header: Header::new(attribute::SIDR_REQ, ids.transaction),
            sender: ids.local.0.into(),
            pkey: DEFAULT_PKEY.into(),
            reserved: U16::ZERO,
            service: service.0.into(),
            ip: IpHeader::new(path),
            private_data: padded(private_data)?,
        }))
    }

    pub fn ids(&self) -> Ids {
        request_ids(&self.header, self.sender)
    }

    pub fn service(&self) -> Service {
        Service(self.service.get())
    }
}

impl SidrRep {
    pub const PRIVATE_DATA: usize = 136;
    pub const ACCEPTED: u8 = 0;
    pub const UNSUPPORTED: u8 = 1;
    pub const REJECTED: u8 = 2;

    pub fn new(ids: Ids, service: Service, status: u8) -> Self {
        let header = Header::new(attribute::SIDR_REP, ids.transaction);
        Self {
            header,
            receiver: ids.remote.0.into(),
            status,
            service: service.0.into(),
            ..Self::new_zeroed()
        }
    }

    pub fn with_offer(self, offer: &Offer) -> Result<Self, Error> {
        let (qpn_and_vendor_low, qkey) = (Split::new(offer.qpn.get(), 0), offer.qkey.into());
        Ok(Self { qpn_and_vendor_low, qkey, private_data: padded(&offer.private_data)?, ..self })
    }

    pub fn build(self) -> Mad {
        transmute!(self)
    }

    pub fn receiver(&self) -> CommId {
        CommId(self.receiver.get())
    }

    pub fn offer(&self) -> Offer {
        let (qpn, qkey) = (Qpn::new(self.qpn_and_vendor_low.high()), self.qkey.get());
        Offer { qpn, qkey, private_data: self.private_data.to_vec(), ..Offer::default() }
    }
}
