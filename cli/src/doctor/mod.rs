//! `urxe doctor`: checks the machine and a peer, and says what to change.

mod host;
pub mod nic;
mod peer;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use crate::options::DeviceOptions;

#[derive(clap::Args)]
#[command(after_help = "The exit status is 1 if a check fails. A warning only costs speed, and leaves it 0.")]
pub struct Args {
    /// Also check the way to this host, where kernel rxe, an RDMA card or a program under urxe must be running
    #[arg(long, value_name = "ADDRESS")]
    peer: Option<String>,

    #[command(flatten)]
    device: DeviceOptions,
}

/// Prints each finding as it is made.
#[derive(Default)]
struct Findings {
    failed: bool,
}

impl Findings {
    fn ok(&mut self, check: &str, fact: impl Display) {
        Self::print("ok", check, &fact);
    }

    fn warn(&mut self, check: &str, advice: impl Display) {
        Self::print("warn", check, &advice);
    }

    fn fail(&mut self, check: &str, advice: impl Display) {
        self.failed = true;
        Self::print("FAIL", check, &advice);
    }

    /// Returns the value of a successful `outcome` silently, or reports its error as a failed check.
    fn need<T>(&mut self, check: &str, outcome: Result<T, impl Display>) -> Option<T> {
        outcome.map_err(|advice| self.fail(check, advice)).ok()
    }

    fn print(verdict: &str, check: &str, text: &dyn Display) {
        // Ignore a closed stdout: the exit status still carries the result.
        let _ = writeln!(io::stdout(), "{verdict:5} {check:10} {text}");
    }
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let mut config = args.device.config()?;
    // The machine is under test, so turn off the settings that alter or record traffic.
    config.fault = Default::default();
    config.pcap = None;
    config.strict = false;
    let peer = args.peer.map(|name| peer::RemoteHost::find(&name, &config)).transpose()?;
    let mut findings = Findings::default();
    if let Some(library) = findings.need("library", crate::library::unpack()) {
        findings.ok("library", format_args!("{library:?} can be preloaded"));
    }
    if let Some(peer) = &peer {
        peer.choose_interface(&mut config, &mut findings);
    }
    let netdevs = config.netdevs.iter().cloned().map(Some).chain(config.netdevs.is_empty().then_some(None));
    let ports: Vec<_> = netdevs.filter_map(|netdev| host::check(&config, netdev, &mut findings)).collect();
    if let Some(peer) = &peer {
        peer.check(ports, &mut findings);
    }
    Ok(if findings.failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
