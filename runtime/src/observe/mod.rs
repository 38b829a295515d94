//! The tools that observe a device from outside its program: statistics, logs, captures and histories.

pub mod journal;
#[cfg(feature = "log")]
pub mod log;
pub mod pcap;
pub mod recorder;
pub mod stat;
