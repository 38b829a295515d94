//! The C ABI of libibverbs and librdmacm on urxe. This crate only translates, and `urxe-preload` links it into
//! the library that programs load.
//!
//! Every function that takes an object is ours. The functions that take none, such as `ibv_wc_status_str`,
//! stay with the system's library, which is still loaded.

#![allow(unsafe_code)]

#[macro_use]
pub mod boundary;
#[macro_use]
mod caller;
#[macro_use]
mod handle;
#[macro_use]
#[cfg_attr(test, allow(ambiguous_glob_reexports, reason = "each part has its own LAYOUTS"))]
pub mod sys;

mod ah;
mod batch;
mod buf;
pub mod context;
mod cq;
mod cq_ex;
pub mod device;
mod dm;
mod domains;
mod events;
mod mr;
mod open;
mod post;
mod qp;
mod qp_attr;
mod qp_create;
pub mod query;
pub mod rate;
mod rdmacm;
mod session;
mod srq;
mod unacknowledged;
mod unsupported;
mod wr;

pub use events::pthread_testcancel;
