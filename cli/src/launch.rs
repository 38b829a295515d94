//! What a shell would say of a program that does not start.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::process::ExitCode;

/// Says why, and returns the status that a shell would.
pub fn cannot_start(program: &OsStr, error: &io::Error) -> ExitCode {
    if error.kind() == ErrorKind::NotFound {
        eprintln!("urxe: program {program:?} not found: install it, or give its full path");
        ExitCode::from(127)
    } else {
        eprintln!("urxe: cannot run {program:?}: {error}; check that it is an executable file");
        ExitCode::from(126)
    }
}
