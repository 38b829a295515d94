//! Settings, from the program or from `URXE_*` variables.

use std::ffi::{OsStr, OsString};
use std::net::{Ipv4Addr, UdpSocket};
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::str::FromStr;

use rxe_core::Limits;

use crate::observe::recorder;
use crate::os::os_error;
use crate::{Error, Faults, Io, Result};

pub const DEVICES: RangeInclusive<u8> = 1..=32;

/// Which devices there are, and how they work.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// One device for each of these network interfaces. With none, there is one on loopback.
    pub netdevs: Vec<String>,
    /// How many default devices there are if no interface is given, up to 32. They have the addresses
    /// 127.0.0.1, 127.0.0.2 and so on.
    pub devices: u8,
    /// The names of the first devices, in place of `rxe0`, `rxe1` and so on.
    pub names: Vec<String>,
    /// Whether GID 0 is the IPv4 address, like GID 1, instead of the link-local IPv6 address, which no router forwards.
    pub ipv4_gid0: bool,
    /// If set, the C ABI shows InfiniBand ports, with LIDs.
    #[doc(hidden)]
    pub infiniband: bool,
    /// The UDP port, which must be the same at both ends. RoCEv2's is 4791. With 0 the devices take a free
    /// one, which `Context::udp_port` returns.
    pub udp_port: u16,
    /// How to do I/O.
    pub io: Io,
    /// Sends each packet by itself, which is slower. Use this if the NIC gives all segments of a GSO send the
    /// same IPv4 identification, which makes their ICRCs wrong for an RDMA card.
    pub no_gso: bool,
    /// Whether to survive access to any region that the program has unmapped, at a cost in speed.
    /// On-demand regions are always guarded.
    pub guard_memory: bool,
    /// Makes the device as unforgiving as hardware, and reports misuse.
    pub strict: bool,
    /// Makes the device do the worst that the verbs allow. This implies `strict`, and `seed` reproduces it.
    pub worst_case: bool,
    /// The faults to inject from the start.
    pub fault: Faults,
    /// The seed for random faults. If `None`, each device draws its own.
    pub seed: Option<u64>,
    /// A capture file to add every packet to.
    pub pcap: Option<PathBuf>,
    /// How many events the flight recorder keeps for `urxe trace`, and as many packets. 0 turns it off. If
    /// `None`, it is on in strict mode.
    pub history: Option<u32>,
    /// If set, the history is stored in the journal, for `urxe run --trace`.
    keeps_history: bool,
    /// Where to leave counts for `urxe run --summary`.
    pub(crate) journal: Option<PathBuf>,
    /// The file that gives each process of a run [its own random stream](crate::streams).
    pub(crate) streams: Option<PathBuf>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            netdevs: Vec::new(),
            devices: 1,
            names: Vec::new(),
            ipv4_gid0: false,
            infiniband: false,
            udp_port: 4791,
            io: Io::Auto,
            no_gso: false,
            guard_memory: false,
            strict: false,
            worst_case: false,
            fault: Faults::default(),
            seed: None,
            pcap: None,
            history: None,
            keeps_history: false,
            journal: None,
            streams: None,
        }
    }
}

impl Config {
    /// Returns the limits for these settings. `stream` seeds the worst case.
    pub(crate) fn limits(&self, stream: u64) -> Limits {
        if self.worst_case {
            return Limits::worst_case(stream);
        }
        if self.strict { Limits::strict() } else { Limits::default() }
    }

    /// Returns a copy in which UDP port 0 is replaced by a port that is free now.
    #[doc(hidden)]
    pub fn with_a_port(&self) -> Result<Self> {
        let free = || UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?.local_addr();
        let udp_port = match self.udp_port {
            0 => free().map_err(|error| os_error("find a free UDP port", error))?.port(),
            given => given,
        };
        Ok(Self { udp_port, ..self.clone() })
    }

    pub(crate) fn recorder(&self) -> recorder::Settings<'_> {
        let (entries, journal) = (self.history, self.journal.as_deref());
        recorder::Settings { entries, is_strict: self.strict, journal, is_kept: self.keeps_history }
    }

    /// The defaults, changed by the `URXE_*` variables that are set and not empty.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| std::env::var_os(name))
    }

    #[doc(hidden)]
    pub fn from_variables(get: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let variables = Variables(&get);
        let default = Self::default();
        let count = |text: &str| text.parse().ok().filter(|count| DEVICES.contains(count));
        let link_layer = |text: &str| match text.to_lowercase().as_str() {
            "ethernet" => Some(false),
            "infiniband" => Some(true),
            _ => None,
        };
        let port = |text: &str| match text.eq_ignore_ascii_case("auto") {
            true => Some(0),
            false => u16::from_str(text).ok().filter(|&port| port != 0),
        };
        let history = |text: &str| text.parse().ok().filter(|&entries| entries <= recorder::MOST_ENTRIES);
        Ok(Self {
            netdevs: variables.list("URXE_NETDEV"),
            devices: variables
                .parse("URXE_DEVICES", "a number from 1 to 32", count)?
                .unwrap_or(default.devices),
            names: variables.list("URXE_NAME"),
            ipv4_gid0: variables.switch("URXE_IPV4_GID0")?,
            infiniband: variables
                .parse("URXE_LINK_LAYER", "ethernet or infiniband", link_layer)?
                .unwrap_or(false),
            udp_port: variables
                .parse("URXE_UDP_PORT", "a number from 1 to 65535, or auto", port)?
                .unwrap_or(default.udp_port),
            io: variables
                .parse("URXE_IO", "auto, uring or sockets", |text| text.parse().ok())?
                .unwrap_or(default.io),
            no_gso: variables.switch("URXE_NO_GSO")?,
            guard_memory: variables.switch("URXE_GUARD_MEMORY")?,
            strict: variables.switch("URXE_STRICT")? || variables.switch("URXE_WORST_CASE")?,
            worst_case: variables.switch("URXE_WORST_CASE")?,
            fault: variables.text("URXE_FAULT").parse()?,
            seed: variables.parse("URXE_SEED", "a whole number below 2^64", |text| text.parse().ok())?,
            pcap: variables.path("URXE_PCAP"),
            history: variables.parse("URXE_HISTORY", "a number of events from 0 to 4194304", history)?,
            keeps_history: variables.switch(crate::observe::journal::HISTORY_VARIABLE)?,
            journal: variables.path(crate::observe::journal::VARIABLE),
            streams: variables.path(crate::streams::VARIABLE),
        })
    }
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<OsString>);

impl Variables<'_> {
    fn text(&self, name: &str) -> String {
        self.0(name).unwrap_or_default().to_string_lossy().into_owned()
    }

    fn list(&self, name: &str) -> Vec<String> {
        self.text(name).split(',').map(str::trim).filter(|item| !item.is_empty()).map(String::from).collect()
    }

    fn path(&self, name: &str) -> Option<PathBuf> {
        let value = self.0(name)?;
        let path = OsStr::from_bytes(value.as_bytes().trim_ascii());
        (!path.is_empty()).then(|| path.into())
    }

    fn parse<T>(&self, name: &str, wanted: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        let text = self.text(name);
        let text = Some(text.trim()).filter(|text| !text.is_empty());
        let refuse = |text| Error::new(libc::EINVAL, format!("{name} is {text:?}; set it to {wanted}"));
        text.map(|text| parse(text).ok_or_else(|| refuse(text))).transpose()
    }

    fn switch(&self, name: &str) -> Result<bool> {
        let parse = |text: &str| match text.to_lowercase().as_str() {
            "1" | "true" | "yes" | "on" => Some(true),
            "0" | "false" | "no" | "off" => Some(false),
            _ => None,
        };
        Ok(self.parse(name, "1 or 0", parse)?.unwrap_or(false))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(variables: &[(&str, &str)]) -> Result<Config> {
        Config::from_variables(|name| {
            variables.iter().find(|(key, _)| *key == name).map(|(_, value)| (*value).into())
        })
    }

    #[test]
    fn settings_work_as_people_type_them() {
        let typed = [
            ("URXE_NETDEV", " eth0, eth1.7 ,\r\n"),
            ("URXE_UDP_PORT", " 4792\r"),
            ("URXE_IO", "Sockets "),
            ("URXE_GUARD_MEMORY", "YES"),
            ("URXE_NO_GSO", " On\r"),
        ];
        assert!(config(&typed).unwrap().no_gso);
        let Config { netdevs, udp_port, io, guard_memory, .. } = config(&typed).unwrap();
        assert_eq!(
            (netdevs, udp_port, io, guard_memory),
            (vec!["eth0".into(), "eth1.7".into()], 4792, Io::Sockets, true)
        );
    }

    #[test]
    fn the_test_settings_work_as_people_type_them() {
        let typed = [
            ("URXE_STRICT", "On"),
            ("URXE_FAULT", "Loss = 1 %\r"),
            ("URXE_SEED", " 7\r"),
            ("URXE_PCAP", "My run.pcap\r"),
        ];
        let Config { strict, fault, seed, pcap, .. } = config(&typed).unwrap();
        assert_eq!((strict, fault.to_string().as_str(), seed), (true, "loss=1%", Some(7)));
        assert_eq!(pcap, Some("My run.pcap".into()));
    }

    #[test]
    fn every_variable_that_is_read_is_known() {
        let read = std::cell::RefCell::new(Vec::new());
        let note = |name: &str| {
            read.borrow_mut().push(name.into());
            None
        };
        Config::from_variables(note).unwrap();
        assert!(read.borrow().len() > 10);
        assert_eq!(crate::variables::unknown(read.into_inner(), "").len(), 0);
    }

    #[test]
    fn an_empty_setting_is_the_default() {
        assert_eq!(config(&[("URXE_UDP_PORT", " "), ("URXE_NETDEV", "")]), Ok(Config::default()));
    }

    #[test]
    fn a_wrong_setting_is_named_with_the_way_out() {
        let error = config(&[("URXE_UDP_PORT", "0")]).unwrap_err();
        assert_eq!(error.to_string(), r#"URXE_UDP_PORT is "0"; set it to a number from 1 to 65535, or auto"#);
    }
}
