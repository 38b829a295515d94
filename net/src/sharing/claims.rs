//! Names that the kernel keeps unique in a network namespace, and frees when their holder dies.

use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::ops::{Range, RangeInclusive};
use std::os::fd::OwnedFd;
use std::time::Duration;

use libc::{F_OFD_GETLK, F_OFD_SETLK, F_RDLCK, F_UNLCK, F_WRLCK};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::profile::Service;
use crate::descriptor::Private;
use crate::link::is_link_local;
use crate::{Error, Link, QP_RANGE, sys};

pub(super) const RANGE_COUNT: usize = (1 << 24) / QP_RANGE as usize;
/// The first range holds QPs 0 and 1, and the last the multicast QP.
pub(super) const RANGES: Range<u16> = 1..RANGE_COUNT as u16 - 1;

pub(super) fn range_name(udp_port: u16, range: u16) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(format!("urxe/{udp_port}/qp/{range}").as_bytes())?)
}

pub(super) fn unix_socket() -> io::Result<Private<OwnedFd>> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Private::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None))
}

/// Claims a random range, for as long as the socket is open.
pub(super) fn claim_range(udp_port: u16) -> Result<(u16, Private<OwnedFd>), Error> {
    let mut ranges: Vec<u16> = RANGES.collect();
    fastrand::Rng::with_seed(super::random()).shuffle(&mut ranges);
    let claim = || {
        let socket = unix_socket()?;
        for range in ranges {
            match net::bind(&socket, &range_name(udp_port, range)?) {
                Ok(()) => return Ok(Some((range, socket))),
                Err(Errno::ADDRINUSE) => {}
                Err(error) => return Err(error.into()),
            }
        }
        io::Result::Ok(None)
    };
    claim().map_err(Error::during("claim QP numbers"))?.ok_or(Error::NoQpRange)
}

/// The bytes whose locks stand for one claim.
#[derive(Debug)]
pub(super) struct Bytes(Vec<RangeInclusive<i64>>);

/// Services are claimed with byte-range locks on the network namespace's own file. Unlike a socket
/// for each, thousands cost one descriptor, and a wildcard is just a wider range.
///
/// An offset is the UDP port, the service, the address family and a hash of the address.
pub(super) struct ServiceLocks {
    file: io::Result<Private<File>>,
    udp_port: u16,
}

const ADDRESS_BITS: u32 = 21;
/// The bytes of one service in one address family.
const FAMILY: i64 = 1 << (ADDRESS_BITS - 1);
/// A port and its port space. Those that exist are all below 0x400.
const SERVICE_BITS: u32 = 26;

impl ServiceLocks {
    /// A failure is kept for the first claim, since only the connection manager needs these.
    pub fn open(udp_port: u16) -> ServiceLocks {
        ServiceLocks { file: Private::open(|| File::open("/proc/thread-self/ns/net")), udp_port }
    }

    /// With a `link`, the claim reaches no further than that link.
    pub fn bytes(&self, service: Service, link: Option<&Link>) -> Bytes {
        let id = i64::from(service.id % (1 << SERVICE_BITS));
        let first = (i64::from(self.udp_port) << SERVICE_BITS | id) << ADDRESS_BITS;
        let byte = |&ip: &IpAddr| {
            let scope = link.filter(|_| is_link_local(ip)).map_or(0, |link| link.ifindex);
            let offset = first + family(ip) + hash(ip, scope);
            offset..=offset
        };
        Bytes(match (service.address, link) {
            (Some(address), _) if !address.is_unspecified() => vec![byte(&address)],
            (_, Some(link)) => link.addresses.iter().filter(|&&ip| service.covers(ip)).map(byte).collect(),
            (Some(any), None) => vec![first + family(any)..=first + family(any) + (FAMILY - 1)],
            (None, None) => vec![first..=first + (2 * FAMILY - 1)],
        })
    }

    /// False if another holds any of the bytes. The file opens only for reading, so the locks are
    /// shared: each claimant takes its own, then looks for others.
    pub fn try_lock(&self, bytes: &Bytes) -> io::Result<bool> {
        while !self.held_by_another(bytes)? {
            let contested = self.set(F_RDLCK, bytes).and_then(|()| self.held_by_another(bytes));
            if let Ok(false) = contested {
                return Ok(true);
            }
            self.unlock(bytes);
            contested?;
            std::thread::sleep(Duration::from_micros(super::random() % 200));
        }
        Ok(false)
    }

    pub fn unlock(&self, bytes: &Bytes) {
        if let Err(error) = self.set(F_UNLCK, bytes) {
            tracing::warn!(%error, "cannot release an RDMA port");
        }
    }

    pub fn held_by_another(&self, bytes: &Bytes) -> io::Result<bool> {
        for range in &bytes.0 {
            if sys::lock_bytes(self.file()?, F_OFD_GETLK, F_WRLCK, range)? != F_UNLCK {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn set(&self, kind: i32, bytes: &Bytes) -> io::Result<()> {
        bytes.0.iter().try_for_each(|range| sys::lock_bytes(self.file()?, F_OFD_SETLK, kind, range).map(drop))
    }

    fn file(&self) -> io::Result<&File> {
        match &self.file {
            Ok(file) => Ok(file),
            Err(error) => Err(Errno::from_io_error(error).unwrap_or(Errno::IO).into()),
        }
    }
}

fn family(ip: IpAddr) -> i64 {
    if ip.is_ipv4() { 0 } else { FAMILY }
}

/// The same in every build. A remainder by a prime keeps neighbouring addresses apart.
fn hash(ip: IpAddr, scope: u32) -> i64 {
    const PRIME: u128 = FAMILY as u128 - 3;
    let ip = match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    ((ip.to_bits() ^ u128::from(scope) << 80) % PRIME) as i64
}
