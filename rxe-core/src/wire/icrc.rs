//! The invariant CRC: a CRC-32 over the IP, UDP and transport headers, with ones in every field
//! that a router may change, and the payload.
//!
//! The ICRC covers the IPv4 identification, which a UDP socket does not report. A CRC is linear, so the
//! receiver can work out which identification would explain a mismatch, and accepts the packet if there is
//! one. That leaves 16 bits of check on IPv4; IPv6 has all 32.

use std::net::IpAddr;

use super::Envelope;

pub const ICRC_LEN: usize = 4;
const BTH_LEN: usize = 12;
/// The byte of the BTH that holds FECN and BECN.
const BTH_VARIANT_BYTE: usize = 4;
/// Bytes of IPv4 and UDP header from the identification on.
const FROM_IDENTIFICATION: usize = 16 + 8;

/// Keeps the last [`Prefix`], which the next packet is likely to share.
#[derive(Default)]
pub(crate) struct Icrc(Option<(Envelope, Prefix)>);

impl Icrc {
    #[inline]
    pub fn prefix(&mut self, envelope: &Envelope, len: usize) -> Prefix {
        match &self.0 {
            Some((last, prefix)) if prefix.len == len && last == envelope => *prefix,
            _ => self.0.insert((*envelope, Prefix::new(envelope, len))).1,
        }
    }

    /// Seals packets of `len` bytes, whose identifications count up from `first`.
    #[inline]
    pub fn seal_run(&mut self, envelope: &Envelope, first: u16, mut packets: &mut [u8], len: usize) {
        let (prefix, mut identification) = (self.prefix(envelope, len), first);
        while let Some(packet) = packets.split_off_mut(..len) {
            prefix.seal(identification, packet);
            identification += 1;
        }
    }
}

/// The CRC of the IP and UDP headers of packets of one length, with an identification of zero.
#[derive(Clone, Copy)]
pub(crate) struct Prefix {
    crc: u32,
    len: usize,
    has_identification: bool,
}

impl Prefix {
    fn new(envelope: &Envelope, len: usize) -> Self {
        Self { crc: prefix(envelope, len), len, has_identification: envelope.route.source.is_ipv4() }
    }

    /// Returns the ICRC that `packet` should end with, or `None` if it is too short to have one.
    #[inline(always)]
    fn compute(self, identification: u16, packet: &[u8]) -> Option<u32> {
        static HIGH: [u32; 256] = moved(0, powers(ON_A_BYTE)[FROM_IDENTIFICATION]);
        static LOW: [u32; 256] = moved(8, powers(ON_A_BYTE)[FROM_IDENTIFICATION]);
        static MASK: [u32; 256] = moved(0, powers(BACK_A_BYTE)[BTH_VARIANT_BYTE]);

        let (covered, _) = packet.split_last_chunk::<ICRC_LEN>()?;
        let variant = covered.first_chunk::<BTH_LEN>()?[BTH_VARIANT_BYTE];
        // A CRC is linear, so changing a header byte is equivalent to changing the initial value. The packet
        // then needs one pass and no masked copy.
        let [high, low] = if self.has_identification { identification.to_be_bytes() } else { [0; 2] };
        let changes = HIGH[usize::from(high)] ^ LOW[usize::from(low)] ^ MASK[usize::from(!variant)];
        let mut hasher = crc32fast::Hasher::new_with_initial(self.crc ^ changes);
        hasher.update(covered);
        Some(hasher.finalize())
    }

    #[inline(always)]
    fn seal(self, identification: u16, packet: &mut [u8]) {
        if let (Some(icrc), Some(end)) = (self.compute(identification, packet), packet.last_chunk_mut()) {
            *end = icrc.to_le_bytes();
        }
    }

    /// See [`check`].
    #[inline(always)]
    pub fn check(self, guess: u16, packet: &[u8]) -> Option<u16> {
        match self.compute(guess, packet)? ^ u32::from_le_bytes(*packet.last_chunk()?) {
            0 => Some(guess),
            mismatch => self.explain(mismatch).map(|error| guess ^ error),
        }
    }

    /// Rewinds a mismatch to the position of the identification. Returns the difference if it fits those two
    /// bytes.
    fn explain(self, mismatch: u32) -> Option<u16> {
        let error = rewind(mismatch, FROM_IDENTIFICATION + self.len - ICRC_LEN);
        u16::try_from(error).ok().filter(|_| self.has_identification).map(u16::swap_bytes)
    }
}

/// Writes the ICRC into the last four bytes of `packet`.
pub fn seal(envelope: &Envelope, identification: u16, packet: &mut [u8]) {
    Prefix::new(envelope, packet.len()).seal(identification, packet);
}

/// Adjusts the ICRC of `packet` from one envelope to another. An ICRC that was wrong stays wrong.
pub fn reseal(from: &Envelope, to: &Envelope, packet: &mut [u8]) {
    let [old, new] =
        [from, to].map(|envelope| Prefix::new(envelope, packet.len()).compute(0, packet).unwrap_or(0));
    if let Some(end) = packet.last_chunk_mut() {
        *end = (u32::from_le_bytes(*end) ^ old ^ new).to_le_bytes();
    }
}

/// Checks the ICRC of `packet`, and returns the IPv4 identification that it was sent with. A right `guess`
/// saves a little time.
pub fn check(envelope: &Envelope, guess: u16, packet: &[u8]) -> Option<u16> {
    Prefix::new(envelope, packet.len()).check(guess, packet)
}

/// The CRC of all that comes before a packet of `len` bytes, with an identification of zero.
fn prefix(envelope: &Envelope, len: usize) -> u32 {
    let udp_len = (8 + len) as u16;
    // Eight bytes of ones stand in for InfiniBand's local route header.
    let mut bytes = [0xff; 8 + 40 + 8];
    let udp = match (envelope.route.source, envelope.route.destination) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => {
            bytes[8] = 0x45;
            bytes[10..12].copy_from_slice(&udp_len.wrapping_add(20).to_be_bytes());
            bytes[12..16].copy_from_slice(&[0, 0, 0x40, 0]); // Don't Fragment.
            bytes[17] = libc::IPPROTO_UDP as u8;
            bytes[20..24].copy_from_slice(&source.octets());
            bytes[24..28].copy_from_slice(&destination.octets());
            28
        }
        (source, destination) => {
            bytes[8] = 0x6f;
            bytes[12..14].copy_from_slice(&udp_len.to_be_bytes());
            bytes[14] = libc::IPPROTO_UDP as u8;
            bytes[16..32].copy_from_slice(&super::grh::gid(source));
            bytes[32..48].copy_from_slice(&super::grh::gid(destination));
            48
        }
    };
    bytes[udp..][..2].copy_from_slice(&envelope.source_port.to_be_bytes());
    bytes[udp + 2..][..2].copy_from_slice(&envelope.destination_port.to_be_bytes());
    bytes[udp + 4..][..2].copy_from_slice(&udp_len.to_be_bytes());
    crc32fast::hash(&bytes[..udp + 8])
}

/// CRC-32's polynomial. Here as in the CRC itself, the top bit stands for x⁰.
const POLYNOMIAL: u32 = 0xedb8_8320;
const ONE: u32 = 1 << 31;
/// The factors that advance a CRC state by one zero byte, and that rewind it.
const ON_A_BYTE: u32 = ONE >> 8;
const BACK_A_BYTE: u32 = powers(POLYNOMIAL << 1 | 1)[8];

const fn multiply(mut a: u32, mut b: u32) -> u32 {
    let mut product = 0;
    while a != 0 {
        product ^= b & 0u32.wrapping_sub(a >> 31);
        a <<= 1;
        b = b >> 1 ^ POLYNOMIAL & 0u32.wrapping_sub(b & 1);
    }
    product
}

const fn powers(base: u32) -> [u32; 256] {
    let mut powers = [ONE; 256];
    let mut exponent = 1;
    while exponent < powers.len() {
        powers[exponent] = multiply(powers[exponent - 1], base);
        exponent += 1;
    }
    powers
}

/// Builds a table of what each byte value, `shift` bits into a CRC state, becomes when the state is
/// multiplied by `factor`.
const fn moved(shift: u32, factor: u32) -> [u32; 256] {
    let mut table = [0; 256];
    let mut byte = 1;
    while byte < table.len() {
        table[byte] = multiply((byte as u32) << shift, factor);
        byte += 1;
    }
    table
}

/// Returns the CRC state that `bytes` zero bytes would turn into `state`.
fn rewind(state: u32, bytes: usize) -> u32 {
    static LOW: [u32; 256] = powers(BACK_A_BYTE);
    static HIGH: [u32; 256] = powers(multiply(LOW[255], LOW[1]));
    multiply(multiply(LOW[bytes & 0xff], HIGH[bytes >> 8 & 0xff]), state)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Route;

    /// Computes the ICRC by its definition, with no short cut.
    fn plain(source: [u8; 4], identification: u16, packet: &[u8]) -> [u8; 4] {
        let length = |headers: usize| ((headers + packet.len()) as u16).to_be_bytes();
        let ip = [[0x45, 0xff], length(28), identification.to_be_bytes(), [0x40, 0], [0xff, 17], [0xff; 2]];
        let udp = [[0, 1], [0, 2], length(8), [0xff; 2]];
        let masked = [&packet[..4], &[0xff], &packet[5..packet.len() - 4]].concat();
        let all =
            [&[0xff; 8], ip.as_flattened(), &source, &[10, 0, 0, 9], udp.as_flattened(), &masked].concat();
        crc32fast::hash(&all).to_le_bytes()
    }

    #[test]
    fn the_icrc_is_right_whatever_packet_came_before() {
        let (mut rng, mut icrc) = (fastrand::Rng::with_seed(1), Icrc::default());
        for _ in 0..5000 {
            let (source, identification) = ([10, 0, 0, rng.u8(..2)], rng.u16(..));
            let route = Route::new(source.into(), [10, 0, 0, 9].into());
            let mut packet = vec![0; 16 + 100 * rng.usize(..2)];
            rng.fill(&mut packet);
            let envelope = Envelope { route, source_port: 1, destination_port: 2 };
            icrc.prefix(&envelope, packet.len()).seal(identification, &mut packet);
            assert_eq!(packet.last_chunk(), Some(&plain(source, identification, &packet)));
        }
    }
}
