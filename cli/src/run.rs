//! `urxe run`: becomes the program, so that its exit status and signals need no passing on.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use crate::options::DeviceOptions;

#[derive(clap::Args)]
pub struct Args {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,

    #[command(flatten)]
    device: DeviceOptions,
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let program = &args.command[0];
    let error = Command::new(program).args(&args.command[1..]).envs(args.device.environment()?).exec();

    // The statuses are those of a shell.
    if error.kind() == ErrorKind::NotFound {
        eprintln!("urxe: program {program:?} not found: install it, or give its full path");
        Ok(ExitCode::from(127))
    } else {
        eprintln!("urxe: cannot run {program:?}: {error}; check that it is an executable file");
        Ok(ExitCode::from(126))
    }
}
