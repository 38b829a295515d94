//! The program's memory, as the device reads and writes it.

mod buffer;
mod guarded;
#[cfg(test)]
mod tests;
mod user;
mod words;

pub use buffer::Buffer;
pub(crate) use user::UserMemory;
