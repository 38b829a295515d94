//! The urxe command.
