//! The RoCEv2 protocol, with no I/O and no clock.

#![forbid(unsafe_code)]

pub mod cm;
mod numbers;
mod time;

pub use numbers::{Lkey, Mtu, Psn, Qpn, Rkey};
pub use time::Instant;
