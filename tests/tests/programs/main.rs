//! Real programs on the C ABI, under `urxe run`.

mod bench;
mod clients;
mod demo;
mod doctor;
mod exports;
mod faults;
mod install;
mod run;
mod stat;
mod suite;
mod tools;
mod wire;
