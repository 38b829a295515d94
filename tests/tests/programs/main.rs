//! Real programs on the C ABI, under `urxe run`.

mod bench;
mod demo;
mod clients;
mod exports;
mod run;
mod suite;
mod tools;
mod wire;
