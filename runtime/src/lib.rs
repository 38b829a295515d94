//! The running device: the protocol of `rxe-core`, joined to the sockets of `urxe-net`, to threads and to a clock.
//!
//! This crate is private to urxe, and may change in any release. Each layer uses only those before it:
//!
//! - [`os`]: locks, threads, signals, event descriptors and the program's memory;
//! - [`observe`]: what `urxe stat`, `urxe trace`, `--summary`, `--pcap` and `--log` see;
//! - [`adapter`]: all of a device but its sockets and its clock;
//! - [`policy`]: which thread serves the sockets, and when posts leave. It has no clock, system call or thread-local;
//! - [`driver`]: carries the policy out.

pub mod adapter;
pub mod config;
pub mod driver;
pub mod observe;
pub mod os;
pub mod policy;
pub mod streams;
pub mod variables;

pub use config::Config;
use rxe_core::fault::Faults;
use rxe_core::{Error, Result};
use urxe_net::Io;
