//! The protocol in a simulator: devices joined in memory, on a virtual clock.

mod acks;
mod batching;
mod contract;
mod crowds;
mod datagrams;
mod errors;
mod fuzz;
mod keys;
mod memory;
mod network;
mod operations;
mod packets;
mod pitfalls;
mod plain;
mod policy;
mod random;
mod recovery;
mod reordering;
mod rig;
mod scaling;
mod selective;
#[path = "../shared/mod.rs"]
mod shared;
mod socket;
mod srq;
mod states;
mod sweep;
mod threads;
mod worst_case;
