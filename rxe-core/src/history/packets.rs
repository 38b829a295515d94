//! The summary of a run of packets that a history stores.

use std::fmt;

use crate::Psn;
use crate::wire::{Body, Header, Syndrome};

/// The names of the kinds of packet. Requests come before `CNP`, and responses after it.
const NAMES: [&str; 16] = [
    "SEND",
    "WRITE",
    "READ request",
    "atomic request",
    "ATOMIC WRITE",
    "FLUSH",
    "an undefined request",
    "CNP",
    "READ response",
    "atomic ACK",
    "ACK",
    "RNR NAK (no receive is posted)",
    "NAK (out of sequence)",
    "NAK (invalid request)",
    "NAK (remote access error)",
    "NAK (remote operation error)",
];
const CNP: u8 = 7;
const RNR_NAK: u8 = 11;

/// `count` consecutive packets of one QP, starting at `psn`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packets {
    /// An index of [`NAMES`].
    pub(super) name: u8,
    pub psn: Psn,
    pub count: u32,
}

impl Packets {
    #[inline]
    pub fn new(first: &Header, count: u32) -> Self {
        let name = match first.body {
            Body::Send(..) => 0,
            Body::Write(..) => 1,
            Body::ReadRequest(_) => 2,
            Body::Atomic(..) => 3,
            Body::AtomicWrite(_) => 4,
            Body::Flush(..) => 5,
            Body::Reserved => 6,
            Body::Cnp => CNP,
            Body::ReadResponse(..) => 8,
            Body::AtomicAck(..) => 9,
            Body::Ack(aeth) => match aeth.syndrome {
                Syndrome::Ack => 10,
                Syndrome::Rnr(_) => RNR_NAK,
                Syndrome::Nak(nak) => RNR_NAK + 1 + nak as u8,
            },
        };
        Self { name, psn: first.psn, count }
    }

    pub fn is_request(self) -> bool {
        self.name < CNP
    }

    pub fn is_response(self) -> bool {
        self.name > CNP
    }

    pub fn is_rnr_nak(self) -> bool {
        self.name == RNR_NAK
    }
}

impl fmt::Display for Packets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}, PSN {:#08x}",
            NAMES.get(usize::from(self.name)).unwrap_or(&"a packet"),
            self.psn.get()
        )?;
        if self.count > 1 { write!(f, " and {} more", self.count - 1) } else { Ok(()) }
    }
}
