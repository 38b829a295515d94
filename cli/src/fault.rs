//! `urxe fault`: replaces the faults of a running process.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use rustix::process::geteuid;
use urxe::Faults;
use urxe_runtime::observe::stat::{self, Listener, Status};

#[derive(clap::Args)]
pub struct Args {
    /// Leave the process's other devices as they are
    #[arg(long, value_name = "NAME")]
    device: Option<String>,

    /// A process of yours that has a device open, as urxe stat lists them
    pid: u32,

    /// The faults, as for urxe run --fault, or none
    spec: String,
}

pub fn main(Args { device, pid, spec }: Args) -> anyhow::Result<ExitCode> {
    ensure!(!spec.trim().is_empty(), "the spec is empty; give faults such as loss=1%, or none");
    let faults: Faults = spec.parse()?;
    let mut listeners = listeners_of(pid)?;
    if let Some(name) = device.as_deref().map(str::trim) {
        let open = names(&listeners).join(", ");
        listeners.retain(|listener| listener.device.eq_ignore_ascii_case(name));
        ensure!(!listeners.is_empty(), "process {pid} has no device {name:?} open; use one of {open}");
    }
    faults.ensure_devices(&names(&listeners))?;
    listeners.iter().try_for_each(|listener| set(listener, pid, &faults)).map(|()| ExitCode::SUCCESS)
}

fn names(listeners: &[Listener]) -> Vec<&str> {
    listeners.iter().map(|listener| &*listener.device).collect()
}

fn listeners_of(pid: u32) -> anyhow::Result<Vec<Listener>> {
    let mut found = Vec::new();
    for listener in stat::listeners().context("cannot look for devices in /proc/net/unix")? {
        found.extend(listener.is_of(pid)?.then_some(listener));
    }
    if !found.is_empty() {
        return Ok(found);
    }
    match fs::metadata(format!("/proc/{pid}")).map(|process| process.uid()) {
        Err(_) => bail!("there is no process {pid}; urxe stat lists those that have a device open"),
        Ok(user) if user != geteuid().as_raw() && !geteuid().is_root() => {
            bail!("process {pid} is another user's; only that user or root may change its faults")
        }
        Ok(_) => {
            bail!("process {pid} has no device open in this network namespace; urxe stat lists those that do")
        }
    }
}

fn set(listener: &Listener, pid: u32, faults: &Faults) -> anyhow::Result<()> {
    let name = &listener.device;
    let report = listener.set_faults(faults)?.with_context(|| format!("process {pid} has closed {name}"))?;
    let Some(details) = report.details else {
        match report.status {
            Status::Stopped => bail!("process {pid} is stopped; continue it first"),
            _ => bail!("process {pid} does not answer; its faults may or may not change"),
        }
    };
    let in_force = details.faults.map(|faults| faults.spec).unwrap_or_default();
    ensure!(
        in_force == faults.on(name).to_string(),
        "{name} of process {pid} has kept other faults; is its urxe older?"
    );
    Ok(())
}
