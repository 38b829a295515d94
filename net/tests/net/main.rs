//! The crate on a real kernel. Each test runs in a process and a network namespace of its own.
#![allow(unsafe_code)]

mod backlog;
mod changes;
mod datagrams;
mod fixture;
mod links;
mod neighbour;
mod process;
mod sharing;
mod source_ports;
mod waiting;
