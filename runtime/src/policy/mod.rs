//! Which thread serves the sockets, when posts leave, and when a thread spins, yields or sleeps.
//!
//! This is to threads what `rxe-core` is to packets: events and the time go in, and decisions come out. It has no
//! clock, system call or thread-local, so the simulator drives it with threads of its own.
//!
//! The unit of work is a *round*: read every socket, act on the timers, and send what is posted. Any thread may
//! do one at any time. The rules are:
//!
//! 1. The background thread does rounds whenever there is work, unless a caller has the [`Lease`].
//! 2. A [`Caller`] gets the lease by polling or waiting steadily, and only a round of its own renews it. So no
//!    packet, timer or post waits longer than [`LONGEST_LEASE`], whatever the program's threads do.
//! 3. A poll that finds nothing does a round, unless it only drains a CQ between two waits.
//! 4. A post leaves at once, unless a round is about to come that takes it together with others.
//! 5. A poll gives up the CPU only if its thread does nothing but poll ([`Idling`]).

mod caller;
mod idling;
mod lease;
mod linger;
mod spin;
mod unread;

pub use caller::{Caller, Departure, Round, WaitKind, WaitStep};
pub use idling::Idling;
pub use lease::{Duty, Holder, LONGEST_LEASE, Lease, Renewal, Role, ThreadId};
pub use linger::Linger;
pub use spin::Spin;

/// Identifies a CQ within the process.
pub type CqId = usize;
