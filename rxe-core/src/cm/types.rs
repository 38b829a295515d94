//! The types in the manager's interface.

use std::net::SocketAddr;

use crate::{Mtu, Psn, Qpn};

/// A communication id or a SIDR request id: one side's name for a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CommId(pub u32);

impl CommId {
    /// Returns the low 24 bits. They lie in a QP range of the process that made the id, and so steer MADs to
    /// it.
    pub fn steering(self) -> Qpn {
        Qpn::new(self.0)
    }
}

/// A set of 65,536 ports. The values are bits 16 to 31 of a service id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PortSpace {
    /// For connected QPs.
    Tcp = 0x0106,
    /// For datagram QPs.
    Udp = 0x0111,
    /// For either kind of QP.
    Ib = 0x013f,
    /// For datagram QPs, in the space of IP over InfiniBand.
    Ipoib = 0x0002,
}

/// A service id: a port together with its port space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Service(pub(super) u64);

impl Service {
    pub fn new(space: PortSpace, port: u16) -> Self {
        Self((space as u64) << 16 | u64::from(port))
    }

    /// The low half of the service id. The high half is zero for every IP port.
    pub fn low_bits(self) -> u32 {
        self.0 as u32
    }

    pub fn port(self) -> u16 {
        self.0 as u16
    }
}

/// The kind of QP at each end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Rc,
    Uc,
    Xrc,
    /// No connection: a SIDR exchange tells the active side the other's QP number and Q_Key.
    Ud,
}

/// The network path between the two ends, from this end's view.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// This end's address, with its port in the connection's port space.
    pub local: SocketAddr,
    /// The other end's address and port.
    pub remote: SocketAddr,
    /// The path MTU.
    pub mtu: Mtu,
    /// The IP traffic class, in both directions.
    pub traffic_class: u8,
    /// The IP hop limit.
    pub hop_limit: u8,
    /// The flow label that the active side chose.
    pub flow_label: u32,
    /// The QPs' retransmit timeout: 4.096 µs × 2 to this power.
    pub ack_timeout: u8,
}

impl Path {
    /// Returns a path with Linux's defaults for RoCE.
    #[doc(hidden)]
    pub fn new(local: SocketAddr, remote: SocketAddr, mtu: Mtu) -> Self {
        Self { local, remote, mtu, traffic_class: 0, hop_limit: 64, flow_label: 0, ack_timeout: 17 }
    }
}

/// Enhanced connection establishment: vendor options, which the manager only carries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ece {
    /// The vendor's OUI, 24 bits.
    pub vendor_id: u32,
    /// Bits that the vendor defines.
    pub options: u32,
}

/// What one side puts in its request or reply.
///
/// In an event, `responder_resources` and `initiator_depth` are already swapped to the receiver's view.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offer {
    /// The sender's QP.
    pub qpn: Qpn,
    /// The Q_Key of the sender's QP, in the reply of a UD service only.
    pub qkey: u32,
    /// How many reads and atomics this side serves at once.
    pub responder_resources: u8,
    /// How many reads and atomics this side has in flight.
    pub initiator_depth: u8,
    /// True if the sender has end-to-end flow control.
    pub flow_control: bool,
    /// The retry count for both QPs. Only a request carries it.
    pub retry_count: u8,
    /// The RNR retry count for the receiver's QP.
    pub rnr_retry_count: u8,
    /// True if the sender's QP has a shared receive queue.
    pub srq: bool,
    /// Vendor options.
    pub ece: Ece,
    /// The program's own data. It arrives padded with zeros to the most that its message holds.
    pub private_data: Vec<u8>,
}

/// The agreed parameters of this side's QP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    pub remote_qpn: Qpn,
    pub send_psn: Psn,
    pub receive_psn: Psn,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
}

/// Why a connection was rejected, by InfiniBand's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reason(pub u16);

impl Reason {
    /// The other side gave up.
    pub const TIMEOUT: Self = Self(4);
    /// The request has no IP addressing header.
    pub const UNSUPPORTED: Self = Self(5);
    /// The other side knows no such connection.
    pub const INVALID_COMM_ID: Self = Self(6);
    /// Nobody listens on the port.
    pub const INVALID_SERVICE_ID: Self = Self(8);
    /// The listener wants another kind of QP.
    pub const INVALID_TRANSPORT: Self = Self(9);
    /// The QP belongs to an earlier connection.
    pub const STALE_CONNECTION: Self = Self(10);
    /// The other side's link cannot carry the path MTU.
    pub const INVALID_MTU: Self = Self(26);
    /// The program rejected the connection.
    pub const CONSUMER: Self = Self(28);
    /// The program does not support the vendor options.
    pub const VENDOR_OPTION: Self = Self(35);
}

/// A call that was refused, and changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the connection's state does not allow this")]
    WrongState,
    #[error("the connection is already established")]
    AlreadyEstablished,
    #[error("this message holds at most {0} bytes of private data")]
    PrivateDataTooLong(usize),
    #[error("a device holds at most {} connections", super::MAX_CONNECTIONS)]
    TooManyConnections,
}
