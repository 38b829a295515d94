//! A host's description and missing prerequisites. Both go into the report, and to the other host.

use std::collections::BTreeMap;
use std::{env, thread};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use urxe::{Config, Io};

use super::case::{Case, Program, Subject};
use super::host::{Host, find_program};
use super::os;
use super::procfs::read;

/// The programs that a benchmark needs, with the Debian packages that have them.
const PROGRAMS: [(&str, &str); 10] = [
    ("valkey-server", "valkey-server"),
    ("valkey-benchmark", "valkey-tools"),
    ("ib_write_bw", "perftest"),
    ("iperf3", "iperf3"),
    ("ucx_perftest", "ucx-utils"),
    ("fi_pingpong", "libfabric-bin"),
    ("qperf", "qperf"),
    ("iscsi-perf", "libiscsi-bin"),
    ("tgtd", "tgt"),
    ("python3", "python3"),
];
const KERNEL_RXE: &str = "kernel rxe";
const IO_URING: &str = "io_uring";
const BASELINE: &str = "the baseline";
const INTERFACE: &str = "an interface other than loopback";

/// The description of a host in a report.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    pub cpu: String,
    pub cores: usize,
    pub linux: String,
    pub netdev: String,
    pub mtu: u32,
    pub urxe: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Inventory {
    pub machine: Machine,
    /// Two hosts with the same boot ID are network namespaces of one machine.
    pub boot_id: String,
    /// Each thing that is missing, and how to get it.
    missing: BTreeMap<String, String>,
}

impl Inventory {
    pub fn take(host: &Host) -> Result<Self> {
        let boot_id = read("/proc/sys/kernel/random/boot_id");
        Ok(Self { machine: machine(host)?, boot_id, missing: missing(host)? })
    }

    /// Returns the reason why `case` cannot run on this host, with advice, or `None` if it can.
    pub fn obstacle(&self, case: Case) -> Option<String> {
        let programs: &[&str] = match case.program() {
            Program::Perftest(traffic) if traffic.has_rival => &["ib_write_bw", "iperf3"],
            Program::Perftest(_) => &["ib_write_bw"],
            Program::Iperf => &["iperf3"],
            Program::Ucx => &["ucx_perftest"],
            Program::Fabric => &["fi_pingpong", INTERFACE],
            Program::Qperf => &["qperf"],
            Program::Iscsi => &["iscsi-perf", "tgtd"],
            Program::Valkey => &["valkey-server", "valkey-benchmark"],
            Program::Mooncake(_) => &["python3"],
            Program::Worker => &[],
        };
        let device = match case.on {
            Subject::Kernel => Some(KERNEL_RXE),
            Subject::Sockets => Some(IO_URING),
            Subject::Baseline => Some(BASELINE),
            _ => None,
        };
        let mut needs = programs.iter().copied().chain(device);
        needs.find_map(|need| Some(format!("{need} is missing ({})", self.missing.get(need)?)))
    }
}

fn machine(host: &Host) -> Result<Machine> {
    let cpu = read("/proc/cpuinfo").lines().find_map(|line| {
        Some(line.strip_prefix("model name")?.trim_start_matches(['\t', ' ', ':']).to_owned())
    });
    Ok(Machine {
        cpu: cpu.unwrap_or_else(|| env::consts::ARCH.to_owned()),
        cores: thread::available_parallelism()?.get(),
        linux: read("/proc/sys/kernel/osrelease"),
        netdev: host.netdev().to_owned(),
        mtu: os::mtu(host.netdev())?,
        urxe: env!("CARGO_PKG_VERSION").to_owned(),
    })
}

fn missing(host: &Host) -> Result<BTreeMap<String, String>> {
    let mut missing = BTreeMap::new();
    let mut check = |need: &str, is_there: bool, advice: &str| {
        missing.extend((!is_there).then(|| (need.to_owned(), advice.to_owned())));
    };
    for (program, package) in PROGRAMS {
        check(program, find_program(program).is_some(), &format!("apt install {package}"));
    }
    let netdev = if host.address.is_loopback() { "NETDEV" } else { host.netdev() };
    let advice = format!("use --vm, or as root: rdma link add rxe0 type rxe netdev {netdev}");
    check(KERNEL_RXE, host.kernel.is_some(), &advice);
    check(IO_URING, !falls_back_to_sockets(host), "so the subject urxe is on plain sockets already");
    check(BASELINE, host.baseline.is_some(), "give --baseline PATH at each end");
    let has_interface = if_addrs::get_if_addrs()?.iter().any(|interface| !interface.is_loopback());
    check(INTERFACE, has_interface, "libfabric needs one with an address");
    Ok(missing)
}

/// Returns false if the device cannot be opened at all: the runs will then report the reason.
fn falls_back_to_sockets(host: &Host) -> bool {
    let mut config = Config::default();
    config.udp_port = host.port;
    urxe::verbs::Context::open(&config).is_ok_and(|context| context.io() == Io::Sockets)
}
