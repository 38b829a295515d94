//! The running device, over real sockets and through the Rust API. Each test runs on both back ends.

mod allocator;
mod engine;
mod firewall;
mod flood;
mod isolation;
mod rig;
#[path = "../shared/mod.rs"]
mod shared;
mod survival;
mod worker;
