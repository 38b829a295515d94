//! `urxe doctor` finds what is wrong, and says what to change.

use urxe_tests::{Host, Link, Output, Process};

/// Demands the exit status, and a line that starts with `verdict` and `check` and has `advice`.
#[track_caller]
fn assert_finds(output: &Output, status: i32, [verdict, check, advice]: [&str; 3]) {
    let start = format!("{verdict:5} {check}");
    assert!(output.stdout.lines().any(|line| line.starts_with(&start) && line.contains(advice)), "{output}");
    assert_eq!(output.status.code(), Some(status), "{output}");
}

/// Starts a program that opens the device and waits.
fn serve(host: &Host) -> Process {
    let mut server = host.urxe("ibv_rc_pingpong -g 1").spawn();
    server.wait_until(|| host.listens_on(18515));
    server
}

fn block(host: &Host) {
    host.configure(
        "nft 'add table inet wall; add chain inet wall input { type filter hook input priority 0; }
              add rule inet wall input udp dport { 4791, 61000-65535 } drop'",
    );
}

fn examine(host: &Host, peer: impl ToString) -> Output {
    host.command("urxe doctor --peer").arg(peer.to_string()).output()
}

#[test]
fn a_sound_host_passes_every_check() {
    let output = Host::alone().command("urxe doctor").output();
    for check in ["library", "interface", "port", "io_uring", "GSO", "buffers", "MTU", "traffic"] {
        assert_finds(&output, 0, ["ok", check, ""]);
    }
}

#[test]
fn faults_of_the_host_are_named_with_the_way_out() {
    let host = Host::alone();
    assert_finds(&host.command("urxe doctor --netdev eth9").output(), 1, ["FAIL", "interface", "one of lo"]);
    assert_finds(&host.command("urxe doctor --udp-port 80").output(), 1, ["FAIL", "port", "--udp-port"]);
    assert_finds(&host.command("urxe doctor --no-gso").output(), 0, ["warn", "GSO", "--no-gso"]);
    block(&host);
    assert_finds(&host.command("urxe doctor").output(), 1, ["FAIL", "traffic", "firewall"]);
}

#[test]
fn a_peer_is_found_over_both_families_and_its_interface_named() {
    let (a, b) = Link::default().hosts();
    let _server = serve(&b);
    for output in [examine(&a, b.ipv4()), examine(&a, b.ipv6())] {
        assert_finds(&output, 0, ["ok", "peer", "answers over RoCEv2"]);
        assert_finds(&output, 0, ["ok", "path MTU", "1024"]);
        assert_finds(&output, 0, ["warn", "MTU", "mtu 9000"]);
    }
    let plain = a.command("urxe doctor --peer").arg(b.ipv4().to_string()).env("URXE_NETDEV", "").output();
    assert_finds(&plain, 0, ["warn", "route", "--netdev eth0"]);
    assert_finds(&plain, 0, ["ok", "peer", ""]);
}

#[test]
fn a_peer_without_a_device_is_told_from_one_behind_a_firewall() {
    let (a, b) = Link::default().hosts();
    assert_finds(&examine(&a, b.ipv4()), 1, ["FAIL", "peer", "nothing has its UDP port 4791 open"]);
    block(&b);
    assert_finds(&examine(&a, b.ipv4()), 1, ["FAIL", "peer", "firewall"]);
    assert_finds(&examine(&a, "198.51.100.1"), 1, ["FAIL", "route", "no route"]);
}

#[test]
fn a_peer_with_a_smaller_mtu_is_found_out() {
    let (a, b) = Link { mtu: 9000, ..Link::default() }.hosts();
    b.configure("ip link set eth0 mtu 1500");
    let _server = serve(&b);
    assert_finds(&examine(&a, b.ipv4()), 1, ["FAIL", "path MTU", "MTU 4096 do not"]);
}
