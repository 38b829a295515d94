//! Real programs on the C ABI, under `urxe run`.

mod bench;
mod clients;
mod demo;
mod doctor;
mod dropping_in;
mod exports;
mod faults;
mod install;
mod network;
mod run;
mod stat;
mod strict;
mod suite;
mod tools;
mod wire;
