//! What a device takes from its network interface.

use urxe_tests::{Host, Link};

const DEVICE: &str = "/sys/class/infiniband/rxe0";

fn read(host: &Host, netdev: &str, file: &str) -> String {
    let output = host.urxe(&format!("cat {DEVICE}/{file}")).env("URXE_NETDEV", netdev).succeeds();
    output.stdout.trim_end().to_owned()
}

#[test]
fn gid_0_is_ipv6_from_the_moment_a_link_comes_up() {
    let host = Host::alone();
    host.configure(
        "ip link add near type veth peer name far; ip address add 192.0.2.1/24 dev near
         ip link set far up; ip link set near up",
    );
    assert!(read(&host, "near", "ports/1/gids/0").starts_with("fe80:"));
    assert_eq!(read(&host, "near", "ports/1/state"), "4: ACTIVE");
}

#[test]
fn auto_takes_the_interface_of_the_best_default_route() {
    let host = Host::alone();
    let refusal = host.command("urxe run --netdev auto -- ibv_devinfo").output();
    assert!(!refusal.status.success() && refusal.stderr.contains("no default route"), "{refusal}");

    let _far = [host.branch("slow"), host.branch("fast")];
    host.configure("ip -6 route add default dev slow; ip address add 192.0.2.1/25 dev slow");
    assert_eq!(read(&host, "auto", "parent"), "slow");
    host.configure(
        "ip address add 192.0.2.129/25 dev fast; ip route add default dev slow table 7
         ip route add default dev slow metric 20; ip route add default dev fast metric 10",
    );
    assert_eq!(read(&host, " Auto", "parent"), "fast");
}

#[test]
fn the_ports_rate_follows_the_links_speed() {
    let (host, _far) = Link::default().hosts();
    assert_eq!(read(&host, Link::NETDEV, "ports/1/rate"), "10 Gb/sec (1X FDR10)");
    let port = host.urxe("ibv_devinfo -v").succeeds().stdout;
    assert!(port.contains("1X (1)") && port.contains("10.0 Gbps (8)"), "{port}");
    assert_eq!(read(&host, "", "ports/1/rate"), "100 Gb/sec (4X EDR)");
}

#[test]
fn the_sysfs_entry_resolves_as_a_virtual_devices_does() {
    let (host, resolved) = (Host::alone(), "/sys/devices/virtual/infiniband/rxe0");
    let run = |line: String| host.urxe(&line).succeeds().stdout;
    assert_eq!(run(format!("readlink {DEVICE}")), "../../devices/virtual/infiniband/rxe0\n");
    assert_eq!(run(format!("realpath {DEVICE}/ports")), format!("{resolved}/ports\n"));
    assert_eq!(run(format!("cat {resolved}/node_desc")), "urxe\n");
}
