//! Text and byte encodings of a remote address, for a program to send to its peer.

use std::fmt;
use std::str::FromStr;

use crate::{Error, RemoteAddress, Result, Rkey};

impl RemoteAddress {
    /// Returns the address `bytes` further on. The peer checks its bounds when it is used.
    #[must_use]
    pub fn offset(self, bytes: u64) -> Self {
        // Wrapping round could lead back into the region.
        Self { addr: self.addr.saturating_add(bytes), ..self }
    }

    /// The address and then the key, both big-endian, as in a packet's RDMA header.
    pub fn to_bytes(self) -> [u8; 12] {
        let mut bytes = [0; 12];
        bytes[..8].copy_from_slice(&self.addr.to_be_bytes());
        bytes[8..].copy_from_slice(&self.rkey.0.to_be_bytes());
        bytes
    }

    /// Undoes [`Self::to_bytes`].
    pub fn from_bytes(bytes: [u8; 12]) -> Self {
        let [addr @ .., a, b, c, d] = bytes;
        Self { addr: u64::from_be_bytes(addr), rkey: Rkey(u32::from_be_bytes([a, b, c, d])) }
    }
}

/// One word, the address and the key in hexadecimal: `7f3a5c001000/00a1b2c3`.
impl fmt::Display for RemoteAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}/{:08x}", self.addr, self.rkey.0)
    }
}

impl FromStr for RemoteAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let form = "ADDRESS/KEY in hexadecimal, as in 7f3a5c001000/00a1b2c3";
        let refusal = || Error::new(libc::EINVAL, format!("{text:?} is no remote address; give {form}"));
        parse(text).ok_or_else(refusal)
    }
}

fn parse(text: &str) -> Option<RemoteAddress> {
    let (addr, rkey) = text.split_once('/')?;
    Some(RemoteAddress { addr: hexadecimal(addr)?, rkey: Rkey(hexadecimal(rkey)?.try_into().ok()?) })
}

fn hexadecimal(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    u64::from_str_radix(text.strip_prefix("0x").unwrap_or(&text), 16).ok()
}
