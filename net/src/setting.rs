//! What an error message calls a setting: an option for users of the command, and a field for Rust programs.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static ARE_OPTIONS: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, Debug)]
pub enum Setting {
    Netdev,
    UdpPort,
    Io,
    Pcap,
    Ipv4Gid0,
    LinkLayer,
}

impl Setting {
    /// Makes all later messages name options instead of fields. The command and the preloaded library call this.
    pub fn name_as_options() {
        ARE_OPTIONS.store(true, Relaxed);
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (option, field) = match self {
            Self::Netdev => ("--netdev", "Config::netdevs"),
            Self::UdpPort => ("--udp-port", "Config::udp_port"),
            Self::Io => ("--io", "Config::io"),
            Self::Pcap => ("--pcap", "Config::pcap"),
            Self::Ipv4Gid0 => ("--ipv4-gid0", "Config::ipv4_gid0"),
            Self::LinkLayer => ("--link-layer infiniband", "Config::infiniband"),
        };
        f.write_str(if ARE_OPTIONS.load(Relaxed) { option } else { field })
    }
}
