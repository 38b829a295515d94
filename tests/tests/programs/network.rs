//! Networks that are more than one clean link.

use std::collections::BTreeSet;

use urxe_tests::{Host, Link, Output, Process};

/// Runs a program as a server and then, with the server's address, as a client.
fn pair(server: &Host, client: &Host, line: &str, address: &str) -> (Process, Output) {
    let mut serving = server.urxe(line).spawn();
    serving.wait_until(|| server.listens_on(18515));
    (serving, client.urxe(line).arg(address).output())
}

fn pingpong(server: &Host, client: &Host, options: &str, address: &str) {
    let (serving, output) =
        pair(server, client, &format!("ibv_rc_pingpong -c -n 50 -s 9000 {options}"), address);
    assert!(
        output.status.success() && !output.stdout.contains("invalid"),
        "{}{}",
        output.stdout,
        output.stderr
    );
    assert!(!serving.succeeds().stdout.contains("invalid"));
}

/// Two hosts whose first links end at a router, and the router.
fn routed(router_mtu: u32) -> (Host, Host, Host) {
    let link = Link { mtu: 9000, ipv6: true };
    let (a, router) = link.hosts();
    let b = router.branch("eth1");
    a.configure("ip route add default via 192.0.2.2; ip route add default via 2001:db8::2");
    router.configure(&format!(
        "echo 1 > /proc/sys/net/ipv4/ip_forward; echo 1 > /proc/sys/net/ipv6/conf/all/forwarding
         ip link set eth1 mtu {router_mtu}; ip address add 198.51.100.2/24 dev eth1
         ip address add 2001:db8:1::2/64 dev eth1 nodad"
    ));
    b.configure(
        "ip link set eth0 mtu 9000; ip address add 198.51.100.1/24 dev eth0; ip address add 2001:db8:1::1/64 dev eth0 nodad
         ip route add default via 198.51.100.2; ip route add default via 2001:db8:1::2",
    );
    (a, b, router)
}

#[test]
fn peers_are_reached_through_a_router() {
    let (a, b, _router) = routed(9000);
    for gid in ["-g 1", "-g 2"] {
        pingpong(&b, &a, &format!("-m 4096 {gid}"), "198.51.100.1");
    }
}

#[test]
fn a_program_that_takes_gid_0_crosses_a_router_with_ipv4_gid0() {
    let (a, b, _router) = routed(9000);
    let line = "ibv_rc_pingpong -g 0 -c -n 50 -s 9000";
    let mut server = b.urxe(line).env("URXE_IPV4_GID0", " Yes\r").spawn();
    server.wait_until(|| b.listens_on(18515));
    let client = a.command(&format!("urxe run --ipv4-gid0 {line} 198.51.100.1")).succeeds();
    assert!(client.stdout.contains("GID ::ffff:198.51.100.1"), "{client}");
    assert!(!server.succeeds().stdout.contains("invalid"));

    let table = a.command("urxe run --ipv4-gid0 ibv_devinfo -v").succeeds().stdout;
    let gids = Vec::from_iter(table.lines().filter(|line| line.contains("GID[")));
    let wanted = ["::ffff:192.0.2.1", "::ffff:192.0.2.1", "fe80:", "2001:db8::1"];
    assert!(gids.len() == 4 && gids.iter().zip(wanted).all(|(gid, wanted)| gid.contains(wanted)), "{table}");
}

#[test]
fn a_link_local_gid_towards_a_routed_peer_is_explained() {
    let (a, b, router) = routed(9000);
    // Datagrams are never given up on, so the client is still there when the line comes.
    for (server_gid, port, finding) in
        [(0, 18515, "does not answer on eth0"), (2, 18516, "is behind a router, which")]
    {
        let mut server = b.urxe(&format!("ibv_ud_pingpong -e -g {server_gid} -p {port}")).spawn();
        server.wait_until(|| b.listens_on(port));
        let mut client = a.urxe(&format!("ibv_ud_pingpong -e -g 0 -p {port} 198.51.100.1")).spawn();
        client.wait_for(finding);
        client.wait_for("use GID index 1 (192.0.2.1)");
        client.wait_for("--ipv4-gid0");
    }
    let (server, output) = pair(&router, &a, "ibv_rc_pingpong -e -g 0 -n 2000", "192.0.2.2");
    assert_eq!([server.succeeds().stderr, output.stderr], ["", ""]);
}

#[test]
fn a_multicast_group_that_cannot_leave_the_host_is_named_once() {
    let (host, _peer) = Link::default().hosts();
    host.compile("network", &["-rdynamic", "-libverbs"]);
    let said = |group, netdev| {
        host.urxe("network group").env("GROUP", group).env("URXE_NETDEV", netdev).succeeds().stderr
    };
    let line = said("ff01::7", Link::NETDEV);
    assert!(line.lines().count() == 1 && line.contains("ff01::7 has a scope that does not leave"), "{line}");
    assert_eq!([said("ff02::7", Link::NETDEV), said("ff01::7", "")], ["", ""]);
}

#[test]
fn a_qp_can_block_its_own_multicast_and_nothing_else() {
    let (host, _peer) = Link::default().hosts();
    host.compile("network", &["-rdynamic", "-libverbs"]);
    for group in ["::ffff:239.1.2.3", "ff0e::7"] {
        for netdev in [Link::NETDEV, ""] {
            host.urxe("network own_multicast").env("GROUP", group).env("URXE_NETDEV", netdev).succeeds();
        }
    }
}

#[test]
fn qps_with_one_flow_label_share_a_source_port() {
    let (host, _peer) = Link::default().hosts();
    host.compile("network", &["-rdynamic", "-libverbs"]);
    host.command("urxe run --pcap x.pcap network flow_labels").succeeds();
    let tshark =
        "tshark -r x.pcap -Y infiniband.bth.destqp==0x8000 -T fields -e infiniband.bth.psn -e udp.srcport";
    let packets = host.command(tshark).succeeds().stdout;
    let flows = BTreeSet::from_iter(packets.lines().filter_map(|line| line.split_once('\t')));
    let ports = BTreeSet::from_iter(flows.iter().map(|(_label, port)| port));
    assert_eq!([packets.lines().count(), flows.len(), ports.len()], [32, 4, 4], "{packets}");
}

#[test]
fn a_path_mtu_that_a_router_cannot_carry_is_an_error_that_says_so() {
    let (a, b, _router) = routed(1500);
    for gid in [1, 2] {
        let (_server, output) =
            pair(&b, &a, &format!("ibv_rc_pingpong -m 4096 -s 9000 -g {gid}"), "198.51.100.1");
        assert!(output.stderr.contains("cannot carry its path MTU of 4096"), "{}", output.stderr);
        assert!(output.stderr.contains("local length error"), "{}", output.stderr);
    }
}

#[test]
fn a_path_mtu_that_the_link_cannot_carry_is_refused_with_the_way_out() {
    let (a, b) = Link::default().hosts();
    let (server, _) = pair(&b, &a, "ibv_rc_pingpong -g 1 -m 4096", &b.ipv4().to_string());
    let stderr = server.output().stderr;
    assert!(stderr.contains("path MTU 4096 does not fit the link; use 1024"), "{stderr}");
}

#[test]
fn datagrams_that_the_link_cannot_carry_get_only_a_few_warnings() {
    let (host, _peer) = Link::default().hosts();
    host.compile("network", &["-rdynamic", "-libverbs"]);
    let said = host.urxe("network datagrams_over_the_mtu").succeeds().stderr;
    assert_eq!(said.matches("drops a datagram of 2048 bytes: the MTU is 1024").count(), 8, "{said}");
}

#[test]
fn each_interface_is_a_device_of_its_own() {
    let (a, b, middle) = routed(9000);
    for (device, peer, address) in [("rxe0", &a, "192.0.2.1"), ("rxe1", &b, "198.51.100.1")] {
        // GID 0 is link-local, so only the right interface reaches the peer.
        let mut server = peer.urxe("ibv_rc_pingpong -g 0 -n 10").spawn();
        server.wait_until(|| peer.listens_on(18515));
        let line = format!(
            "urxe run --netdev eth0 --netdev eth1 -- ibv_rc_pingpong -g 0 -n 10 -d {device} {address}"
        );
        middle.command(&line).succeeds();
        server.succeeds();
    }
}

#[test]
fn an_interface_stacked_on_another_carries_traffic() {
    let (a, b) = Link::default().hosts();
    for (host, number) in [(&a, 1), (&b, 2)] {
        // To a UDP socket a VLAN is no different, and not every kernel has those.
        host.configure(&format!(
            "ip link add eth0.7 type bridge; ip link set eth0 master eth0.7
             ip address add 203.0.113.{number}/24 dev eth0.7; ip link set eth0.7 up
             until ip link show eth0.7 | grep -q 'state UP'; do sleep 0.01; done"
        ));
    }
    let line = "urxe run --netdev eth0.7 -- ibv_rc_pingpong -g 1 -n 10";
    let mut server = b.command(line).spawn();
    server.wait_until(|| b.listens_on(18515));
    a.command(line).arg("203.0.113.2").succeeds();
    server.succeeds();
}

#[test]
fn the_traffic_class_and_hop_limit_reach_the_ip_header() {
    let host = Host::alone();
    host.compile("network", &["-rdynamic", "-libverbs"]);
    host.urxe("network class_and_hops").succeeds();
}

#[test]
fn address_and_link_changes_raise_their_events() {
    let (a, b) = Link { mtu: 1500, ipv6: false }.hosts();
    a.compile("network", &["-rdynamic", "-libverbs"]);
    let mut watcher = a.urxe("network watch").spawn();
    watcher.wait_for("watching");
    a.configure("ip address add 203.0.113.9/24 dev eth0");
    watcher.wait_for("GID table change: active ::ffff:192.0.2.1 ::ffff:192.0.2.1 ::ffff:203.0.113.9.");
    a.configure("ip address del 203.0.113.9/24 dev eth0");
    watcher.wait_for("GID table change: active ::ffff:192.0.2.1 ::ffff:192.0.2.1.");
    b.configure("ip link set eth0 down");
    watcher.wait_for("port error: down");
    b.configure("ip link set eth0 up");
    watcher.wait_for("port active: active");
}

#[test]
fn a_gid_index_is_empty_while_its_address_is_away() {
    let (host, _peer) = Link { mtu: 1500, ipv6: false }.hosts();
    host.compile("network", &["-rdynamic", "-libverbs"]);
    host.configure("ip address add 203.0.113.1/32 dev eth0; ip address add 203.0.113.2/32 dev eth0");
    let mut program = host.urxe("network index_2_goes").spawn();
    program.wait_for("open");
    host.configure("ip address del 203.0.113.1/32 dev eth0");
    program.succeeds();
}

#[test]
fn transfers_finish_despite_the_loss_of_one_packet_in_ten() {
    let (a, b) = Link::default().hosts();
    for host in [&a, &b] {
        host.disable_segmentation_offload();
        host.lose_per_mille(100);
    }
    // The server stays until the client has its last ACK, which a pingpong's would not.
    for program in ["ib_write_bw", "ib_read_bw", "ib_send_bw"] {
        let (server, output) = pair(&b, &a, &format!("{program} -F -x 1 -n 50 -q 2"), &b.ipv4().to_string());
        assert!(output.status.success(), "{}{}", output.stdout, output.stderr);
        server.succeeds();
    }
}
