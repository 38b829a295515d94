//! What runs both in the simulator and over real sockets. Each brings its own `crate::rig`.

mod field;
// Neither of the two uses all of it.
#[allow(dead_code)]
pub mod fixture;
pub mod forge;
