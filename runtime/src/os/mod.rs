//! What the device needs of the system beside its sockets.

pub mod calls;
pub mod checkers;
mod doorbell;
mod events;
mod instant;
pub mod memory;
pub mod modules;
mod signals;
mod spawn;
pub mod stack;
pub mod sync;

pub use doorbell::Doorbell;
pub use events::{AsyncEvent, EventChannel, EventQueue, SourceId};
pub use instant::AtomicInstant;
pub use signals::{
    BlockedSignals, Interrupted, RestartWatches, count_ready, is_readable, readable, sleep_until_readable,
};
pub use spawn::{own_threads, sleep, spawn, thread_address};

use crate::Error;

pub fn net_error(error: urxe_net::Error) -> Error {
    Error::new(error.errno(), error.to_string())
}

pub fn os_error(doing: &str, error: impl Into<std::io::Error>) -> Error {
    let error = error.into();
    Error::new(error.raw_os_error().unwrap_or(libc::EIO), format!("cannot {doing}: {error}"))
}
