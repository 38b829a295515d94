//! Parses relayed frames, to find their size on the wire and to count retransmitted RoCE data packets.

use std::collections::HashMap;

/// The length of `virtio_net_hdr`, which a tap puts before each frame.
pub const VIRTIO_HEADER: usize = 10;
/// `VIRTIO_NET_HDR_GSO_UDP_L4`. Any other GSO type is taken to be TCP.
const UDP_BATCH: u8 = 5;
/// Ethernet's preamble, frame check sequence and gap.
const FRAMING: usize = 8 + 4 + 12;
const MIN_FRAME: usize = 60;
const ETHERNET_HEADER: usize = 14;
const UDP_HEADER: usize = 8;
const PSN_MASK: u32 = (1 << 24) - 1;

/// The bytes on the wire of an Ethernet frame, or of all the frames of a batch. `virtio` may be empty.
pub fn wire_bytes(virtio: &[u8], frame: &[u8]) -> u32 {
    let (frames, headers) = segments(virtio, frame).unwrap_or((1, 0));
    (frame.len().max(MIN_FRAME) + (frames - 1) * headers + frames * FRAMING) as u32
}

/// The number of frames in a batch, and the length of the headers that each repeats.
fn segments(virtio: &[u8], frame: &[u8]) -> Option<(usize, usize)> {
    let &[_, kind, _, _, size_0, size_1, start_0, start_1, ..] = virtio else { return None };
    let size = Some(usize::from(u16::from_ne_bytes([size_0, size_1]))).filter(|&size| size > 0)?;
    let transport = usize::from(u16::from_ne_bytes([start_0, start_1]));
    let headers = transport
        + if kind == UDP_BATCH { UDP_HEADER } else { usize::from(frame.get(transport + 12)? >> 4) * 4 };
    Some((frame.len().checked_sub(headers)?.div_ceil(size).max(1), headers))
}

/// Counts resent and dropped data packets (RC SENDs, WRITEs and READ responses) in one direction.
#[derive(Default)]
pub struct Resends {
    /// The highest PSN seen, keyed by destination QPN and by whether the packet is a response.
    highest_psn: HashMap<(u32, bool), u32>,
    pub resent: u64,
    pub dropped: u64,
}

impl Resends {
    pub fn count(&mut self, frame: &[u8], udp_port: u16, is_dropped: bool) {
        let Some(bth) = base_transport_header(frame, udp_port) else { return };
        let is_response = match bth[0] {
            0x00..=0x0b => false,
            0x0d..=0x10 => true,
            _ => return,
        };
        let [qpn, psn] = [5, 9].map(|at| u32::from_be_bytes([0, bth[at], bth[at + 1], bth[at + 2]]));
        let highest = self.highest_psn.entry((qpn, is_response)).or_insert(psn.wrapping_sub(1));
        match highest.wrapping_sub(psn) & PSN_MASK <= PSN_MASK / 2 {
            true => self.resent += 1,
            false => *highest = psn,
        }
        self.dropped += u64::from(is_dropped);
    }
}

fn base_transport_header(frame: &[u8], udp_port: u16) -> Option<&[u8; 12]> {
    let (ethernet, ip) = frame.split_at_checked(ETHERNET_HEADER)?;
    let is_udp = ethernet.ends_with(&[0x08, 0x00]) && i32::from(*ip.get(9)?) == libc::IPPROTO_UDP;
    let (udp, payload) = ip.get(usize::from(ip.first()? & 0x0f) * 4..)?.split_at_checked(UDP_HEADER)?;
    payload.first_chunk().filter(|_| is_udp && udp[2..4] == udp_port.to_be_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn virtio(kind: u8, segment: u16) -> Vec<u8> {
        [&[1, kind, 0, 0][..], &segment.to_ne_bytes(), &34_u16.to_ne_bytes(), &[0, 0]].concat()
    }

    fn roce(udp_port: u16, opcode: u8, qpn: u32, psn: u32) -> Vec<u8> {
        let mut headers = [0; 42];
        (headers[12], headers[14], headers[23]) = (0x08, 0x45, 17);
        headers[36..38].copy_from_slice(&udp_port.to_be_bytes());
        [&headers[..], &[opcode, 0, 0xff, 0xff], &qpn.to_be_bytes(), &psn.to_be_bytes()].concat()
    }

    #[test]
    fn a_frame_takes_what_it_does_on_ethernet() {
        assert_eq!(wire_bytes(&[], &[0; 1514]), 1538);
        assert_eq!(wire_bytes(&virtio(0, 0), &[0; 42]), 84);
    }

    #[test]
    fn a_batch_takes_as_long_as_its_frames() {
        assert_eq!(wire_bytes(&virtio(UDP_BATCH, 1040), &[0; 42 + 2 * 1040 + 100]), 2 * 1106 + 166);
        let mut tcp = [0; 66 + 3 * 1448];
        tcp[34 + 12] = 8 << 4;
        assert_eq!(wire_bytes(&virtio(1, 1448), &tcp), 3 * 1538);
    }

    #[test]
    fn a_resend_is_data_whose_psn_its_qp_has_had() {
        const WRITE: u8 = 0x07;
        let mut resends = Resends::default();
        for (psn, is_dropped) in
            [(PSN_MASK, false), (0, true), (1, false), (0, false), (1, false), (2, false)]
        {
            resends.count(&roce(4791, WRITE, 7, psn), 4791, is_dropped);
        }
        assert_eq!((resends.resent, resends.dropped), (2, 1));

        // Another QP, a READ response, an ACK, another port, and frames that are cut short.
        let others =
            [roce(4791, WRITE, 8, 1), roce(4791, 0x0e, 7, 1), roce(4791, 0x11, 7, 1), roce(53, WRITE, 7, 1)];
        others.iter().for_each(|frame| resends.count(frame, 4791, false));
        (0..54).for_each(|length| resends.count(&roce(4791, WRITE, 7, 1)[..length], 4791, true));
        assert_eq!((resends.resent, resends.dropped), (2, 1));
    }
}
