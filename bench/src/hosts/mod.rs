//! Two network namespaces on an emulated link, and a benchmark between them.
//!
//! Namespaces belong to a thread. One thread makes the far host and starts the server in it, then moves on to the
//! near host and runs the clients.

mod buffers;

use std::fs::{self, File};
use std::io::{self, Seek};
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::process::{getegid, geteuid};
use rustix::thread::{CapabilitySet, capabilities};

use crate::host::{Host, find_program};
use crate::line::ANSWER_TIMEOUT;
use crate::link::relay::Relay;
use crate::link::{Link, VIRTIO_HEADER};
use crate::os::{self, namespace};
use crate::procfs::is_listening;
use crate::ratio;
use crate::remote::RemoteHost;
use crate::report::Report;
use crate::rounds::{Bench, Plan};

const NETDEV: &str = "eth0";
const NEAR: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const FAR: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);

/// `urxe bench --server` on the far host.
struct Server {
    child: Child,
    log: File,
}

/// Becomes root of a new user namespace, unless this process can already create network namespaces. The
/// process must be single-threaded.
pub fn gain_rights() -> Result<()> {
    if capabilities(None)?.effective.contains(CapabilitySet::SYS_ADMIN | CapabilitySet::NET_ADMIN) {
        return Ok(());
    }
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    let enter = || {
        namespace::enter_new_user()?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("0 {group} 1"))
    };
    enter().context("--link needs user namespaces, or else root")
}

pub fn run(link: &Link, plan: &Plan, port: u16, baseline: Option<&Path>) -> Result<Report> {
    let run = || {
        link.buffer_bytes.map_or(Ok(()), buffers::cap)?;
        let far_tap = enter_new_host(link, FAR, NEAR)?;
        let _server = Server::start(port, baseline)?;
        let near_tap = enter_new_host(link, NEAR, FAR)?;
        let relay = Relay::start(link, [near_tap, far_tap], VIRTIO_HEADER, port)?;

        let mut host = Host::new(Some(NETDEV.to_owned()), port, baseline.map(Path::to_owned))?;
        // The machine's RDMA devices show in every namespace, but are on none of these interfaces.
        host.kernel = None;
        let peer = RemoteHost::connect(&FAR.to_string(), port)?;
        let mut report =
            Bench::new(host, Some(peer), ratio::Path::Emulated(link), Some(&relay))?.run(plan)?;
        report.notes.extend(relay.lateness());
        Ok(report)
    };
    thread::scope(|scope| scope.spawn(run).join().map_err(|_| anyhow!("a thread panicked"))?)
}

/// Moves this thread to a new network namespace, and returns the tap behind that namespace's interface.
fn enter_new_host(link: &Link, address: Ipv4Addr, neighbour: Ipv4Addr) -> Result<OwnedFd> {
    namespace::enter_new_network().context("cannot make a network namespace")?;
    // UCX finds interfaces in sysfs, which shows the namespace that mounted it.
    if let Err(error) = namespace::mount_own_sysfs() {
        eprintln!("urxe: UCX's rows on TCP will fail, since sysfs cannot be mounted: {error}");
    }
    let tap = namespace::create_tap(NETDEV).context("--link needs to make a tap with /dev/net/tun")?;
    namespace::set_tap_offloads(&tap, link.offload)
        .context("a tap takes UDP batches only from Linux 6.2 on: add offload=off to the link")?;
    // With duplicate address detection, the link-local address would appear a second later and change the GID
    // table mid-run. The write fails if the kernel has no IPv6.
    let _ = fs::write(format!("/proc/sys/net/ipv6/conf/{NETDEV}/accept_dad"), "0");

    let mac = |address: Ipv4Addr| format!("02:00:00:00:00:{:02x}", address.octets()[3]);
    ip("link set lo up")?;
    // The interface's own queue must never be the one that overflows.
    ip(&format!("link set {NETDEV} address {} mtu {} txqueuelen 20000 up", mac(address), link.mtu))?;
    ip(&format!("address add {address}/24 dev {NETDEV}"))?;
    ip(&format!("neighbour add {neighbour} lladdr {} dev {NETDEV}", mac(neighbour)))?;
    // A route can force CUBIC even where the machine does not let programs select it.
    ip(&format!("route add {neighbour} dev {NETDEV} congctl lock cubic"))?;
    Ok(tap)
}

fn ip(arguments: &str) -> Result<()> {
    let program = find_program("ip").context("--link needs ip: apt install iproute2")?;
    let output = Command::new(program).args(arguments.split(' ')).output().context("cannot run ip")?;
    ensure!(output.status.success(), "ip {arguments}: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

impl Server {
    /// Starts the server, and waits until it listens.
    fn start(port: u16, baseline: Option<&Path>) -> Result<Self> {
        let (mut command, log) = (Command::new(env::current_exe()?), tempfile::tempfile()?);
        command.args(["bench", "--server", "--netdev", NETDEV, "--port", &port.to_string()]);
        command.args(baseline.iter().flat_map(|path| [Path::new("--baseline"), path]));
        os::end_with_us(command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log.try_clone()?));
        let mut server = Self { child: command.spawn().context("cannot start the far host's server")?, log };

        let deadline = Instant::now() + 3 * ANSWER_TIMEOUT;
        while !is_listening(port) {
            if server.child.try_wait()?.is_some() || Instant::now() > deadline {
                server.log.rewind()?;
                bail!("the far host's server did not start: {}", io::read_to_string(&server.log)?.trim());
            }
            thread::sleep(Duration::from_millis(5));
        }
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
