//! What the kernel would show of the devices in `/sys` and `/dev`, in the formats of its stable ABI.

use std::net::IpAddr;

use urxe_net::Link;

use super::tree::{Description, Entry};
use crate::context::Context;
use crate::device::{self, Device};
use crate::rate::Rate;
use crate::sys::ibv_gid;

const CLASS: &str = "/sys/class/infiniband";
/// Where the entries of `CLASS` lead. Programs tell a software device from a card by this.
const VIRTUAL: &str = "/sys/devices/virtual/infiniband";
const VERBS_CLASS: &str = "/sys/class/infiniband_verbs";
const NODES: &str = "/dev/infiniband";
pub const ROOTS: [&str; 4] = [CLASS, VIRTUAL, VERBS_CLASS, NODES];

/// Programs only check that a node is a character device which they may read and write.
const NODE: &str = "/dev/null";

/// The files as they are now. Without devices there are none.
pub fn describe() -> Option<Description> {
    let mut files = Description::new();
    add_lines(&mut files, VERBS_CLASS, [("abi_version", "6")]);
    files.insert(format!("{NODES}/rdma_cm"), Entry::Link(NODE.into()));
    for (index, listed @ Device { device, .. }) in device::all().ok()?.iter().enumerate() {
        let (name, port) = (device.name(), Port::of(listed));
        files.insert(format!("{NODES}/uverbs{index}"), Entry::Link(NODE.into()));
        add_lines(
            &mut files,
            &format!("{VERBS_CLASS}/uverbs{index}"),
            [("ibdev", name), ("abi_version", "2")],
        );
        let from_class = VIRTUAL.replacen("/sys", "../..", 1);
        files.insert(format!("{CLASS}/{name}"), Entry::Link(format!("{from_class}/{name}")));
        add_node(&mut files, &format!("{VIRTUAL}/{name}"), device.guid(), &port.netdev);
        add_port(&mut files, &format!("{VIRTUAL}/{name}/ports/1"), &port);
    }
    Some(files)
}

struct Port {
    netdev: String,
    active: bool,
    gids: Vec<IpAddr>,
}

impl Port {
    /// A running device knows best, since it leaves out an address that it cannot bind.
    fn of(listed @ Device { device, .. }: &Device) -> Self {
        if let Some(port) = Context::any_of(listed).and_then(|open| open.context.port().ok()) {
            return Self { netdev: port.netdev, active: port.active, gids: port.gids };
        }
        match Link::query(device.netdev()) {
            Ok(link) => Self { netdev: link.name, active: link.up, gids: link.addresses },
            Err(_) => {
                Self { netdev: device.netdev().unwrap_or("lo").into(), active: false, gids: Vec::new() }
            }
        }
    }
}

fn add_node(files: &mut Description, directory: &str, guid: u64, netdev: &str) {
    let guid = &*in_groups(&guid.to_be_bytes());
    let attributes = [
        ("node_type", "1: CA"),
        ("node_desc", "urxe"),
        ("node_guid", guid),
        ("sys_image_guid", guid),
        ("fw_ver", env!("CARGO_PKG_VERSION")),
        ("parent", netdev),
        ("device/numa_node", "-1"),
    ];
    add_lines(files, directory, attributes);
    files.insert(format!("{directory}/device/net/{netdev}"), Entry::Directory);
}

fn add_port(files: &mut Description, directory: &str, port: &Port) {
    let attributes = [
        ("state", if port.active { "4: ACTIVE" } else { "1: DOWN" }),
        ("phys_state", if port.active { "5: LinkUp" } else { "3: Disabled" }),
        ("link_layer", "Ethernet"),
        ("rate", Rate::of(&port.netdev).text),
        ("cap_mask", "0x04010000"),
        ("lid", "0x0"),
        ("lid_mask_count", "0"),
        ("sm_lid", "0x0"),
        ("sm_sl", "0"),
        ("pkeys/0", "0xffff"),
    ];
    add_lines(files, directory, attributes);
    let tables = ["gids", "gid_attrs/types", "gid_attrs/ndevs"].map(|table| format!("{directory}/{table}"));
    files.extend(tables.clone().map(|table| (table, Entry::Directory)));
    for (index, &address) in port.gids.iter().enumerate() {
        for (table, value) in
            tables.iter().zip([&*in_groups(&ibv_gid::from(address).raw), "RoCE v2", &port.netdev])
        {
            add_lines(files, table, [(&*index.to_string(), value)]);
        }
    }
}

fn add_lines<const N: usize>(files: &mut Description, directory: &str, lines: [(&str, &str); N]) {
    files.extend(lines.map(|(name, text)| (format!("{directory}/{name}"), Entry::Line(text.into()))));
}

/// As `fe80:0000:0000:0001`.
fn in_groups(bytes: &[u8]) -> String {
    bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect::<Vec<_>>().join(":")
}
