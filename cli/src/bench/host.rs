//! The machine that a benchmark runs on: its address, its kernel rxe, and what it lacks.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::{env, fs, thread};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use urxe::{Config, Io};

use super::job::{Case, Job, Part, Program, Subject};
use super::process::Group;
use super::sys;
use crate::options::DeviceOptions;

/// The programs that a benchmark needs, with the Debian packages that have them.
const PROGRAMS: [(&str, &str); 3] =
    [("ib_write_bw", "perftest"), ("iperf3", "iperf3"), ("ucx_perftest", "ucx-utils")];

pub struct Host {
    netdev: Option<String>,
    pub address: Ipv4Addr,
    /// Where `--server` listens. The benchmarks use the ports after it.
    pub port: u16,
    pub kernel: Option<KernelRxe>,
}

#[derive(Debug, PartialEq)]
pub struct KernelRxe {
    pub name: String,
    pub netdev: String,
    /// The index of its IPv4 GID.
    pub gid: u8,
}

/// What a report says of a host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    pub cpu: String,
    pub cores: usize,
    pub linux: String,
    pub netdev: String,
    pub mtu: u32,
    pub urxe: String,
}

/// What a host tells its peer.
#[derive(Debug, Serialize, Deserialize)]
pub struct Inventory {
    pub machine: Machine,
    /// Hosts with the same one are network namespaces of one machine.
    pub boot_id: String,
    /// Each thing that is missing, and how to get it.
    missing: BTreeMap<String, String>,
}

impl Host {
    pub fn new(netdev: Option<String>, port: u16) -> Result<Self> {
        let address = netdev.as_deref().map_or(Ok(Ipv4Addr::LOCALHOST), address_of)?;
        let kernel = KernelRxe::find(Path::new("/sys/class/infiniband"), netdev.as_deref());
        Ok(Self { netdev, address, port, kernel })
    }

    pub fn netdev(&self) -> &str {
        self.netdev.as_deref().unwrap_or("lo")
    }

    /// Not port 4791, which kernel rxe holds wherever it is loaded.
    pub fn device_options(&self, subject: Subject) -> DeviceOptions {
        DeviceOptions {
            netdev: self.netdev.iter().cloned().collect(),
            udp_port: Some(self.port.to_string()),
            io: Some(if subject == Subject::Sockets { "sockets" } else { "auto" }.to_owned()),
            ..DeviceOptions::default()
        }
    }

    /// Starts the servers of a job, and returns once they listen.
    pub fn start_servers(&self, job: Job) -> Result<Group> {
        let mut group = Group::new(job);
        for index in 0..job.case.servers() {
            let part = Part { job, is_server: true, server: self.address, port: self.port_of(index) };
            group.start_listener(part.command(self)?, part.port)?;
        }
        Ok(group)
    }

    pub fn start_clients(&self, job: Job, server: Ipv4Addr) -> Result<Group> {
        let mut group = Group::new(job);
        for index in 0..job.case.clients() {
            let port = self.port_of(index % job.case.servers().max(1));
            group.start(Part { job, is_server: false, server, port }.command(self)?)?;
        }
        Ok(group)
    }

    fn port_of(&self, server: u32) -> u16 {
        self.port + 1 + server as u16
    }

    /// A device that does not open says why in the runs.
    fn falls_back_to_sockets(&self) -> bool {
        let mut config = Config::default();
        config.udp_port = self.port;
        urxe::verbs::Context::open(&config).is_ok_and(|context| context.io() == Io::Sockets)
    }

    pub fn inventory(&self) -> Result<Inventory> {
        let mut missing = BTreeMap::new();
        for (program, package) in PROGRAMS.into_iter().filter(|(program, _)| !is_installed(program)) {
            missing.insert(program.to_owned(), format!("apt install {package}"));
        }
        if self.kernel.is_none() {
            let netdev = self.netdev.as_deref().unwrap_or("NETDEV");
            let advice = format!("use --vm, or as root: rdma link add rxe0 type rxe netdev {netdev}");
            missing.insert("kernel rxe".to_owned(), advice);
        }
        if self.falls_back_to_sockets() {
            missing
                .insert("io_uring".to_owned(), "so the subject urxe is on plain sockets already".to_owned());
        }
        let cpu = read("/proc/cpuinfo").lines().find_map(|line| {
            Some(line.strip_prefix("model name")?.trim_start_matches(['\t', ' ', ':']).to_owned())
        });
        let machine = Machine {
            cpu: cpu.unwrap_or_else(|| env::consts::ARCH.to_owned()),
            cores: thread::available_parallelism()?.get(),
            linux: read("/proc/sys/kernel/osrelease"),
            netdev: self.netdev().to_owned(),
            mtu: sys::mtu(self.netdev())?,
            urxe: env!("CARGO_PKG_VERSION").to_owned(),
        };
        Ok(Inventory { machine, boot_id: read("/proc/sys/kernel/random/boot_id"), missing })
    }
}

impl Inventory {
    /// Why a case cannot run there, and the way out.
    pub fn obstacle(&self, case: Case) -> Option<String> {
        let program = match case.program() {
            Program::Perftest(_) => Some("ib_write_bw"),
            Program::Iperf => Some("iperf3"),
            Program::Ucx => Some("ucx_perftest"),
            Program::Worker => None,
        };
        let device = match case.on {
            Subject::Kernel => Some("kernel rxe"),
            Subject::Sockets => Some("io_uring"),
            _ => None,
        };
        program
            .into_iter()
            .chain(device)
            .find_map(|need| Some(format!("{need} is missing ({})", self.missing.get(need)?)))
    }
}

impl KernelRxe {
    fn find(class: &Path, wanted: Option<&str>) -> Option<Self> {
        fs::read_dir(class).ok()?.flatten().find_map(|device| {
            let netdev = read(device.path().join("parent"));
            if read(device.path().join("node_desc")) != "rxe" || wanted.is_some_and(|wanted| wanted != netdev)
            {
                return None;
            }
            let gid = (0..=u8::MAX).find(|index| {
                let gid = read(device.path().join(format!("ports/1/gids/{index}")));
                gid.parse::<Ipv6Addr>().is_ok_and(|gid| gid.to_ipv4_mapped().is_some())
            })?;
            Some(Self { name: device.file_name().into_string().ok()?, netdev, gid })
        })
    }
}

fn address_of(netdev: &str) -> Result<Ipv4Addr> {
    let address = if_addrs::get_if_addrs()?.into_iter().find_map(|interface| match interface.ip() {
        IpAddr::V4(address) if interface.name == netdev => Some(address),
        _ => None,
    });
    address.with_context(|| {
        format!("no interface {netdev:?} with an IPv4 address: `ip -4 address` lists those there are")
    })
}

fn is_installed(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .any(|directory| directory.join(program).is_file())
}

/// A file of the kernel's, or nothing if there is none.
pub fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernel_rxe_is_told_from_urxe_and_found_by_its_interface() {
        let class = tempfile::tempdir().unwrap();
        for device in ["rxe0", "soft"] {
            let gids = class.path().join(device).join("ports/1/gids");
            fs::create_dir_all(&gids).unwrap();
            fs::write(class.path().join(device).join("node_desc"), "urxe\n").unwrap();
            fs::write(class.path().join(device).join("parent"), "eth1\n").unwrap();
            fs::write(gids.join("0"), "fe80:0000:0000:0000:dc8d:5eff:fe3f:1583\n").unwrap();
            fs::write(gids.join("1"), "0000:0000:0000:0000:0000:ffff:c000:0201\n").unwrap();
        }
        assert_eq!(KernelRxe::find(class.path(), None), None);

        fs::write(class.path().join("soft/node_desc"), "rxe\n").unwrap();
        let rxe = KernelRxe { name: "soft".to_owned(), netdev: "eth1".to_owned(), gid: 1 };
        assert_eq!(KernelRxe::find(class.path(), Some("eth1")), Some(rxe));
        assert_eq!(KernelRxe::find(class.path(), Some("eth0")), None);
    }
}
