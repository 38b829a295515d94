//! Tests that run both in the simulator and over real sockets. Each of those test crates supplies its own
//! `crate::rig`.

mod field;
// Neither test crate uses the whole fixture.
#[allow(dead_code)]
pub mod fixture;
pub mod forge;
