//! The program's memory, as the device reads and writes it.

mod buffer;
mod user;

pub use buffer::Buffer;
pub(crate) use user::UserMemory;
