//! Warnings about addressing mistakes that a program shows only as "Invalid argument", or as a peer that
//! never answers. Each is logged once per process.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use urxe_net::{Link, Port, Setting};

use super::AddressVector;

static HAS_MIXED_FAMILIES: AtomicBool = AtomicBool::new(false);
static HAS_HOST_ONLY_GROUP: AtomicBool = AtomicBool::new(false);
static HAS_LEFT_THE_HOST: AtomicBool = AtomicBool::new(false);

pub(super) fn check(port: &Port, address: &AddressVector) {
    if address.is_by_lid {
        return;
    }
    let (link, peer, index) = (port.link(), address.destination.to_canonical(), address.gid_index);
    let Some(&own) = link.addresses.get(usize::from(index)) else { return };
    let is_like_peer = |gid: IpAddr| gid.is_ipv4() == peer.is_ipv4();
    if peer.is_multicast() {
        return check_group(&link, peer);
    }
    if own.is_unspecified() || peer.is_unspecified() {
        return;
    }
    if let (IpAddr::V6(own), IpAddr::V6(peer)) = (own, peer)
        && (own.is_unicast_link_local() || peer.is_unicast_link_local())
        && !link.loopback_only
        && !port.is_local(peer.into())
    {
        port.expect_on_link(peer);
    }
    if link.loopback_only && !port.is_local(peer) {
        if !HAS_LEFT_THE_HOST.swap(true, Relaxed) {
            tracing::warn!(
                "the peer's GID {peer} is not on this host, and the default device does not leave it: \
                 choose an interface with {}",
                Setting::Netdev
            );
        }
    } else if !is_like_peer(own) && !HAS_MIXED_FAMILIES.swap(true, Relaxed) {
        let way_out = match link.gids().find(|&(_, gid)| is_like_peer(gid)) {
            Some((index, _)) => format!("use GID index {index} here, or change the peer's"),
            None => "give the peer a GID index of this one's family".into(),
        };
        tracing::warn!("GID {index} ({own}) and the peer's ({peer}) are of two address families: {way_out}");
    }
}

/// Warns of a multicast group whose packets the kernel keeps on the host. perftest's default group, in
/// `ff01::`, is one.
pub(super) fn check_group(link: &Link, group: IpAddr) {
    const LINK_SCOPE: u8 = 2;
    let stays_on_host = matches!(group, IpAddr::V6(group) if group.octets()[1] & 0xf < LINK_SCOPE);
    if stays_on_host && !link.loopback_only && !HAS_HOST_ONLY_GROUP.swap(true, Relaxed) {
        tracing::warn!(
            "multicast group {group} has a scope that does not leave the host: \
             to reach other hosts, use a group in ff02::/16 or ff0e::/16"
        );
    }
}
