//! Real programs on the C ABI, under `urxe run`.

mod bench;
mod clients;
mod demo;
mod doctor;
mod dropping_in;
mod exports;
mod faults;
mod hosts;
mod install;
mod kernel_tools;
mod links;
mod live_faults;
mod middleware;
mod network;
mod other_rdma_core;
mod run;
mod seeds;
mod stat;
mod strict;
mod suite;
mod tools;
mod topology;
mod tracing;
mod valgrind;
mod verdict;
mod wire;
