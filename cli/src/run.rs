//! `urxe run`: becomes the program, so that its exit status and signals need no passing on. Only
//! for a [`verdict`] does it stay, as the program's parent.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use urxe::Config;
use urxe::verbs::Device;

use crate::doctor::nic;
use crate::launch::cannot_start;
use crate::options::DeviceOptions;
use crate::{linkage, verdict};

#[derive(clap::Args)]
pub struct Args {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,

    #[command(flatten)]
    verdict: verdict::Options,

    #[command(flatten)]
    device: DeviceOptions,
}

/// Opens each device once, so that a held port is told here instead of as the program's "no device".
pub fn try_devices(wanted: Config) -> urxe::Result<()> {
    Device::list(&wanted)?;
    let mut config = Config::default();
    config.devices = wanted.devices;
    (config.netdevs, config.udp_port, config.io) = (wanted.netdevs, wanted.udp_port, wanted.io);
    Device::list(&config)?.iter().try_for_each(|device| device.open().map(drop))
}

pub fn main(mut args: Args) -> anyhow::Result<ExitCode> {
    args.device.strict |= args.verdict.needs_strict();
    let config = args.device.config()?;
    try_devices(config.clone())?;
    warn_of_obstacles(&args.command[0], &config);
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]).envs(args.device.environment()?);
    if args.verdict.is_wanted() {
        return verdict::run(command, &args.verdict, config.strict);
    }
    Ok(cannot_start(&args.command[0], &command.exec()))
}

/// These leave the program with no device, or with one that gets no packets, and nothing else would say why.
fn warn_of_obstacles(program: &OsStr, config: &Config) {
    if linkage::has_static_libibverbs(program) {
        eprintln!(
            "urxe: {program:?} is linked statically with libibverbs, so it will not see the device: \
             link it with the shared library"
        );
    }
    for conflict in config.netdevs.iter().filter_map(|netdev| nic::conflict(netdev, config.udp_port)) {
        eprintln!("urxe: {conflict}");
    }
}
