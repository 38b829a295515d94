//! A RoCEv2 RDMA device in userspace.

#![warn(missing_docs)]

pub mod cm;
mod config;
mod engine;
mod gsi;
mod memory;
mod quota;
pub mod verbs;

pub use config::Config;
pub use rxe_core::fault::Faults;
pub use rxe_core::{Error, Result};
pub use urxe_net::Io;
