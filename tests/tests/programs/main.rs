//! Real programs on the C ABI, under `urxe run`.

mod demo;
mod run;
