//! The program's memory, as the device reads and writes it.

mod buffer;
mod guarded;
mod pinned;
pub(crate) mod pins;
#[cfg(test)]
mod tests;
mod user;
mod words;

pub use buffer::Buffer;
pub(crate) use pinned::PinnedMemory;
pub(crate) use user::UserMemory;
