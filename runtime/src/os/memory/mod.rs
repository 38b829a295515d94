//! The program's memory, as the device reads and writes it.

mod guarded;
mod heap;
mod index;
mod mapped;
mod pinned;
pub mod pins;
#[cfg(test)]
mod tests;
mod user;
mod words;

pub use heap::ReservingAllocator;
pub use mapped::{MappedPages, Unmapping};
pub use pinned::PinnedMemory;
pub use rxe_core::allocation::{MakeRoom, ensure_room};
pub use user::UserMemory;
