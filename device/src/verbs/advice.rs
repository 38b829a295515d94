//! Mistakes in addressing that a program shows only as "Invalid argument", or as a peer that never answers.
//! Each gets one line in the life of a process.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use urxe_net::{Port, Setting};

use super::AddressVector;

static HAS_MIXED_FAMILIES: AtomicBool = AtomicBool::new(false);
static HAS_LEFT_THE_HOST: AtomicBool = AtomicBool::new(false);

pub(super) fn check(port: &Port, address: &AddressVector) {
    let (link, peer, index) = (port.link(), address.destination.to_canonical(), address.gid_index);
    let Some(own) = link.addresses.get(usize::from(index)) else { return };
    let is_like_peer = |gid: &IpAddr| gid.is_ipv4() == peer.is_ipv4();
    if peer.is_multicast() || peer.is_unspecified() {
        return;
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
        let way_out = match link.addresses.iter().position(is_like_peer) {
            Some(index) => format!("use GID index {index} here, or change the peer's"),
            None => "give the peer a GID index of this one's family".into(),
        };
        tracing::warn!("GID {index} ({own}) and the peer's ({peer}) are of two address families: {way_out}");
    }
}
