//! The LIDs of an InfiniBand port, which follow from IPv4 addresses.
//!
//! A LID is the host part of an address: 192.0.2.7/24 has LID 7, and 10.1.2.3/16 has LID 0x203. So the hosts of one IP
//! subnet agree on all LIDs with no subnet manager and no message between them.

use std::net::{IpAddr, Ipv4Addr};

/// The highest unicast LID. Those above it are for multicast.
pub const MAX_UNICAST_LID: u16 = 0xbfff;

/// The IPv4 subnet that a port reaches by LID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subnet {
    /// The address that LID 0 would have.
    base: u32,
    max_lid: u16,
    own_lid: u16,
}

impl Subnet {
    /// Returns the subnet of a port at `address`/`prefix`, or `None` if the host part is no unicast LID.
    pub fn new(address: Ipv4Addr, prefix: u8) -> Option<Self> {
        let host_mask = u32::MAX.checked_shr(prefix.into())?;
        let network = address.to_bits() & !host_mask;
        let (base, hosts) = match prefix {
            // Both addresses of a /31 are hosts (RFC 3021), and get LIDs 1 and 2.
            31 => (network.wrapping_sub(1), 2),
            // The first address names the subnet, and the last is for broadcast.
            _ => (network, host_mask - 1),
        };
        let subnet = Self { base, max_lid: hosts.min(MAX_UNICAST_LID.into()) as u16, own_lid: 0 };
        Some(Self { own_lid: subnet.lid_of(address.into())?, ..subnet })
    }

    /// The port's own LID.
    pub fn own_lid(&self) -> u16 {
        self.own_lid
    }

    /// The subnet has the LIDs from 1 to this.
    pub fn max_lid(&self) -> u16 {
        self.max_lid
    }

    /// Returns the address that has `lid`, if the subnet has such a LID.
    pub fn address_of(&self, lid: u16) -> Option<Ipv4Addr> {
        (1..=self.max_lid).contains(&lid).then(|| self.base.wrapping_add(lid.into()).into())
    }

    /// Returns the LID of the port at `address`, if that is in the subnet.
    #[inline]
    pub fn lid_of(&self, address: IpAddr) -> Option<u16> {
        let lid = match address {
            IpAddr::V4(address) => u16::try_from(address.to_bits().wrapping_sub(self.base)).ok(),
            IpAddr::V6(_) => None,
        };
        // On loopback, the host's other addresses all belong to the first default device.
        let is_loopback = Ipv4Addr::from(self.base).is_loopback();
        lid.filter(|lid| (1..=self.max_lid).contains(lid)).or(is_loopback.then_some(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lid_is_the_host_part_if_that_is_a_unicast_lid() {
        for (address, prefix, lid) in [
            ("192.0.2.7", 24, Some(7)),
            ("192.0.2.130", 25, Some(2)),
            ("192.168.255.254", 17, Some(0x7ffe)),
            ("10.1.191.255", 16, Some(0xbfff)),
            ("10.1.192.0", 16, None),
            ("10.0.2.3", 8, Some(0x203)),
            ("10.1.2.3", 8, None),
            ("192.0.2.0", 24, None),
            ("192.0.2.255", 24, None),
            ("192.0.2.6", 31, Some(1)),
            ("192.0.2.7", 31, Some(2)),
            ("192.0.2.7", 32, None),
        ] {
            let subnet = Subnet::new(address.parse().unwrap(), prefix);
            assert_eq!(subnet.map(|subnet| subnet.own_lid()), lid, "{address}/{prefix}");
        }
    }

    #[test]
    fn every_lid_leads_to_a_host_of_the_subnet_that_takes_it_for_its_own() {
        for prefix in 0..32 {
            let subnet = Subnet::new(Ipv4Addr::from(!(u32::MAX >> prefix) | 1), prefix).unwrap();
            for lid in 1..=subnet.max_lid() {
                let peer = Subnet::new(subnet.address_of(lid).unwrap(), prefix).unwrap();
                assert_eq!(peer, Subnet { own_lid: lid, ..subnet });
            }
            assert_eq!([0, subnet.max_lid() + 1].map(|lid| subnet.address_of(lid)), [None; 2]);
        }
    }

    #[test]
    fn an_address_outside_the_subnet_has_a_lid_only_on_loopback() {
        let lids = |own| {
            let subnet = Subnet::new(own, 24).unwrap();
            ["192.0.3.7", "192.0.1.7", "::1"].map(|address| subnet.lid_of(address.parse().unwrap()))
        };
        assert_eq!(lids(Ipv4Addr::new(192, 0, 2, 1)), [None; 3]);
        assert_eq!(lids(Ipv4Addr::new(127, 0, 0, 2)), [Some(1); 3]);
    }
}
