//! What one socket has sent to each of its destinations on other hosts.

use std::collections::BTreeMap;
use std::net::IpAddr;

/// What the kernel charges a send buffer for a message beyond its bytes, at the most.
const MESSAGE_OVERHEAD: usize = 1024;

#[derive(Debug, Default)]
struct Flow {
    /// An upper bound on how much of the send buffer the destination's packets take.
    charge: usize,
    /// The hop limit and the length of the last message, if that was a single datagram.
    last_single: Option<(u8, usize)>,
}

#[derive(Debug, Default)]
pub(crate) struct Flows(BTreeMap<IpAddr, Flow>);

impl Flows {
    /// Returns the hop limit with which GRO does not merge the next IPv4 message to `destination` into the last.
    ///
    /// Every message starts at identification 0. Linux's GRO merges a single datagram with a following one that has
    /// the same identification and is no longer, and numbers them 0 and 1 when it forwards them, which breaks the ICRC
    /// of the second. GRO keeps packets with different hop limits apart, and the ICRC does not cover that field.
    /// Leaving out the UDP checksum would not do: such a packet overtakes a batch that GRO is holding.
    #[inline]
    pub fn hop_limit(&mut self, destination: IpAddr, wanted: u8, segment_size: usize, count: u16) -> u8 {
        let (flow, wanted) = (self.0.entry(destination).or_default(), wanted.max(1));
        let would_merge = flow.last_single.is_some_and(|(last, len)| last == wanted && segment_size <= len);
        let hop_limit = if would_merge { wanted.checked_add(1).unwrap_or(u8::MAX - 1) } else { wanted };
        flow.last_single = (count == 1).then_some((hop_limit, segment_size));
        hop_limit
    }

    /// Records a message of `len` bytes that the kernel has taken.
    #[inline]
    pub fn charge(&mut self, destination: IpAddr, len: usize) {
        let flow = self.0.entry(destination).or_default();
        // The kernel rounds a datagram's memory up to a power of two.
        flow.charge = flow.charge.saturating_add(2 * len + MESSAGE_OVERHEAD);
    }

    pub fn total_charge(&self) -> usize {
        self.0.values().fold(0, |total, flow| total.saturating_add(flow.charge))
    }

    /// Clears the charge of each destination that `is_waiting` does not pick.
    pub fn keep_charges(&mut self, mut is_waiting: impl FnMut(IpAddr) -> bool) {
        for (&destination, flow) in &mut self.0 {
            if flow.charge > 0 && !is_waiting(destination) {
                flow.charge = 0;
            }
        }
    }

    pub fn forget_uncharged(&mut self) {
        self.0.retain(|_, flow| flow.charge > 0);
    }

    #[inline]
    pub fn destinations(&self) -> usize {
        self.0.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hop_limit_changes_only_where_gro_would_merge() {
        let (mut flows, mut random) = (Flows::default(), fastrand::Rng::with_seed(1));
        let mut last = BTreeMap::new();
        for _ in 0..10_000 {
            let destination = IpAddr::from([10, 0, 0, random.u8(..3)]);
            let wanted = [1, 64, 64, 65, 254, 255][random.usize(..6)];
            let (len, count) = (random.usize(20..23), random.u16(1..3));
            let hop_limit = flows.hop_limit(destination, wanted, len, count);
            let before = last.insert(destination, (hop_limit, len, count));
            let merges =
                |own| before.is_some_and(|(hops, held, count)| count == 1 && hops == own && len <= held);
            assert!(!merges(hop_limit));
            assert_eq!(hop_limit.abs_diff(wanted), u8::from(merges(wanted)));
        }
    }
}
