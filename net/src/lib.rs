//! UDP for urxe: io_uring and socket back ends, GSO, GRO and port sharing.
//!
//! A [`Port`] owns the sockets of one device. Any thread sends through a [`Sender`] and may poll the
//! [`Receiver`]. One background thread sleeps in a [`Waiter`], and also follows changes of the network and answers
//! other devices. A forked child must neither use nor drop any of these: see [`ProcessLocal`].
//!
//! Three words have a fixed meaning in this crate:
//!
//! - A *neighbour* is another urxe device on this host that has the same UDP port, usually in another process.
//! - A *range* is a block of [`QP_RANGE`] QP numbers that one device has claimed. It has a UDP port of its own, to which
//!   the devices of this host send directly.
//! - The *shared port* is RoCEv2's, usually 4791. Other hosts send to it, so all devices on an address bind it.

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
mod source_port;
mod stopped;
mod sys;
mod timer_fd;
mod uring;
mod view;
mod waiter;
mod wakeup;
mod wall_clock;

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
pub use wakeup::Notice;

/// Locks `mutex` even if it is poisoned: a panic has been reported to its own caller, and must not fail every later
/// call.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
