//! RoCEv2 packets: the UDP payload, from the base transport header to the ICRC.

mod grh;
mod headers;
pub mod icrc;
mod packet;
mod report;
mod segments;

pub use grh::{GRH_LEN, grh, route_of_grh};
pub use packet::{Aeth, Body, Header, Malformed, Nak, Position, Reth, Service, Syndrome};
pub use report::Report;
pub use segments::Segments;

use crate::{Qpn, Route};

/// The well-known Q_Key of QP 1.
pub const GSI_QKEY: u32 = 0x8001_0000;

/// The IP and UDP headers that a packet travels under.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub route: Route,
    pub source_port: u16,
    pub destination_port: u16,
}

/// Buffer space for one packet or a run of equal-sized ones, with the IP and UDP fields that the sender has
/// chosen and that the ICRC covers.
pub struct Room<'a> {
    pub bytes: &'a mut [u8],
    /// The first packet's IPv4 identification. It counts up through a run.
    pub identification: u16,
    pub source_port: u16,
    pub destination_port: u16,
}

/// The sink into which a lane writes its packets. The lane's caller sends them.
pub trait Wire: Send {
    /// Reserves space for a packet of `len` bytes from the QP `sender`. `dest_qp` selects the receiving
    /// process, so for a MAD it is the QP number within the receiver's communication id, if there is one.
    fn reserve(&mut self, route: &Route, dest_qp: Qpn, len: usize, sender: Qpn) -> Room<'_>;

    /// Reserves space for between one and `most` packets of `len` bytes, whose PSNs count up from `first`'s.
    fn reserve_run(&mut self, route: &Route, first: &Header, len: usize, most: u32, sender: Qpn) -> Room<'_>;

    /// Queues all that was last reserved.
    fn commit(&mut self);
}
