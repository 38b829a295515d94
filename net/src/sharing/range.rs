//! Ranges of QP numbers. Each has a UDP port, on which its owner takes the packets of its own host.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::time::Instant;

use super::names::{Names, Socket};
use crate::netlink::Address;
use crate::socket::{FIRST_RANGE_PORT, UdpSocket};
use crate::{Config, Error, Link, QP_RANGE};

pub(super) const RANGE_COUNT: usize = (1 << 24) / QP_RANGE as usize;
/// How many positions the block of all ranges' ports can have. The number is prime, so that two jobs get the same block
/// only if their UDP ports differ by a multiple of it.
const BLOCKS: i32 = 3511;

/// The range of a QP number.
#[inline]
pub(crate) fn range_of(qp: u32) -> u16 {
    (qp / QP_RANGE % RANGE_COUNT as u32) as u16
}

/// Whether a device can own `range`. The first holds QPs 0 and 1, and the last the multicast QP.
#[inline]
pub(crate) fn is_ownable(range: u16) -> bool {
    (1..RANGE_COUNT as u16 - 1).contains(&range)
}

/// The ports of the ranges of all devices on one UDP port. Another UDP port has another port for each range.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RangePorts(u16);

impl RangePorts {
    pub fn new(udp_port: u16) -> RangePorts {
        let distance = i32::from(udp_port) - i32::from(Config::default().udp_port);
        RangePorts(FIRST_RANGE_PORT + (distance * RANGE_COUNT as i32).rem_euclid(BLOCKS) as u16)
    }

    #[inline]
    pub fn of(self, range: u16) -> u16 {
        self.0 + range
    }
}

/// A range that no other device on the host has.
pub(crate) struct Range {
    pub number: u16,
    pub(super) name: Socket,
}

pub(super) fn name_of(range: u16) -> String {
    format!("range/{range}")
}

/// Claims a random range whose port is free on all of `addresses`, and returns its socket on each.
pub(super) fn claim(
    names: Names,
    link: &Link,
    addresses: &[Address],
) -> Result<(Range, Vec<io::Result<UdpSocket>>), Error> {
    let ports = RangePorts::new(names.udp_port);
    let is_usable = |&range: &u16| is_ownable(range) && ports.of(range) != names.udp_port;
    let mut numbers: Vec<u16> = (0..RANGE_COUNT as u16).filter(is_usable).collect();
    // Unlike a generator's state, the process id and the clock are not copied by `fork`.
    let seed = RandomState::new().hash_one((std::process::id(), Instant::now()));
    fastrand::Rng::with_seed(seed).shuffle(&mut numbers);
    for number in numbers {
        let claimed = names.claim(&name_of(number)).map_err(Error::during("claim QP numbers"))?;
        let Some(name) = claimed else { continue };
        let bind = |&address| UdpSocket::of_range(link, address, ports.of(number));
        let sockets: Vec<_> = addresses.iter().map(bind).collect();
        if !sockets.iter().any(is_in_use) {
            return Ok((Range { number, name }, sockets));
        }
    }
    Err(Error::NoQpRange)
}

pub(super) fn is_in_use<T>(bound: &io::Result<T>) -> bool {
    bound.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
}

#[test]
fn near_udp_ports_share_no_ranges_port() {
    let firsts: std::collections::HashSet<_> = (3000..6511).map(|port| RangePorts::new(port).of(0)).collect();
    assert_eq!((firsts.len(), RangePorts::new(4791).of(1)), (3511, 61_001));
    assert!(firsts.iter().all(|first| first.checked_add(RANGE_COUNT as u16).is_some()));
}
