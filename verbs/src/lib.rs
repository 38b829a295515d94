//! The C ABI of libibverbs and librdmacm on urxe, as a library to preload. It only translates.
//!
//! Every function that takes an object is ours. Those that take none, such as `ibv_wc_status_str`,
//! stay with the system's library, which is still loaded.

#![allow(unsafe_code)]

#[macro_use]
mod boundary;
#[macro_use]
mod caller;
#[macro_use]
mod handle;
#[macro_use]
mod sys;

mod ah;
mod batch;
mod buf;
mod context;
mod cq;
mod cq_ex;
mod device;
mod dm;
mod domains;
mod events;
mod mr;
mod open;
mod post;
mod preload;
mod qp;
mod qp_attr;
mod qp_create;
mod query;
mod rate;
mod rdmacm;
mod session;
mod srq;
mod unacknowledged;
mod unsupported;
mod wr;
