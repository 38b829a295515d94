//! Addresses. On RoCEv2 a GID is an IP address.

use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;

use urxe_route::Subnet;

use crate::{Error, Mtu, Result, Route, ensure};

/// The address of a peer or a multicast group, with the IP parameters for reaching it.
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
    /// Unless it is 0, this chooses the UDP source port: the QPs of a process that have one label share a port.
    pub flow_label: u32,
    /// Kept for queries, and not sent.
    pub service_level: u8,
    /// The peer's LID, where ports have LIDs.
    #[doc(hidden)]
    pub lid: u16,
    /// Whether the program gave a LID and no GRH. Then `lid` stands in place of `destination` and `gid_index`.
    #[doc(hidden)]
    pub is_by_lid: bool,
}

/// What an address vector and a change of attributes need to know of the port.
#[derive(Clone, Copy, Debug, Default)]
pub struct PortView<'a> {
    /// The GID table, in which an index with no address holds `::`.
    pub gids: &'a [IpAddr],
    pub mtu: Mtu,
    /// `None` unless the port has a LID.
    pub subnet: Option<Subnet>,
}

/// Every packet has an IP header, so its hop limit tells the receiver that the sender gave no GRH. Such a packet
/// stays in its subnet, and needs only 1. The socket layer may make that 2, to keep GRO from merging packets.
const LID_HOP_LIMITS: RangeInclusive<u8> = 1..=2;

/// Returns the LID of a packet's sender, or 0 if it has none, and whether the sender gave no GRH.
#[inline]
pub(crate) fn sender_lid(route: &Route, subnet: Option<Subnet>) -> (u16, bool) {
    let lid = subnet.and_then(|subnet| subnet.lid_of(route.source));
    lid.map_or((0, false), |lid| (lid, LID_HOP_LIMITS.contains(&route.hop_limit)))
}

impl AddressVector {
    /// Creates a vector to `destination` from the GID at `gid_index`.
    pub fn new(destination: IpAddr, gid_index: u8) -> Self {
        Self {
            destination,
            gid_index,
            traffic_class: 0,
            hop_limit: 0,
            flow_label: 0,
            service_level: 0,
            lid: 0,
            is_by_lid: false,
        }
    }

    /// The way to the port that has `lid`, with no GRH.
    #[doc(hidden)]
    pub fn to_lid(lid: u16) -> Self {
        Self { lid, is_by_lid: true, ..Self::new(Ipv4Addr::UNSPECIFIED.into(), 0) }
    }

    /// Returns the route that packets take from `port`.
    #[doc(hidden)]
    pub fn resolve(&self, port: PortView<'_>) -> Result<Route> {
        if self.is_by_lid { self.resolve_lid(port) } else { self.resolve_gid(port) }
    }

    fn resolve_lid(&self, port: PortView<'_>) -> Result<Route> {
        let refuse = |reason: String| Error::new(libc::EINVAL, reason);
        let subnet = port
            .subnet
            .ok_or_else(|| refuse("the port has no LID at present; wait for IBV_EVENT_LID_CHANGE".into()))?;
        let address_of = |lid| {
            let most = subnet.max_lid();
            let reason = || {
                format!(
                    "no port has LID {lid}, since the subnet has 1 to {most}; use the peer's, from ibv_query_port"
                )
            };
            subnet.address_of(lid).map(IpAddr::from).ok_or_else(|| refuse(reason()))
        };
        let route = Route::new(address_of(subnet.own_lid())?, address_of(self.lid)?);
        Ok(Route { hop_limit: *LID_HOP_LIMITS.start(), ..route })
    }

    fn resolve_gid(&self, PortView { gids, subnet, .. }: PortView<'_>) -> Result<Route> {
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
                0 | 1 => Route::DEFAULT_HOP_LIMIT,
                limit if subnet.is_some() => limit.max(LID_HOP_LIMITS.end() + 1),
                limit => limit,
            },
            flow_label: self.flow_label,
        })
    }
}

#[test]
fn an_index_with_no_address_is_never_a_source() {
    let gids = ["::", "192.0.2.1", "2001:db8::1"].map(|gid| gid.parse().unwrap());
    let port = PortView { gids: &gids, ..PortView::default() };
    let resolve = |to: &str, index| AddressVector::new(to.parse().unwrap(), index).resolve(port);
    for destination in ["2001:db8::2", "192.0.2.2", "ff0e::1"] {
        let error = resolve(destination, 0).unwrap_err();
        assert!(error.errno() == libc::EINVAL && error.to_string().contains("has no address"), "{error}");
    }
    assert_eq!(resolve("ff0e::1", 1).unwrap().source, gids[2]);
}
