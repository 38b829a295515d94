//! Real programs on the C ABI, under `urxe run`.

mod bench;
mod demo;
mod run;
