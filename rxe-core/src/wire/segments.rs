//! Packets that lie back to back, as GRO delivers them.

use super::Header;
use crate::Qpn;

/// UDP payloads of one size, except that the last may be shorter.
#[derive(Clone)]
pub struct Segments<'a> {
    pub bytes: &'a [u8],
    /// Never zero.
    pub size: usize,
    /// A guess at the first packet's IPv4 identification. GSO counts up from there.
    pub identification: u16,
}

impl<'a> Segments<'a> {
    pub fn one(identification: u16, bytes: &'a [u8]) -> Self {
        Self { bytes, size: bytes.len().max(1), identification }
    }

    /// Splits off the first packet, together with the following ones that have the same size and QP.
    #[inline]
    pub fn take_run(&mut self) -> Option<(Option<Qpn>, Self)> {
        let mut packets = self.bytes.chunks(self.size);
        let first = packets.next()?;
        let (qpn, size) = (Header::peek_dest_qp(first), first.len());
        let count =
            1 + packets.take_while(|next| next.len() == size && Header::peek_dest_qp(next) == qpn).count();
        let (bytes, rest) = self.bytes.split_at(count * size);
        let run = Self { bytes, size, ..*self };
        (self.bytes, self.identification) = (rest, self.identification.wrapping_add(count as u16));
        Some((qpn, run))
    }
}

/// Yields each packet with its identification.
impl<'a> Iterator for Segments<'a> {
    type Item = (u16, &'a [u8]);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let (packet, rest) = self.bytes.split_at(self.size.min(self.bytes.len()));
        let identification = self.identification;
        (self.bytes, self.identification) = (rest, identification.wrapping_add(1));
        (!packet.is_empty()).then_some((identification, packet))
    }
}

#[test]
fn a_run_ends_at_another_qp_and_before_a_shorter_packet() {
    let packet = |qpn: u8, len: usize| (0..len).map(move |at| if at == 7 { qpn } else { 0 });
    let bytes: Vec<u8> =
        [(5, 20), (5, 20), (6, 20), (6, 16)].into_iter().flat_map(|(qpn, len)| packet(qpn, len)).collect();
    let mut segments = Segments { bytes: &bytes, size: 20, identification: u16::MAX };
    let runs = std::iter::from_fn(|| segments.take_run());
    let runs: Vec<_> =
        runs.map(|(qpn, run)| (qpn.map(Qpn::get), run.identification, run.size, run.count())).collect();
    assert_eq!(runs, [(Some(5), u16::MAX, 20, 2), (Some(6), 1, 20, 1), (Some(6), 2, 16, 1)]);
}
