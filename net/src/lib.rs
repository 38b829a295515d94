//! UDP for urxe: io_uring and socket back ends, GSO, GRO and port sharing.
//!
//! A [`Port`] owns the sockets of one device. Any thread sends through a [`Sender`] and may poll the
//! [`Receiver`]; one background thread sleeps in a [`Waiter`], which also does the housekeeping.
//! A forked child must neither use nor drop any of them: see [`ProcessLocal`].

mod alarm;
mod bpf;
mod config;
mod datagram;
mod endpoint;
mod error;
mod fork;
mod gids;
mod link;
mod netlink;
mod off_link;
mod port;
mod receiver;
mod sender;
mod setting;
mod sharing;
mod socket;
mod spread;
mod stopped;
mod sys;
mod timer;
mod uring;
mod view;
mod waiter;
mod wall_clock;

pub use alarm::Notice;
pub use config::{Config, Io, ParseIoError};
pub use datagram::{Datagrams, Sink};
pub use error::Error;
pub use fork::descriptor::{Exposed, Private, is_any_private};
pub use fork::{Generation, ProcessLocal, ProcessStatic};
pub use gids::GidIndexes;
pub use link::Link;
pub use port::{Port, ServiceClaim};
pub use receiver::Receiver;
pub use sender::{Room, Sender};
pub use setting::Setting;
pub use socket::leave_by;
pub use stopped::StoppedNeighbours;
pub use sys::Clock;
pub use sys::peer_credentials;
pub use urxe_route::{Addressee, GSI, QP_RANGE, Route, VENDOR_ATTRIBUTE, VENDOR_CLASS};
pub use waiter::Waiter;

/// Ignores poisoning: a panic has been reported to its own caller, and must not fail every later call.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
