//! `urxe env`: what `urxe run` would set, as commands for a POSIX shell.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

use crate::options::DeviceOptions;
use crate::shell::quoted;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    device: DeviceOptions,
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    crate::run::try_devices(args.device.config()?)?;
    let mut out = io::stdout().lock();
    for (name, value) in args.device.environment()?.variables {
        write!(out, "export {name}=")?;
        out.write_all(&quoted(value.as_bytes()))?;
        writeln!(out)?;
    }
    Ok(ExitCode::SUCCESS)
}
