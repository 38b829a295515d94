//! The ways to see into a device from outside its program.

pub mod journal;
#[cfg(feature = "log")]
pub mod log;
pub mod pcap;
pub mod recorder;
pub mod stat;
