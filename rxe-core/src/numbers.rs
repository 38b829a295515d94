//! The small numbers of InfiniBand, as types.

use std::fmt;
use std::ops::Add;

const MASK_24: u32 = 0xff_ffff;

/// A packet sequence number: 24 bits that wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Psn(u32);

impl Psn {
    /// Keeps the low 24 bits of `value`.
    pub const fn new(value: u32) -> Self {
        Self(value & MASK_24)
    }

    /// The number itself.
    pub const fn get(self) -> u32 {
        self.0
    }

    /// Returns how far this is ahead of `other`. Half of all PSNs lie behind it, and yield a negative number.
    #[doc(hidden)]
    pub const fn since(self, other: Self) -> i32 {
        (self.0.wrapping_sub(other.0) << 8) as i32 >> 8
    }

    /// Extends this to the start of a sequence of 64-bit PSNs, which never wrap. 2^24 is added so that
    /// earlier PSNs are positive too.
    pub(crate) const fn first(self) -> u64 {
        (1 << 24) + self.0 as u64
    }

    /// Returns the 64-bit PSN nearest to `near` that ends in these 24 bits.
    #[inline]
    pub(crate) const fn extend(self, near: u64) -> u64 {
        near.wrapping_add_signed(self.since(Self::new(near as u32)) as i64)
    }
}

impl Add<u32> for Psn {
    type Output = Self;

    fn add(self, packets: u32) -> Self {
        Self::new(self.0.wrapping_add(packets))
    }
}

/// A queue pair number: 24 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Qpn(u32);

impl Qpn {
    /// The general services QP, which carries connection management.
    #[doc(hidden)]
    pub const GSI: Self = Self(1);
    /// The destination of every multicast packet.
    pub const MULTICAST: Self = Self(MASK_24);

    /// Keeps the low 24 bits of `value`.
    pub const fn new(value: u32) -> Self {
        Self(value & MASK_24)
    }

    /// The number itself.
    pub const fn get(self) -> u32 {
        self.0
    }
}

impl fmt::Display for Qpn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#08x}", self.0)
    }
}

/// The key by which local work requests name a memory region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Lkey(pub u32);

/// The key by which a peer names a memory region or window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Rkey(pub u32);

impl Rkey {
    /// Returns the key with its low eight bits incremented, which names the same window or region.
    #[must_use]
    pub const fn next(self) -> Self {
        Self(self.0 & !0xff | self.0.wrapping_add(1) & 0xff)
    }
}

/// The largest payload of one packet. The values are InfiniBand's codes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Mtu {
    #[default]
    Mtu256 = 1,
    Mtu512,
    Mtu1024,
    Mtu2048,
    Mtu4096,
}

impl Mtu {
    const ALL: [Self; 5] = [Self::Mtu256, Self::Mtu512, Self::Mtu1024, Self::Mtu2048, Self::Mtu4096];
    /// IPv6, UDP, BTH, XRCETH, RETH, immediate data and ICRC.
    const MOST_OVERHEAD: u32 = 40 + 8 + 12 + 4 + 16 + 4 + 4;

    /// The MTU with InfiniBand's code `code`, 1 to 5.
    pub fn from_code(code: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|&mtu| mtu as u32 == code)
    }

    /// The largest MTU whose packets fit a link with the IP MTU `link_mtu`.
    #[doc(hidden)]
    pub fn for_link(link_mtu: u32) -> Self {
        Self::ALL.into_iter().rfind(|mtu| mtu.bytes() + Self::MOST_OVERHEAD <= link_mtu).unwrap_or_default()
    }

    /// The MTU in bytes.
    pub const fn bytes(self) -> u32 {
        128 << self as u32
    }

    /// Returns the number of packets for a message of `len` bytes. An empty message takes one.
    pub(crate) fn packets(self, len: u32) -> u32 {
        (len.saturating_sub(1) >> (7 + self as u32)) + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn psns_compare_across_the_wrap() {
        let last = Psn::new(MASK_24);
        assert_eq!(last + 3, Psn::new(2));
        assert_eq!((last + 3).since(last), 3);
        assert_eq!(last.since(last + 3), -3);
    }

    #[test]
    fn the_mtu_leaves_room_for_the_headers() {
        let mtus = [1111, 1112, 1500, 4183, 9000].map(|link| Mtu::for_link(link).bytes());
        assert_eq!(mtus, [512, 1024, 1024, 2048, 4096]);
    }

    #[test]
    fn messages_take_whole_packets() {
        assert_eq!([0, 1, 256, 257, 1 << 31].map(|len| Mtu::Mtu256.packets(len)), [1, 1, 1, 2, 1 << 23]);
    }
}
