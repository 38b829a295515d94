//! The RoCEv2 protocol, with no I/O and no clock.
//!
//! An [`Hca`] takes packets, work requests and the time from its caller, and sends through the
//! [`wire::Wire`] that it was given. A real device and the simulator differ only in those.

#![forbid(unsafe_code)]

pub mod cm;
mod completion;
mod congestion;
mod counters;
mod error;
mod event;
pub mod fault;
pub mod inspect;
pub mod lane;
mod limits;
pub mod memory;
mod numbers;
pub mod outbox;
pub mod qp;
mod queue;
mod route;
pub mod secret;
mod strict;
pub mod sync;
mod time;
pub mod wire;
mod work;

pub use completion::{Completion, CompletionKind, Status};
pub use counters::Counters;
pub use error::{Error, Result};
pub use event::{EventHandler, EventKind};
pub use limits::Limits;
pub use memory::{Access, Fault, Keys, Mapping, Memory, PdId};
pub use numbers::{Lkey, Mtu, Psn, Qpn, Rkey};
pub use qp::{PortView, QpAttr, QpCapacity, QpChange, QpParts, QpState, QpType};
pub use queue::{Cq, Srq, SrqAttr, Xrcd};
pub use route::AddressVector;
pub use time::Instant;
pub use urxe_route::Route;
pub use work::{
    Atomic, Bind, Destination, Extra, Flush, Operation, Payload, RecvWr, RemoteAddress, SendFlags, SendWr,
    Sge, Target, WindowType,
};
