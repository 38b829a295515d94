//! How `urxe stat` sees into running programs, and how `urxe fault` reaches them.
//!
//! Each device listens on an abstract Unix socket, which needs no directory and goes with its
//! process. Its user or root connects, sends one [`Request`] or none, and is sent a [`Report`]. Both are JSON.

mod client;

use std::net::{IpAddr, SocketAddr};

pub use client::{Listener, listeners, reports, reports_of, reports_with_history, reports_with_resources};
use rxe_core::fault::Injected;
pub use rxe_core::inspect::{
    Completions, CqSnapshot, DirectionSnapshot, Limit, PeerSnapshot, QpSnapshot, Queue, Snapshot,
    SrqSnapshot, Stall, Use, Work,
};
use serde::{Deserialize, Serialize};

use super::recorder::{Blocked, Recording};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    /// Fill in [`Details::resources`].
    Resources,
    /// Fill in [`Details::recording`].
    History,
    /// First replace the faults by this spec.
    Faults(String),
}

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
    /// Stopped by a signal or a debugger.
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
    #[serde(default)]
    pub removed: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resources: Option<Resources>,
    /// The threads of the whole process that sleep in a verb.
    #[serde(default)]
    pub blocked: Vec<Blocked>,
    /// The recording of the whole process, if its flight recorder is on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recording: Option<Recording>,
    #[serde(flatten)]
    pub snapshot: Snapshot,
}

/// The objects that a snapshot leaves out.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Resources {
    pub contexts: usize,
    pub pds: Vec<u64>,
    /// Each memory region's PD and length.
    pub regions: Vec<(u64, u64)>,
    pub ids: Vec<IdSnapshot>,
}

/// An id of the connection manager. A listener has no `remote`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct IdSnapshot {
    pub port_space: u32,
    pub local: SocketAddr,
    pub remote: Option<SocketAddr>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FaultReport {
    pub spec: String,
    pub seed: u64,
    #[serde(flatten)]
    pub injected: Injected,
}

pub(crate) const ROOT: u32 = 0;

pub(crate) fn own_uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// The prefix of each socket's name, which continues with `UID/PID/DEVICE/RANDOM`.
pub(crate) const NAME_PREFIX: &str = "urxe/stat/";

/// Returns a process's name. The process controls it, so it is untrusted text.
pub fn program(process: impl std::fmt::Display) -> String {
    let name = std::fs::read(format!("/proc/{process}/comm")).unwrap_or_default();
    String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into_owned()
}

/// This process's program and arguments.
pub fn command_line() -> Vec<String> {
    let words = std::fs::read("/proc/self/cmdline").unwrap_or_default();
    String::from_utf8_lossy(&words).split_terminator('\0').map(String::from).collect()
}
