//! Real programs on the C ABI, under `urxe run`.

mod bench;
mod clients;
mod demo;
mod exports;
mod run;
mod suite;
mod tools;
mod wire;
