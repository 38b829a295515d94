//! The program's memory, as the device reads and writes it.

mod guarded;
mod pinned;
pub mod pins;
#[cfg(test)]
mod tests;
mod user;
mod words;

pub use pinned::PinnedMemory;
pub use user::UserMemory;
