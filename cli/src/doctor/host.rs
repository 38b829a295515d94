//! Checks the local machine. Each check performs the operation instead of inspecting a setting.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use urxe::verbs::Mtu;
use urxe::{Config, Connection, Context, Io, Options};
use urxe_net::{Link, Port, Waiter};

use super::Findings;

/// The `rmem_max` that grants a socket the device's full request. The kernel doubles this value.
const ADVISED_LIMIT: usize = 4 << 20;
/// The smallest link MTU that carries 4096 bytes of payload under any headers.
const JUMBO: u32 = 4184;
const TIMEOUT: Duration = Duration::from_secs(10);

/// Checks one interface. Returns the settings of the device's port, if it can be opened.
pub(super) fn check(
    config: &Config,
    netdev: Option<String>,
    findings: &mut Findings,
) -> Option<urxe_net::Config> {
    let link = findings.need("interface", Link::query(netdev.as_deref()))?;
    interface(&link, findings);
    let settings =
        urxe_net::Config { netdev, udp_port: config.udp_port, io: Io::Uring, ..Default::default() };
    let (port, receiver) = findings.need("port", Port::open(&settings))?;
    match super::nic::conflict(&link.name, config.udp_port) {
        Some(conflict) => findings.fail("port", conflict),
        None => findings.ok("port", format_args!("UDP port {} can be used", config.udp_port)),
    }
    let has_io = io_uring(&port, config.io, findings);
    batching(&port, config, findings);
    buffers(&port, findings);
    mtu(&link, findings);
    let local_ports = port.local_ports();
    drop((port, receiver));
    if has_io {
        let mut config = config.clone();
        config.netdevs = Vec::from_iter(settings.netdev.clone());
        traffic(&config, local_ports, findings);
    }
    Some(urxe_net::Config { io: Io::Sockets, ..settings })
}

fn interface(link @ Link { name, up, .. }: &Link, findings: &mut Findings) {
    if *up {
        let gids: Vec<_> = link.gids().take(2).map(|(_, gid)| gid.to_string()).collect();
        findings.ok("interface", format_args!("{name} is up, and its first GIDs are {}", gids.join(" and ")));
    } else {
        findings
            .fail("interface", format_args!("{name} is down: check its cable, or run ip link set {name} up"));
    }
}

/// Checks io_uring. Returns true if the `wanted` I/O back end can be used.
fn io_uring(port: &Arc<Port>, wanted: Io, findings: &mut Findings) -> bool {
    const ADVICE: &str = "to allow it, set the sysctl kernel.io_uring_disabled=0 and permit it in the container's seccomp profile";
    match Waiter::new(port.clone()) {
        Ok(_) => findings.ok("io_uring", "it is available"),
        Err(error) if wanted == Io::Uring => {
            findings.fail("io_uring", format_args!("{error}; {ADVICE}"));
            return false;
        }
        Err(error) => {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            findings.warn(
                "io_uring",
                format_args!("it is not available ({cause}), so plain sockets are used; {ADVICE}"),
            );
        }
    }
    true
}

fn batching(port: &Port, config: &Config, findings: &mut Findings) {
    match port.has_gso() {
        true if config.no_gso => {
            findings.warn("GSO", "packets leave one by one, which is slow, because of --no-gso")
        }
        true => findings.ok("GSO", "the kernel takes packets in batches"),
        false => findings.warn(
            "GSO",
            "packets leave one by one, which is slow: use Linux 5.0 or later, outside a sandbox",
        ),
    }
}

/// RC has flow control and does not depend on the buffer, so a small one is no cause for a warning.
fn buffers(port: &Port, findings: &mut Findings) {
    let fact = format!("a socket can hold {} KiB", port.receive_buffer() >> 10);
    if port.receive_buffer() >= ADVISED_LIMIT {
        return findings.ok("buffers", fact);
    }
    findings.ok(
        "buffers",
        format_args!(
            "{fact}, which is enough for RC; bursts of UD or UC, and a receiver that is often off its CPU, \
             lose less with sysctl -w net.core.rmem_max={ADVISED_LIMIT} net.core.wmem_max={ADVISED_LIMIT}"
        ),
    );
}

fn mtu(&Link { ref name, mtu, .. }: &Link, findings: &mut Findings) {
    let active = Mtu::for_link(mtu).bytes();
    let fact = format!("{name} has MTU {mtu}, which makes the active MTU {active}");
    if mtu >= JUMBO {
        return findings.ok("MTU", fact);
    }
    findings.warn(
        "MTU",
        format_args!("{fact}: for 4096, run ip link set {name} mtu 9000, and likewise on peers and switches"),
    );
}

/// Sends a message to this host. A device that opens and then carries nothing usually means a firewall.
fn traffic(config: &Config, ports: RangeInclusive<u16>, findings: &mut Findings) {
    let exchange = || -> anyhow::Result<()> {
        let (mut a, mut b) = Connection::pair(&Context::open(config)?, Options::default())?;
        let message: Vec<u8> = (0..=u8::MAX).cycle().take(1 << 16).collect();
        b.recv(vec![0; message.len()])?;
        a.send(message.clone())?;
        a.wait(TIMEOUT)?.bytes()?;
        anyhow::ensure!(b.wait(TIMEOUT)?.bytes()? == message, "its bytes have changed");
        Ok(())
    };
    match exchange() {
        Ok(()) => findings.ok("traffic", "a message from this host to itself arrives"),
        Err(error) => findings.fail(
            "traffic",
            format_args!(
                "a message from this host to itself fails ({error}): bring lo up, and let UDP ports {} to {} through the firewall on it",
                ports.start(),
                ports.end()
            ),
        ),
    }
}
