//! Real programs on the C ABI, under `urxe run`.

mod bench;
mod clients;
mod demo;
mod doctor;
mod dropping_in;
mod exports;
mod faults;
mod install;
mod links;
mod middleware;
mod network;
mod other_rdma_core;
mod run;
mod stat;
mod strict;
mod suite;
mod tools;
mod valgrind;
mod verdict;
mod wire;
