//! Detects a hardware RoCE NIC, which consumes packets for UDP port 4791 before any socket sees them.

use std::fs;
use std::path::{Path, PathBuf};

use urxe::Config;
use urxe_net::Link;

/// Returns advice for the user if the NIC under `netdev` consumes packets for `udp_port`.
pub fn conflict(netdev: &str, udp_port: u16) -> Option<String> {
    let Link { name, .. } =
        Link::query(Some(netdev)).ok().filter(|_| udp_port == Config::default().udp_port)?;
    let card = roce_device_under(Path::new("/sys/class"), &name)?;
    Some(format!(
        "{name} is a RoCE NIC ({card}), which keeps UDP port {udp_port} for itself: \
         use the card without urxe, turn its RoCE off, or choose another port on both ends with --udp-port"
    ))
}

fn roce_device_under(class: &Path, interface: &str) -> Option<String> {
    let says =
        |file: PathBuf, text: &str| fs::read_to_string(file).is_ok_and(|found| found.trim().ends_with(text));
    // A VLAN or a bond has no device of its own, but the card's GID table names it.
    let names_it = |port: PathBuf| {
        entries(port.join("gid_attrs/ndevs"))
            .any(|gid| fs::read_to_string(gid).is_ok_and(|name| name.trim() == interface))
    };
    let serves_it = |card: &PathBuf| {
        card.join("device/net").join(interface).exists()
            || (card.join("device").exists() && entries(card.join("ports")).any(names_it))
    };
    let own = entries(class.join("net").join(interface).join("device/infiniband"));
    // iWARP and InfiniBand cards leave UDP alone.
    let is_roce = |card: &PathBuf| {
        !says(card.join("node_type"), "RNIC")
            && !says(card.join("ports/1/link_layer"), "InfiniBand")
            && !has_roce_off(card)
    };
    let card = own.chain(entries(class.join("infiniband")).filter(serves_it)).find(is_roce)?;
    Some(card.file_name()?.to_string_lossy().into_owned())
}

/// mlx5 keeps its RDMA device for raw Ethernet QPs when RoCE is off. Its port then has no GID.
fn has_roce_off(card: &Path) -> bool {
    // An empty entry of the table reads as a zero GID, and its interface cannot be read.
    let is_filled = |file| fs::read_to_string(file).is_ok_and(|text| text.contains(|c| !"0:\n".contains(c)));
    let has_gid = |port: PathBuf| {
        entries(port.join("gids")).chain(entries(port.join("gid_attrs/ndevs"))).any(is_filled)
    };
    card.join("ports").exists() && !entries(card.join("ports")).any(has_gid)
}

fn entries(directory: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

#[test]
fn only_a_roce_card_under_the_interface_counts() {
    let class = tempfile::tempdir().unwrap();
    let files = [
        ("net/eth0/device/infiniband/mlx5_0/node_type", "1: CA\n"),
        ("net/eth1/device/infiniband/cxgb4_0/node_type", "4: RNIC\n"),
        ("net/ib0/device/infiniband/mlx5_1/ports/1/link_layer", "InfiniBand\n"),
        ("net/on/device/infiniband/mlx5_2/ports/1/gids/0", "fe80:0000:0000:0000:0000:00ff:fe00:0001\n"),
        ("net/off/device/infiniband/mlx5_3/ports/1/link_layer", "Ethernet\n"),
        ("net/zeros/device/infiniband/mlx5_4/ports/1/gids/0", "0000:0000:0000:0000:0000:0000:0000:0000\n"),
        ("infiniband/mlx5_0/device/vendor", ""),
        ("infiniband/mlx5_0/ports/1/gid_attrs/ndevs/4", "eth0.7\n"),
        ("infiniband/rxe0/ports/1/gid_attrs/ndevs/0", "eth2\n"),
    ];
    for (file, text) in files.map(|(file, text)| (class.path().join(file), text)) {
        fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(file, text)).unwrap();
    }
    let found = ["eth0", "eth0.7", "eth1", "ib0", "eth2"].map(|name| roce_device_under(class.path(), name));
    assert_eq!(found.each_ref().map(Option::as_deref), [Some("mlx5_0"), Some("mlx5_0"), None, None, None]);
    let found = ["on", "off", "zeros"].map(|name| roce_device_under(class.path(), name));
    assert_eq!(found.each_ref().map(Option::as_deref), [Some("mlx5_2"), None, None]);
}
