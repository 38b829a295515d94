//! Why a port cannot be opened or used.

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use urxe_route::MAX_UNICAST_LID;

use crate::Setting::{self, Io, Netdev, UdpPort};

/// Each message is one line with the cause and the way out.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no network interface is named {name:?}: give {} one of {}", Netdev, known.join(", "))]
    UnknownInterface { name: String, known: Vec<String> },
    #[error(
        "interface {name} has no usable IP address: bring it up (ip link set {name} up) and give it one, \
         or choose another with {}",
        Netdev
    )]
    NoAddress { name: String },
    #[error(
        "interface {name} has no IPv4 address, which {needed_by} needs: give it one, or choose another with {}",
        Netdev
    )]
    NoIpv4Address { name: String, needed_by: Setting },
    #[error(
        "interface {name} gets no LID from {address}/{prefix}, since a LID is the host part of the address, from 1 to \
         {MAX_UNICAST_LID}: give the hosts addresses in one subnet of /17 to /31, or use the link layer ethernet"
    )]
    NoLid { name: String, address: Ipv4Addr, prefix: u8 },
    #[error("there is no default route for auto to follow: give {} an interface's name", Netdev)]
    NoDefaultRoute,
    #[error(
        "UDP port {port} on {address} is held by kernel rxe, another user or another program: \
         free it, or choose another on both ends with {}",
        UdpPort
    )]
    PortHeld { address: IpAddr, port: u16 },
    #[error("UDP port {port} cannot be used: choose one from 1024 to 65535 with {}", UdpPort)]
    PortForbidden { port: u16 },
    #[error("io_uring is not available ({0}): set {setting} to sockets", setting = Io)]
    UringRefused(#[source] io::Error),
    #[error("every range of QP numbers is taken: close some devices, or choose another {}", UdpPort)]
    NoQpRange,
    #[error("RDMA port {} is in use: choose another, or stop the program that holds it", service & 0xffff)]
    ServiceInUse {
        service: u32,
        /// One of the two claims is for a wildcard address, for which Linux has another error number.
        wildcard: bool,
    },
    #[error("{0} is not a multicast address: use one in 224.0.0.0/4 or ff00::/8")]
    NotMulticast(IpAddr),
    #[error("cannot {action}: {source}{}", way_out(source))]
    System { action: &'static str, source: io::Error },
}

impl Error {
    pub fn errno(&self) -> i32 {
        match self {
            Error::UnknownInterface { .. } | Error::NoDefaultRoute => libc::ENODEV,
            Error::NoAddress { .. }
            | Error::NoIpv4Address { .. }
            | Error::NoLid { .. }
            | Error::ServiceInUse { wildcard: true, .. } => libc::EADDRNOTAVAIL,
            Error::PortHeld { .. } | Error::ServiceInUse { .. } => libc::EADDRINUSE,
            Error::PortForbidden { .. } => libc::EACCES,
            Error::NoQpRange => libc::ENOMEM,
            Error::NotMulticast(_) => libc::EINVAL,
            Error::UringRefused(source) | Error::System { source, .. } => {
                source.raw_os_error().unwrap_or(libc::EIO)
            }
        }
    }

    /// Returns a function for `map_err` that names the `action` which failed.
    pub(crate) fn during<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Error {
        move |source| Error::System { action, source: source.into() }
    }
}

fn way_out(error: &io::Error) -> &'static str {
    if error.raw_os_error() == Some(libc::EMFILE) { "; raise the limit with ulimit -n" } else { "" }
}
