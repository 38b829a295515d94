//! The transport headers, as views of their bytes.

use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The base transport header.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Bth {
    pub opcode: u8,
    /// Solicited event (1 bit), migration request (1), pad count (2), version (4).
    pub flags: u8,
    pub pkey: U16,
    /// FECN, BECN and reserved bits (8), QP number (24).
    pub dest_qp: U32,
    /// Acknowledge request (1), reserved (7), PSN (24).
    pub psn: U32,
}

/// The datagram extended transport header.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Deth {
    pub qkey: U32,
    pub source_qp: U32,
}

/// The RDMA extended transport header.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Reth {
    pub addr: U64,
    pub rkey: U32,
    pub length: U32,
}

/// The atomic extended transport header.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct AtomicEth {
    pub addr: U64,
    pub rkey: U32,
    pub swap_or_add: U64,
    pub compare: U64,
}
