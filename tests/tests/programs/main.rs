//! Real programs on the C ABI, under `urxe run`.

mod bench;
mod clients;
mod demo;
mod doctor;
mod exports;
mod faults;
mod run;
mod stat;
mod suite;
mod tools;
mod wire;
