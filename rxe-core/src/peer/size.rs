//! The two measures of a packet. A link is filled by its bytes, and a socket buffer by the memory
//! that the kernel allocates for it, which is far more for a small packet.

use std::ops::{Add, AddAssign, Div, Mul, Sub, SubAssign};

use crate::Mtu;

/// The Ethernet, IPv4, UDP and base transport headers, and the ICRC.
const HEADERS: u32 = 14 + 20 + 8 + 12 + 4;
/// The approximate payload of a full GSO send, whose limit is 64 KiB with headers.
pub(super) const GSO_PAYLOAD: u64 = 60 << 10;

/// The size of some packets, by both measures. Subtraction saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Size {
    /// Bytes on the link, which congestion control counts.
    pub wire: u64,
    /// Bytes of the receiver's socket buffer, which flow control counts.
    pub buffer: u64,
}

impl Size {
    pub const ZERO: Self = Self::both(0);
    /// As a limit, this lets exactly one packet through.
    pub const LEAST: Self = Self::both(1);

    pub const fn both(bytes: u64) -> Self {
        Self { wire: bytes, buffer: bytes }
    }

    /// Returns the size of the average packet of a message with `length` bytes.
    #[inline]
    pub fn of_packet(mtu: Mtu, length: u32) -> Self {
        let payload = if length <= mtu.bytes() { length } else { length / mtu.packets(length) };
        // The kernel's allocations come in powers of two, and include its own metadata.
        let buffer = (length.min(mtu.bytes()) + 512).next_power_of_two().clamp(1024, mtu.bytes().max(2048));
        Self { wire: (payload + HEADERS).into(), buffer: buffer.into() }
    }

    /// Returns the size of a full GSO send of packets of this size, and at least [`GSO_PAYLOAD`] for small
    /// ones.
    #[inline]
    pub(super) fn gso_send(self, mtu: Mtu) -> Self {
        let Self { wire, buffer } = self * (GSO_PAYLOAD >> mtu.bytes().max(1024).ilog2());
        Self { wire: wire.max(GSO_PAYLOAD), buffer: buffer.max(GSO_PAYLOAD) }
    }

    #[inline]
    pub fn min(self, other: Self) -> Self {
        Self { wire: self.wire.min(other.wire), buffer: self.buffer.min(other.buffer) }
    }

    #[inline]
    pub fn max(self, other: Self) -> Self {
        Self { wire: self.wire.max(other.wire), buffer: self.buffer.max(other.buffer) }
    }

    /// Returns true if this is less than `limit` by both measures.
    #[inline]
    pub fn is_below(self, limit: Self) -> bool {
        self.wire < limit.wire && self.buffer < limit.buffer
    }

    /// Returns true if this is at most `limit` by both measures.
    #[inline]
    pub fn is_within(self, limit: Self) -> bool {
        self.wire <= limit.wire && self.buffer <= limit.buffer
    }

    /// Returns how many packets of the size `packet` use this up. The last may overshoot.
    #[inline]
    pub fn in_packets(self, packet: Self) -> u64 {
        self.wire.div_ceil(packet.wire).min(self.buffer.div_ceil(packet.buffer))
    }
}

impl Add for Size {
    type Output = Self;

    #[inline]
    fn add(self, more: Self) -> Self {
        Self { wire: self.wire + more.wire, buffer: self.buffer + more.buffer }
    }
}

impl Sub for Size {
    type Output = Self;

    #[inline]
    fn sub(self, less: Self) -> Self {
        Self { wire: self.wire.saturating_sub(less.wire), buffer: self.buffer.saturating_sub(less.buffer) }
    }
}

impl Mul<u64> for Size {
    type Output = Self;

    #[inline]
    fn mul(self, count: u64) -> Self {
        Self { wire: self.wire * count, buffer: self.buffer * count }
    }
}

impl Div<u64> for Size {
    type Output = Self;

    #[inline]
    fn div(self, count: u64) -> Self {
        Self { wire: self.wire / count, buffer: self.buffer / count }
    }
}

impl AddAssign for Size {
    #[inline]
    fn add_assign(&mut self, more: Self) {
        *self = *self + more;
    }
}

impl SubAssign for Size {
    #[inline]
    fn sub_assign(&mut self, less: Self) {
        *self = *self - less;
    }
}
