//! Faults on demand: what the user asks for, and what that does to each packet.
//!
//! A packet's fate follows from the seed and from its [`stream::Place`], which holds nothing that
//! differs between two runs of one program.

mod injected;
mod injector;
mod kind;
mod line;
mod schedule;
mod spec;
mod stream;
#[cfg(test)]
mod tests;

pub use injected::Injected;
pub use injector::Injector;
pub use line::Parcel;
pub use schedule::Happening;
pub use spec::Faults;

/// Which way a packet goes, as its device sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Out,
    In,
}
