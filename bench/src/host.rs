//! The machine that a benchmark runs on: its address, its devices and its programs.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};

use super::case::Subject;
use super::procfs::read;

pub struct Host {
    netdev: Option<String>,
    pub address: Ipv4Addr,
    /// Where `--server` listens. The benchmarks use the ports after it.
    pub port: u16,
    pub kernel: Option<KernelRxe>,
    /// Another `urxe` executable to compare with.
    pub baseline: Option<PathBuf>,
}

#[derive(Debug, PartialEq)]
pub struct KernelRxe {
    pub name: String,
    pub netdev: String,
    /// The index of its IPv4 GID.
    pub gid: u8,
}

impl Host {
    pub fn new(netdev: Option<String>, port: u16, baseline: Option<PathBuf>) -> Result<Self> {
        let address = netdev.as_deref().map_or(Ok(Ipv4Addr::LOCALHOST), address_of)?;
        let kernel = KernelRxe::find(Path::new("/sys/class/infiniband"), netdev.as_deref());
        Ok(Self { netdev, address, port, kernel, baseline })
    }

    pub fn netdev(&self) -> &str {
        self.netdev.as_deref().unwrap_or("lo")
    }

    /// The environment that configures urxe. It avoids UDP port 4791, which kernel rxe holds if loaded.
    pub fn device_variables(&self, subject: Subject) -> [(&'static str, String); 3] {
        [
            ("URXE_NETDEV", self.netdev.clone().unwrap_or_default()),
            ("URXE_UDP_PORT", self.port.to_string()),
            ("URXE_IO", if subject == Subject::Sockets { "sockets" } else { "auto" }.to_owned()),
        ]
    }

    /// The name of a subject's RDMA device, and the index of its IPv4 GID.
    pub fn device(&self, subject: Subject) -> Result<(&str, u8)> {
        match subject {
            Subject::Kernel => self.kernel.as_ref().map(|rxe| (&*rxe.name, rxe.gid)).context("no kernel rxe"),
            _ => Ok(("rxe0", 1)),
        }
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

/// Looks in `PATH`, and then where Debian keeps daemons, which is on root's path only.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let directories = env::split_paths(&path).chain([PathBuf::from("/usr/sbin")]);
    directories.map(|directory| directory.join(name)).find(|program| program.is_file())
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
