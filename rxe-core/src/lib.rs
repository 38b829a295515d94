//! The RoCEv2 protocol, with no I/O and no clock.
//!
//! This crate is single-threaded. A [`Lane`] takes work requests, packets and the time from its caller, and
//! returns packets to send, completions, events and a deadline. The crate has no locks: the caller lends it
//! the state that several lanes share, through [`Shared`].

#![forbid(unsafe_code)]

pub mod allocation;
pub mod cm;
mod completion;
mod counters;
mod error;
mod event;
pub mod fault;
pub mod history;
pub mod inspect;
mod lane;
mod limits;
mod memory;
mod number_map;
mod numbers;
mod operands;
mod outbox;
mod peer;
mod qp;
mod qp_attr;
mod qp_context;
mod queue;
mod remote_address;
mod route;
mod secret;
mod shared;
pub mod strict;
mod time;
mod totals;
mod weak_map;
pub mod wire;
mod work;
pub mod worst_case;

pub use completion::{Completion, CompletionKind, Status};
pub use counters::Counters;
pub use error::{Error, Result};
pub use event::{EventHandler, EventKind};
pub use lane::{Lane, LaneResources, Transmitted, Urgency};
pub use limits::Limits;
pub use memory::{Book, Checker, Fault, KeyTable, Keys, Ledger, Mapping, Memory, PdId, Persist};
pub use number_map::NumberMap;
pub use numbers::{Lkey, Mtu, Psn, Qpn, Rkey};
pub use operands::{Access, Atomic, Bind, Extra, Flush, RemoteAddress, Sge, WindowType};
pub use outbox::IsStopped;
pub use peer::{Hello, PathId, Peer, Peers, Ping, TransportMad};
pub use qp::{Packet, QpParts, SocketState};
pub use qp_attr::{QpAttr, QpCapacity, QpChange, QpState, QpType};
pub use queue::{Cq, Srq, SrqAttr, SrqState, XrcSrqs, Xrcd};
pub use route::{AddressVector, PortView};
pub use secret::Secrets;
pub use shared::{Share, Shared};
pub use time::{Instant, Interval};
pub use totals::Totals;
pub use urxe_route::Route;
pub use weak_map::WeakMap;
pub use work::{Destination, Operation, Payload, RecvWr, SendFlags, SendWr, Target};
