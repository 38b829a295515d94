//! What the kernel would show of the devices in `/sys` and `/dev`, in the formats of its stable ABI.

use crate::port::{Counts, Port};
use crate::tree::{Description, Entry};
use urxe_verbs::device::{self, Device};
use urxe_verbs::query::SM_LID;
use urxe_verbs::rate::Rate;
use urxe_verbs::sys::ibv_gid;

const CLASS: &str = "/sys/class/infiniband";
/// Where the entries of `CLASS` lead. Programs tell a software device from a card by this.
const VIRTUAL: &str = "/sys/devices/virtual/infiniband";
const VERBS_CLASS: &str = "/sys/class/infiniband_verbs";
const NODES: &str = "/dev/infiniband";
pub const ROOTS: [&str; 4] = [CLASS, VIRTUAL, VERBS_CLASS, NODES];

/// Programs only check that a node is a character device which they may read and write.
const NODE: &str = "/dev/null";

/// The directories of a port that hold its counters.
pub const COUNTERS: [&str; 2] = ["counters", "hw_counters"];
/// These count what can happen only on an InfiniBand cable, or in a switch.
const ALWAYS_ZERO: [&str; 10] = [
    "VL15_dropped",
    "excessive_buffer_overrun_errors",
    "link_error_recovery",
    "local_link_integrity_errors",
    "port_rcv_constraint_errors",
    "port_rcv_remote_physical_errors",
    "port_rcv_switch_relay_errors",
    "port_xmit_constraint_errors",
    "port_xmit_wait",
    "symbol_error",
];

/// Returns the files as they are now, or `None` if the settings give no device. The counter files of a device are empty
/// unless it is `counted`, since counting asks other processes.
pub fn describe(counted: impl Fn(&str) -> bool) -> Option<Description> {
    let mut files = Description::new();
    add_lines(&mut files, VERBS_CLASS, [("abi_version", "6")]);
    files.insert(CLASS.into(), Entry::Directory);
    files.insert(format!("{NODES}/rdma_cm"), Entry::Link(NODE.into()));
    for (index, listed @ Device { device, .. }) in device::present().ok()? {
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
        let directory = format!("{VIRTUAL}/{name}/ports/1");
        add_port(&mut files, &directory, &port);
        add_counters(&mut files, &directory, counted(name).then(|| Counts::of(listed)));
    }
    Some(files)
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
    let (link_layer, capabilities, gid_type, lid, sm_lid) = match urxe_verbs::device::is_infiniband() {
        true => ("InfiniBand", "0x00010000", "IB/RoCE v1", port.lid, SM_LID),
        false => ("Ethernet", "0x04010000", "RoCE v2", 0, 0),
    };
    let attributes = [
        ("state", if port.active { "4: ACTIVE" } else { "1: DOWN" }),
        ("phys_state", if port.active { "5: LinkUp" } else { "3: Disabled" }),
        ("link_layer", link_layer),
        ("rate", Rate::of(&port.netdev).text),
        ("cap_mask", capabilities),
        ("lid", &format!("{lid:#x}")),
        ("lid_mask_count", "0"),
        ("sm_lid", &format!("{sm_lid:#x}")),
        ("sm_sl", "0"),
        ("pkeys/0", "0xffff"),
    ];
    add_lines(files, directory, attributes);
    files.extend(COUNTERS.map(|name| (format!("{directory}/{name}"), Entry::Directory)));
    let tables = ["gids", "gid_attrs/types", "gid_attrs/ndevs"].map(|table| format!("{directory}/{table}"));
    files.extend(tables.clone().map(|table| (table, Entry::Directory)));
    for (index, &address) in port.gids.iter().enumerate() {
        let values = [&*in_groups(&ibv_gid::from(address).raw), gid_type, &port.netdev];
        // An index with no address has a zero GID, and its attributes cannot be read.
        let count = if address.is_unspecified() { 1 } else { values.len() };
        for (table, value) in tables.iter().zip(values).take(count) {
            add_lines(files, table, [(&*index.to_string(), value)]);
        }
    }
}

fn add_counters(files: &mut Description, port: &str, counts: Option<Counts>) {
    let is_counted = counts.is_some();
    let counts = counts.unwrap_or_else(Counts::zero);
    let own = |name: &str| counts.by_name.get(name).copied().unwrap_or(0);
    let standard = [
        // InfiniBand counts data in words of four bytes.
        ("port_xmit_data", counts.sent_bytes / 4),
        ("port_rcv_data", counts.rcvd_bytes / 4),
        ("port_xmit_packets", own("sent_pkts")),
        ("port_rcv_packets", own("rcvd_pkts")),
        ("port_xmit_discards", own("send_err")),
        ("port_rcv_errors", own("icrc_errors")),
        ("link_downed", own("link_downed")),
    ];
    let standard =
        standard.into_iter().chain(ALWAYS_ZERO.map(|name| (name, 0))).map(|counter| (COUNTERS[0], counter));
    let all = standard.chain(counts.by_name.iter().map(|(name, &count)| (COUNTERS[1], (&**name, count))));
    let file = |count: u64| if is_counted { Entry::Line(count.to_string()) } else { Entry::Empty };
    files.extend(all.map(|(kind, (name, count))| (format!("{port}/{kind}/{name}"), file(count))));
}

fn add_lines<const N: usize>(files: &mut Description, directory: &str, lines: [(&str, &str); N]) {
    files.extend(lines.map(|(name, text)| (format!("{directory}/{name}"), Entry::Line(text.into()))));
}

/// Formats bytes as in `fe80:0000:0000:0001`.
fn in_groups(bytes: &[u8]) -> String {
    bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect::<Vec<_>>().join(":")
}
