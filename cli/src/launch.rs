//! Reports a program that cannot be started, as a shell would.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::process::ExitCode;

/// Prints the reason, and returns the exit status that a shell would: 127 or 126.
pub fn cannot_start(program: &OsStr, error: &io::Error) -> ExitCode {
    if error.kind() == ErrorKind::NotFound {
        eprintln!("urxe: program {program:?} not found: install it, or give its full path");
        ExitCode::from(127)
    } else {
        eprintln!("urxe: cannot run {program:?}: {error}; check that it is an executable file");
        ExitCode::from(126)
    }
}
