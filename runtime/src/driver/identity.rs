//! The devices that a [`Config`] asks for: their names and the settings of their ports, before any is opened.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rxe_core::ensure;
use urxe_net::{GidIndexes, Io, Link};

use crate::config::DEVICES;
use crate::os::checkers::valgrind;
use crate::os::net_error;
use crate::{Config, Result};

/// libibverbs and the kernel have 64 bytes for a name, including its terminating zero.
const LONGEST_NAME: usize = 63;

pub struct Identity {
    pub name: String,
    pub port: urxe_net::Config,
    is_removed: AtomicBool,
}

impl Identity {
    /// Returns the devices that `config` asks for. There is at least one.
    pub fn all(config: &Config) -> Result<Vec<Self>> {
        let netdevs = netdevs(config)?;
        let names = names(config, netdevs.len())?;
        config.fault.ensure_devices(&Vec::from_iter(names.iter().map(String::as_str)))?;
        // One interface that is missing or has no address must not take the other devices with it.
        let may_start_down = netdevs.len() > 1 && config.devices == 1;
        let identity = |(index, (name, netdev)): (usize, (String, Option<String>))| {
            let default_device = (config.devices > 1).then_some(index as u8);
            // Several default devices reach each other by IPv4 alone. And the receiver of a datagram from another host
            // can tell the sender's LID only from an IPv4 address, so the usual GID must be that.
            let needs_ipv4_gid0 = default_device.is_some() || (config.infiniband && netdev.is_some());
            let port = urxe_net::Config {
                netdev,
                default_device,
                udp_port: config.udp_port,
                // Valgrind cannot see what io_uring writes, and stalls in its waits.
                io: if config.io == Io::Auto && valgrind::is_running() { Io::Sockets } else { config.io },
                no_gso: config.no_gso,
                may_start_down,
                ipv4_gid0: config.ipv4_gid0 || needs_ipv4_gid0,
                has_lid: config.infiniband,
                gid_indexes: GidIndexes::default(),
            };
            Self { name, port, is_removed: false.into() }
        };
        let all: Vec<_> = names.into_iter().zip(netdevs).enumerate().map(identity).collect();
        if may_start_down && !all.iter().any(|identity| identity.check_link().is_ok()) {
            all[0].check_link()?;
        }
        Ok(all)
    }

    /// Fails if the device's interface cannot serve it at present.
    fn check_link(&self) -> Result<()> {
        Link::of(&urxe_net::Config { may_start_down: false, ..self.port.clone() })
            .map(drop)
            .map_err(net_error)
    }

    /// Returns the device's link as the host has it now.
    pub fn link(&self) -> Result<Link> {
        Link::of(&self.port).map_err(net_error)
    }

    pub fn set_removed(&self, is_removed: bool) {
        self.is_removed.store(is_removed, SeqCst);
    }

    pub fn is_removed(&self) -> bool {
        self.is_removed.load(SeqCst)
    }
}

fn netdevs(config: &Config) -> Result<Vec<Option<String>>> {
    // Resolve `auto` now, so that a device stays on its interface if the default route moves.
    let resolve = |name: &String| match Link::is_auto(name) {
        true => Link::query(Some(name)).map(|link| link.name).map_err(net_error),
        false => Ok(name.clone()),
    };
    let netdevs = config.netdevs.iter().map(resolve).collect::<Result<Vec<_>>>()?;
    for (index, name) in netdevs.iter().enumerate() {
        ensure!(!netdevs[..index].contains(name), EINVAL, "interface {name} is given twice; give it once");
    }
    let count = config.devices;
    ensure!(
        DEVICES.contains(&count),
        EINVAL,
        "there are 1 to {} default devices, not {count}",
        DEVICES.end()
    );
    let Some(first) = netdevs.first() else { return Ok(vec![None; count.into()]) };
    ensure!(
        count == 1,
        EINVAL,
        "{count} default devices cannot go with interface {first}; give an interface for each device instead"
    );
    Ok(netdevs.into_iter().map(Some).collect())
}

fn names(config: &Config, count: usize) -> Result<Vec<String>> {
    if let Some(extra) = config.names.get(count) {
        let reason =
            format!("there is no device left for the name {extra:?}; ask for {} devices", config.names.len());
        return Err(crate::Error::new(libc::EINVAL, reason));
    }
    let default = (config.names.len()..count).map(|index| format!("rxe{index}"));
    let names: Vec<_> = config.names.iter().cloned().chain(default).collect();
    for (index, name) in names.iter().enumerate() {
        // Names are used in paths and in comma-separated lists.
        let is_plain = name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
        ensure!(
            is_plain && name.len() <= LONGEST_NAME,
            EINVAL,
            "{name:?} cannot name a device; use a letter or digit, and up to 62 more of those or _ - ."
        );
        let is_repeated = names[..index].iter().any(|other| other.eq_ignore_ascii_case(name));
        ensure!(!is_repeated, EINVAL, "two devices would be named {name:?}; give each a name of its own");
    }
    Ok(names)
}
