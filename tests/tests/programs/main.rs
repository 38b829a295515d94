//! Real programs on the C ABI, under `urxe run`.

mod run;
