//! `urxe run`. It executes the program in its own place, so the exit status and signals need no passing on. Only for a
//! [`verdict`] does it stay, as the program's parent.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use urxe::Config;
use urxe::verbs::Device;

use crate::doctor::nic;
use crate::launch::cannot_start;
use crate::options::{DeviceOptions, Settings, draw_seed};
use crate::verdict::{self, Outcome};
use crate::{linkage, runs};

#[derive(clap::Args)]
pub struct Args {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,

    /// Run it up to N times, each with the next seed; stop at the first failure, and print the command that repeats it
    #[arg(long, value_name = "N", value_parser = runs::count)]
    runs: Option<u64>,

    #[command(flatten)]
    verdict: verdict::Options,

    #[command(flatten)]
    device: DeviceOptions,
}

/// Opens each device once, so that a held port is reported here, and not as the program's "no device".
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
    let has_nothing_to_trace = args.verdict.needs_history() && config.history == Some(0);
    anyhow::ensure!(
        !has_nothing_to_trace,
        "--trace needs a history, and --history is 0; leave one of them out"
    );
    try_devices(config.clone())?;
    warn_of_obstacles(&args.command[0], &config);
    if let Some(count) = args.runs {
        let first_seed = config.seed.unwrap_or_else(draw_seed);
        return runs::repeat(count, first_seed, args.command.len(), |seed| {
            args.device.seed = Some(seed.to_string());
            args.judge(&config)
        });
    }
    if args.verdict.is_wanted() {
        return Ok(args.judge(&config)?.exit());
    }
    Ok(cannot_start(&args.command[0], &args.program(&args.device.environment()?).exec()))
}

impl Args {
    fn program(&self, settings: &Settings) -> Command {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).envs(settings.variables.iter().cloned());
        command
    }

    /// Runs the program once, as a child.
    fn judge(&self, config: &Config) -> anyhow::Result<Outcome> {
        let settings = self.device.environment()?;
        let outcome = verdict::run(self.program(&settings), &self.verdict, config.strict, settings.seed);
        if let Some(file) = settings.streams {
            let _ = std::fs::remove_file(file);
        }
        outcome
    }
}

/// Warns of what would leave the program with no device, or with one that gets no packets, and give no other sign.
fn warn_of_obstacles(program: &OsStr, config: &Config) {
    if linkage::is_static_with_libibverbs(program) {
        eprintln!(
            "urxe: {program:?} is linked statically with libibverbs, so it will not see the device: \
             link it with the shared library"
        );
    }
    for conflict in config.netdevs.iter().filter_map(|netdev| nic::conflict(netdev, config.udp_port)) {
        eprintln!("urxe: {conflict}");
    }
}
