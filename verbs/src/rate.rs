//! The port's rate: the link's speed, in InfiniBand's terms.

use std::ffi::c_char;
use std::mem;
use std::os::fd::AsRawFd;

use socket2::{Domain, Socket, Type};

use crate::device::c_string;

#[derive(Clone, Copy)]
pub struct Rate {
    pub megabits: u32,
    /// InfiniBand's codes for the number of lanes and the speed of each.
    pub width: u8,
    pub speed: u8,
    /// The text of the port's `rate` file in sysfs.
    pub text: &'static str,
}

const fn rate(megabits: u32, width: u8, speed: u8, text: &'static str) -> Rate {
    Rate { megabits, width, speed, text }
}

const RATES: [Rate; 9] = [
    rate(2_500, 1, 1, "2.5 Gb/sec (1X SDR)"),
    rate(10_000, 1, 8, "10 Gb/sec (1X FDR10)"),
    rate(20_000, 2, 2, "20 Gb/sec (4X DDR)"),
    rate(25_000, 1, 32, "25 Gb/sec (1X EDR)"),
    rate(40_000, 2, 8, "40 Gb/sec (4X FDR10)"),
    rate(50_000, 16, 32, "50 Gb/sec (2X EDR)"),
    rate(100_000, 2, 32, "100 Gb/sec (4X EDR)"),
    rate(200_000, 2, 64, "200 Gb/sec (4X HDR)"),
    rate(400_000, 2, 128, "400 Gb/sec (4X NDR)"),
];

/// For loopback, and other links that state no speed.
const NOMINAL_MEGABITS: u32 = 100_000;

impl Rate {
    /// Returns the lowest rate that is not below the link's speed. `megabits` holds the real speed.
    pub fn of(netdev: &str) -> Self {
        let megabits = link_speed(netdev).unwrap_or(NOMINAL_MEGABITS);
        let [.., highest] = RATES;
        Self { megabits, ..RATES.into_iter().find(|rate| rate.megabits >= megabits).unwrap_or(highest) }
    }
}

/// The parts of `struct ethtool_cmd` that we use.
#[repr(C)]
#[derive(Default)]
struct LinkSettings {
    command: u32,
    modes: [u32; 2],
    speed_low: u16,
    unread: [u16; 7],
    speed_high: u16,
    rest: [u16; 7],
}

/// Returns the link's speed in Mb/s. Asks by the ethtool ioctl, since `/sys/class/net` may show another
/// network namespace.
fn link_speed(netdev: &str) -> Option<u32> {
    const ETHTOOL_GSET: u32 = 1;
    const _: () = assert!(size_of::<LinkSettings>() == 44);
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).ok()?;
    let mut settings = LinkSettings { command: ETHTOOL_GSET, ..Default::default() };
    // SAFETY: the request is plain data, and points at a struct of the size that the command fills.
    let outcome = unsafe {
        let mut request = libc::ifreq { ifr_name: c_string(netdev), ifr_ifru: mem::zeroed() };
        request.ifr_ifru.ifru_data = (&raw mut settings).cast::<c_char>();
        libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request)
    };
    let megabits = u32::from(settings.speed_high) << 16 | u32::from(settings.speed_low);
    // Drivers say "unknown" with 0, or with all ones in 16 or 32 bits.
    (outcome == 0 && ![0, 0xffff, u32::MAX].contains(&megabits)).then_some(megabits)
}
