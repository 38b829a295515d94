//! Fault injection: the parser for `--fault`, and its effect on each packet.
//!
//! A packet's fate depends only on the seed and on its [`stream::Place`], which is the same in every run of a
//! program. So a seed reproduces a run's faults.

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
pub use schedule::FaultAction;
pub use spec::Faults;

/// Which way a packet goes, as its device sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Out,
    In,
}
