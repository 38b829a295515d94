//! Work queues and completion queues.
//!
//! A work request takes a slot of its queue when it is posted, and frees it when its completion can be polled
//! (or, if it has none, when it is done). That one rule is how a full CQ pushes back.

mod audit;
mod cq;
mod fifo;
mod finished;
mod inspect;
mod loans;
mod read_count;
mod read_depth;
mod receipt;
mod recv;
mod send;
mod send_check;
mod slots;
mod srq;
mod tickets;
mod write_span;

pub use cq::Cq;
pub(crate) use cq::{Attention, Published};
pub(crate) use finished::{Finished, WorkQueue};
pub(crate) use loans::{RecvLoans, Returned, SendLoans, Unpolled, begin_filling};
pub(crate) use receipt::Receipt;
pub(crate) use recv::{RecvQueue, RecvWqe, Taken};
pub(crate) use send::{SendQueue, SendWqe};
pub(crate) use slots::{QpEvents, Slots};
pub use srq::{Srq, SrqAttr, SrqState, XrcSrqs, Xrcd};
pub(crate) use tickets::Tickets;
