//! Emulated links, like those between real machines.
//!
//! ```text
//! near host                     relay                      far host
//! tap or guest  ── frames ──>  queue, then delay  ──>  tap or guest
//!               <──  delay, then queue  <── frames ──
//! ```
//!
//! [`queue`] decides what becomes of each frame and [`frame`] reads it, both without I/O or a clock. [`relay`] moves
//! the frames.

mod frame;
mod queue;
pub mod relay;
mod spec;

pub use frame::VIRTIO_HEADER;
pub use spec::{Link, parse};
