//! `urxe run`: becomes the program, so that its exit status and signals need no passing on.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use urxe::Config;
use urxe::verbs::Device;

use crate::options::DeviceOptions;

#[derive(clap::Args)]
pub struct Args {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,

    #[command(flatten)]
    device: DeviceOptions,
}

/// Opens each device once, so that a held port is told here instead of as the program's "no device".
pub fn try_devices(wanted: Config) -> urxe::Result<()> {
    let mut config = Config::default();
    (config.netdevs, config.udp_port, config.io) = (wanted.netdevs, wanted.udp_port, wanted.io);
    Device::list(&config)?.iter().try_for_each(|device| device.open().map(drop))
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    try_devices(args.device.config()?)?;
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
