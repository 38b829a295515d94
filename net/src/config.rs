//! The settings of a port.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use crate::GidIndexes;

/// The I/O back end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Io {
    /// io_uring where the kernel allows it, and plain sockets elsewhere.
    #[default]
    Auto,
    /// io_uring, or else opening the device fails.
    Uring,
    /// `sendmmsg` and `recvmmsg`.
    Sockets,
}

impl fmt::Display for Io {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Io::Auto => "auto",
            Io::Uring => "uring",
            Io::Sockets => "sockets",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown I/O back end {0:?}: use auto, uring or sockets")]
pub struct ParseIoError(String);

impl FromStr for Io {
    type Err = ParseIoError;

    fn from_str(text: &str) -> Result<Io, ParseIoError> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Io::Auto),
            "uring" | "io_uring" | "io-uring" => Ok(Io::Uring),
            "sockets" => Ok(Io::Sockets),
            _ => Err(ParseIoError(text.trim().to_owned())),
        }
    }
}

/// How to open a [`Port`](crate::Port).
#[derive(Clone, Debug)]
pub struct Config {
    /// The interface to serve. `None` is the default device, which only this host can reach.
    pub netdev: Option<String>,
    /// The device's number, from 0, if it is one of several default devices.
    pub default_device: Option<u8>,
    pub udp_port: u16,
    pub io: Io,
    /// Sends each datagram by itself, and so with IPv4 identification 0.
    pub no_gso: bool,
    /// The port opens even if its interface is missing or has no address, and works once that changes.
    pub may_start_down: bool,
    /// GID 0 is the IPv4 address, like GID 1.
    pub ipv4_gid0: bool,
    /// The port has a LID, which follows from its IPv4 address: see [`Subnet`](urxe_route::Subnet).
    pub has_lid: bool,
    pub gid_indexes: GidIndexes,
}

impl Config {
    /// Returns the one address of a default device other than the first. Linux takes all of 127.0.0.0/8 for this host,
    /// so the address need not be configured.
    pub(crate) fn only_address(&self) -> Option<Ipv4Addr> {
        self.default_device
            .filter(|&index| index > 0)
            .map(|index| Ipv4Addr::new(127, 0, 0, index.saturating_add(1)))
    }
}

impl Default for Config {
    fn default() -> Config {
        Config {
            netdev: None,
            default_device: None,
            udp_port: 4791,
            io: Io::Auto,
            no_gso: false,
            may_start_down: false,
            ipv4_gid0: false,
            has_lid: false,
            gid_indexes: GidIndexes::default(),
        }
    }
}
