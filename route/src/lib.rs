//! Where a packet goes: to which address, and to which process there. `rxe-core` and `net` both need these types, and
//! neither may depend on the other.

#![forbid(unsafe_code)]

pub mod addressee;
mod subnet;

use std::net::{IpAddr, Ipv4Addr};

pub use addressee::{Addressee, GSI, VENDOR_ATTRIBUTE, VENDOR_CLASS};
pub use subnet::{MAX_UNICAST_LID, Subnet};

/// How many QP numbers a process claims at a time. Two ranges may belong to two processes, which have
/// separate socket buffers and can stop independently.
pub const QP_RANGE: u32 = 1 << 14;

/// The IP header of a packet, as far as its sender chooses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub traffic_class: u8,
    pub hop_limit: u8,
    /// Chooses the UDP source port, unless it is 0. The label itself is not sent, so a received packet has 0.
    pub flow_label: u32,
}

impl Route {
    /// The bits of the traffic class that ECN uses.
    pub const ECN_MASK: u8 = 0b11;
    /// ECT(0), and no other bit.
    pub const DEFAULT_TRAFFIC_CLASS: u8 = 0b10;
    pub const DEFAULT_HOP_LIMIT: u8 = 64;

    pub fn new(source: IpAddr, destination: IpAddr) -> Self {
        let (traffic_class, hop_limit) = (Self::DEFAULT_TRAFFIC_CLASS, Self::DEFAULT_HOP_LIMIT);
        Self { source, destination, traffic_class, hop_limit, flow_label: 0 }
    }

    /// Whether a switch has marked the packet with ECN's "congestion experienced".
    #[inline]
    pub fn met_congestion(&self) -> bool {
        self.traffic_class & Self::ECN_MASK == Self::ECN_MASK
    }
}

impl Default for Route {
    fn default() -> Self {
        Self::new(Ipv4Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into())
    }
}
