//! Network namespaces that stand in for machines.

use std::fs::{self, Permissions};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{Process, Program, repository, urxe_binary};

const NOBODY: u32 = 65534;
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A network namespace and a home directory, with `urxe` on the path. Both are removed when the host is
/// dropped.
pub struct Host {
    /// Keeps the namespace alive.
    holder: Process,
    home: TempDir,
    /// The last part of this host's addresses on a [`Link`].
    number: Option<u8>,
}

/// A veth pair between two hosts, whose ends are both named [`Link::NETDEV`].
#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub mtu: u32,
    pub ipv6: bool,
}

impl Default for Link {
    fn default() -> Self {
        Self { mtu: 1500, ipv6: true }
    }
}

impl Link {
    pub const NETDEV: &str = "eth0";

    /// Two new hosts on this link, whose programs have `URXE_NETDEV` set to it.
    pub fn hosts(self) -> (Host, Host) {
        let a = Host::new(None, Some(1));
        let b = Host::new(Some(&a), Some(2));
        let netdev = Self::NETDEV;
        a.configure(&format!("ip link add {netdev} type veth peer name {netdev} netns {}", b.holder.pid()));
        for host in [&a, &b] {
            self.bring_up(host);
        }
        for host in [&a, &b] {
            host.configure(&format!("until ip link show {netdev} | grep -q 'state UP'; do sleep 0.01; done"));
            // GID 0 changes when the link-local address comes, which may be later. IPv6 needs an MTU of 1280.
            if self.ipv6 && self.mtu >= 1280 {
                let usable = format!("ip -6 address show dev {netdev} scope link -tentative");
                host.configure(&format!("until {usable} | grep -q fe80; do sleep 0.01; done"));
            }
        }
        (a, b)
    }

    fn bring_up(self, host: &Host) {
        let (netdev, mtu, ipv4) = (Self::NETDEV, self.mtu, host.ipv4());
        host.configure(&format!(
            "echo 0 > /proc/sys/net/ipv6/conf/{netdev}/accept_dad
             ip address add {ipv4}/24 dev {netdev}
             ip link set {netdev} mtu {mtu} up"
        ));
        if self.ipv6 {
            host.configure(&format!("ip address add {}/64 dev {netdev} nodad", host.ipv6()));
        } else {
            host.disable_ipv6();
        }
    }
}

impl Host {
    /// A host with nothing but loopback.
    pub fn alone() -> Self {
        Self::new(None, None)
    }

    /// One more host, whose [`Link::NETDEV`] leads to a new interface `name` of this one. Neither has an address.
    pub fn branch(&self, name: &str) -> Host {
        let far = Host::new(Some(self), Some(1));
        let (netdev, pid) = (Link::NETDEV, far.holder.pid());
        self.configure(&format!("ip link add {name} type veth peer name {netdev} netns {pid}"));
        let ends = [(self, name), (&far, netdev)];
        for (host, name) in ends {
            host.configure(&format!(
                "echo 0 > /proc/sys/net/ipv6/conf/{name}/accept_dad; ip link set {name} up"
            ));
        }
        for (host, name) in ends {
            host.configure(&format!("until ip link show {name} | grep -q 'state UP'; do sleep 0.01; done"));
        }
        far
    }

    /// Without root, hosts that are to be joined have to be in one user namespace: the `neighbour`'s.
    fn new(neighbour: Option<&Host>, number: Option<u8>) -> Self {
        let unshare = match neighbour {
            Some(neighbour) => neighbour.admin("unshare --net"),
            None if is_root() => Program::new("unshare --net"),
            None => Program::new("unshare --net --map-root-user"),
        };
        let mut holder = unshare.args(["sh", "-c", "echo ready; exec cat"]).spawn();
        holder.wait_for("ready");

        let host = Self { holder, home: make_home(), number };
        host.configure("ip link set lo up");
        host.install(urxe_binary());
        host
    }

    pub fn ipv4(&self) -> Ipv4Addr {
        self.number.map_or(Ipv4Addr::LOCALHOST, |number| Ipv4Addr::new(192, 0, 2, number))
    }

    pub fn ipv6(&self) -> Ipv6Addr {
        self.number.map_or(Ipv6Addr::LOCALHOST, |n| Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, n.into()))
    }

    /// Returns the interface that this host's programs use.
    pub fn netdev(&self) -> &'static str {
        self.number.map_or("lo", |_| Link::NETDEV)
    }

    /// Returns the home and working directory of this host's programs.
    pub fn home(&self) -> &Path {
        self.home.path()
    }

    /// A command line, split at spaces, to run under `urxe run` without privilege.
    pub fn urxe(&self, line: &str) -> Program {
        self.command(&format!("urxe run -- {line}"))
    }

    /// The file that `urxe run` preloads.
    pub fn library(&self) -> String {
        self.urxe("printenv LD_PRELOAD").succeeds().stdout.trim_end().replace("-${PLATFORM}", "")
    }

    /// A command line, split at spaces, to run without privilege.
    pub fn command(&self, line: &str) -> Program {
        let user = match is_root() {
            true => format!("--reuid {NOBODY} --regid {NOBODY} --clear-groups"),
            false => String::new(),
        };
        let program = self.admin(&format!("setpriv --pdeathsig KILL --bounding-set -all {user} -- {line}"));
        match self.number {
            Some(_) => program.env("URXE_NETDEV", Link::NETDEV),
            None => program,
        }
    }

    /// A command line, split at spaces, to run with the right to change and watch the network.
    pub fn admin(&self, line: &str) -> Program {
        let user = if is_root() { "" } else { "--user --preserve-credentials" };
        Program::new(&format!("nsenter --target {} --net {user} -- {line}", self.holder.pid()))
            .directory(self.home())
            .env("HOME", self.home())
            .env("PATH", format!("{}:{PATH}", self.home().display()))
    }

    /// Runs a shell script as [`Self::admin`].
    pub fn configure(&self, script: &str) {
        self.admin("sh -ec").arg(script).succeeds();
    }

    pub fn disable_ipv6(&self) {
        self.configure("echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6");
    }

    /// Makes each packet that this host sends a frame of its own, as on a wire, instead of part of a GSO
    /// batch.
    pub fn disable_segmentation_offload(&self) {
        self.configure(&format!("ethtool --offload {} tx-udp-segmentation off", self.netdev()));
    }

    /// Drops at random this many in a thousand of the RoCE frames that arrive.
    ///
    /// A GSO batch is one frame, unless the sender has called [`Self::disable_segmentation_offload`].
    pub fn lose_per_mille(&self, share: u32) {
        self.configure(&format!(
            "nft 'add table inet loss; flush table inet loss
                  add chain inet loss input {{ type filter hook input priority 0; }}
                  add rule inet loss input udp dport 4791 numgen random mod 1000 < {share} drop'"
        ));
    }

    /// Returns true if a TCP socket listens on `port`.
    pub fn listens_on(&self, port: u16) -> bool {
        // Reading /proc/net/tcp would walk the whole machine's table of connections.
        !self.admin(&format!("ss -Hltn sport = :{port}")).succeeds().stdout.is_empty()
    }

    /// Copies a file, named from the root of the repository, into the home, which is on the path.
    pub fn install(&self, file: impl AsRef<Path>) -> PathBuf {
        let file = repository().join(file);
        // A copy made in this process could be held open by another thread's fork, and so be busy.
        Program::new("install").arg(&file).arg(self.home()).succeeds();
        self.home().join(file.file_name().expect("a file"))
    }

    /// Compiles `tests/tests/clients/NAME.c` as the program `NAME`, linked with the system's libraries.
    pub fn compile(&self, name: &str, flags: &[&str]) {
        let output = Command::new("cc")
            .args(["-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror", "-g", "-pthread", "-o"])
            .arg(self.home().join(name))
            .arg(repository().join(format!("tests/tests/clients/{name}.c")))
            .args(flags)
            .output()
            .expect("cc is installed");
        assert!(output.status.success(), "{name}.c:\n{}", String::from_utf8_lossy(&output.stderr));
    }
}

fn make_home() -> TempDir {
    let home = TempDir::with_prefix("urxe-test-").expect("a temporary directory");
    fs::set_permissions(&home, Permissions::from_mode(0o755)).expect("the directory is ours");
    if is_root() {
        chown(&home, Some(NOBODY), Some(NOBODY)).expect("root may give a directory away");
    }
    home
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}
