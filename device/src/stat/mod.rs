//! How `urxe stat` sees into running programs.
//!
//! Each device listens on an abstract Unix socket, which needs no directory and goes with its
//! process. Whoever connects, if of the same user, is sent one [`Report`] as JSON.

#![allow(missing_docs)]

mod client;
mod server;

use std::net::IpAddr;

pub use client::reports;
use rxe_core::fault::Injected;
pub use rxe_core::inspect::{
    Completions, CqSnapshot, QpSnapshot, Queue, Snapshot, SrqSnapshot, Stall, Use, Work,
};
use serde::{Deserialize, Serialize};
pub(crate) use server::Server;

/// One device. The names of the fields are those of `urxe stat --json`, and so must never change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub pid: u32,
    pub program: String,
    pub name: String,
    pub status: Status,
    /// Only from a running process.
    #[serde(flatten)]
    pub details: Option<Details>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Running,
    /// By a signal or a debugger.
    Stopped,
    Unresponsive,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Details {
    pub netdev: String,
    pub udp_port: u16,
    pub gids: Vec<IpAddr>,
    pub link_up: bool,
    pub io: String,
    pub strict: bool,
    pub faults: Option<FaultReport>,
    #[serde(flatten)]
    pub snapshot: Snapshot,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FaultReport {
    pub spec: String,
    pub seed: u64,
    #[serde(flatten)]
    pub injected: Injected,
}

fn own_uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// A socket's name goes on with `PID/DEVICE/RANDOM`.
fn name_prefix() -> String {
    format!("urxe/stat/{}/", own_uid())
}

/// The name of a process, which is its own to choose.
pub(crate) fn program(process: impl std::fmt::Display) -> String {
    let name = std::fs::read(format!("/proc/{process}/comm")).unwrap_or_default();
    String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into_owned()
}
