//! Faults on demand: what the user asks for, and what that does to each packet.

mod kind;
mod spec;

pub use spec::Faults;
