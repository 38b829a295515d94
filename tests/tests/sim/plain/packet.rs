//! Requests and packets, as the parts of the plain stack pass them round.

use std::ops::Range;

use rxe_core::Operation;
use rxe_core::wire::Body;

/// A PSN, counted from the first of its connection. No test sends enough packets for it to wrap.
pub type Number = i32;

#[derive(Clone, Debug, PartialEq)]
pub struct Packet {
    pub number: Number,
    pub body: Body,
    pub ack_request: bool,
    pub payload: Vec<u8>,
}

impl Packet {
    pub fn new(number: Number, body: Body, payload: &[u8]) -> Self {
        Self { number, body, ack_request: false, payload: payload.to_vec() }
    }

    /// Returns the PSNs that the packet takes. A READ request takes one for each of its responses.
    pub fn numbers(&self, mtu: usize) -> Range<Number> {
        let len = if let Body::ReadRequest(reth) = self.body { reth.length as usize } else { 0 };
        self.number..self.number + packets(len, mtu)
    }
}

/// A send work request.
#[derive(Clone, Debug)]
pub struct Request {
    pub operation: Operation,
    /// The message of a SEND or WRITE, or the buffer for the result of a READ or an atomic.
    pub data: Vec<u8>,
    pub is_fenced: bool,
}

impl Request {
    /// Returns true for a READ or an atomic, which has a response of its own and so takes one of the
    /// responder's read slots.
    pub fn has_response(&self) -> bool {
        !matches!(self.operation, Operation::Send(_) | Operation::Write(..))
    }
}

/// An empty message takes one packet.
pub fn packets(len: usize, mtu: usize) -> Number {
    len.div_ceil(mtu).max(1) as Number
}

/// The bytes of the `index`th packet of a message of `len` bytes.
pub fn part(index: Number, len: usize, mtu: usize) -> Range<usize> {
    let start = index as usize * mtu;
    start..len.min(start + mtu)
}
