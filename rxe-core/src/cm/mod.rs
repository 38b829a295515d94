//! The InfiniBand communication manager, with the IP addressing of Linux's `rdma_cm`.
//!
//! A [`Manager`] serves QP 1 of one device in one process. It takes MADs, calls and the time, and returns
//! MADs to send, [`Event`]s and its next deadline. It knows QPs by number only: the caller moves them through
//! their states by the [`Terms`] that the two sides agreed.
//!
//! ```text
//!   active                                      passive
//!   connect     ReqSent ------ REQ ------>  ReqReceived   Event::Request
//!   Event::Accepted  RepReceived <- REP --  RepSent       accept
//!   confirm     Established -- RTU ------>  Established   Event::Established
//!   disconnect  DreqSent ----- DREQ ----->  DreqReceived  Event::Disconnected
//!   Event::Disconnected  TimeWait <- DREP - TimeWait      disconnect
//! ```

mod connection;
mod event;
mod ids;
mod keepalive;
mod listeners;
mod mad;
mod manager;
mod outbox;
mod receive;
#[cfg(test)]
mod tests;
mod types;

pub use event::{Event, Requested};
pub use listeners::{ListenerId, MAX_BACKLOG, Scope};
pub(crate) use mad::{CM_SEND, Head, Ids, attribute, mad_from};
pub use mad::{Mad, is_ready_to_use};
pub use manager::{MAX_CONNECTIONS, MAX_HALF_OPEN, Manager};
pub use outbox::Transmit;
pub use types::{CommId, Ece, Error, Offer, Path, PortSpace, Reason, Service, Terms, Transport};
