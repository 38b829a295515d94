//! Tests across the crates of urxe.
