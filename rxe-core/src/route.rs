//! Addresses. On RoCEv2 a GID is an IP address.

use std::net::{IpAddr, Ipv4Addr};

use crate::{Error, Result, Route, ensure};

/// The way to a peer or a multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AddressVector {
    /// The peer's GID.
    pub destination: IpAddr,
    /// Which of the device's GIDs to send from.
    pub gid_index: u8,
    /// The IP traffic class. Its two ECN bits are the device's to set.
    pub traffic_class: u8,
    /// The IP hop limit. As on kernel rxe, 0 and 1 stand for the usual 64.
    pub hop_limit: u8,
    /// Kept for queries, and not sent.
    pub flow_label: u32,
    /// Kept for queries, and not sent.
    pub service_level: u8,
    /// Whether the program gave a LID and no GRH.
    #[doc(hidden)]
    pub is_by_lid: bool,
}

/// What stands for a missing GRH on the wire: a packet that is routed by LID leaves no subnet either.
pub(crate) const LID_HOP_LIMIT: u8 = 1;
const IPV4_GID: u8 = 1;

/// A default device's LID is the last byte of its address in 127.0.0.0/24. All others are the first device's.
#[inline]
pub(crate) fn lid_of(address: IpAddr) -> u8 {
    match address {
        IpAddr::V4(address) if address.octets().starts_with(&[127, 0, 0]) => address.octets()[3],
        _ => 1,
    }
}

impl AddressVector {
    /// The way to `destination` from the GID at `gid_index`.
    pub fn new(destination: IpAddr, gid_index: u8) -> Self {
        Self {
            destination,
            gid_index,
            traffic_class: 0,
            hop_limit: 0,
            flow_label: 0,
            service_level: 0,
            is_by_lid: false,
        }
    }

    /// The way to the default device that has `lid`.
    #[doc(hidden)]
    pub fn to_lid(lid: u16) -> Result<Self> {
        ensure!(
            (1..255).contains(&lid),
            EINVAL,
            "no port has LID {lid}; use the peer's, from ibv_query_port"
        );
        Ok(Self { is_by_lid: true, ..Self::new(Ipv4Addr::new(127, 0, 0, lid as u8).into(), IPV4_GID) })
    }

    /// The LID of its destination, where ports have them.
    #[doc(hidden)]
    pub fn lid(&self) -> u16 {
        lid_of(self.destination.to_canonical()).into()
    }

    /// Returns the route for a GID table in which an index with no address holds `::`.
    #[doc(hidden)]
    pub fn resolve(&self, gids: &[IpAddr]) -> Result<Route> {
        let (destination, index) = (self.destination.to_canonical(), usize::from(self.gid_index));
        ensure!(index < gids.len(), EINVAL, "GID index {index} is past the table's {} entries", gids.len());
        ensure!(
            !gids[index].is_unspecified(),
            EINVAL,
            "GID index {index} has no address at present; use another index, or wait for IBV_EVENT_GID_CHANGE"
        );
        ensure!(!destination.is_unspecified(), EINVAL, "the destination GID is zero; use the peer's GID");
        // A group does not care which of our addresses a packet comes from.
        let others = if destination.is_multicast() { gids } else { &[] };
        let same_family = |gid: &&IpAddr| !gid.is_unspecified() && gid.is_ipv4() == destination.is_ipv4();
        let source = [&gids[index]].into_iter().chain(others).find(same_family).ok_or_else(|| {
            let reason =
                format!("GID {index} ({}) cannot reach {destination}; use one of its family", gids[index]);
            Error::new(libc::EINVAL, reason)
        })?;
        Ok(Route {
            source: *source,
            destination,
            traffic_class: self.traffic_class & !Route::ECN_MASK | Route::DEFAULT_TRAFFIC_CLASS,
            hop_limit: match self.hop_limit {
                _ if self.is_by_lid => LID_HOP_LIMIT,
                0 | 1 => Route::DEFAULT_HOP_LIMIT,
                limit => limit,
            },
        })
    }
}

#[test]
fn an_index_with_no_address_is_never_a_source() {
    let gids = ["::", "192.0.2.1", "2001:db8::1"].map(|gid| gid.parse().unwrap());
    let resolve = |to: &str, index| AddressVector::new(to.parse().unwrap(), index).resolve(&gids);
    for destination in ["2001:db8::2", "192.0.2.2", "ff0e::1"] {
        let error = resolve(destination, 0).unwrap_err();
        assert!(error.errno() == libc::EINVAL && error.to_string().contains("has no address"), "{error}");
    }
    assert_eq!(resolve("ff0e::1", 1).unwrap().source, gids[2]);
}
