//! Hosts as people have them: crowded, shared by users, sandboxed, and set up wrongly.

use urxe_tests::{Host, Link, Output, Process, Program};

/// Starts `count` of a job's `ranks`, from `first` on.
fn ranks(host: &Host, meeting: &Host, [ranks, first, count]: [u32; 3]) -> Process {
    host.compile("neighbours", &["-rdynamic", "-libverbs"]);
    let numbers = [("RANKS", ranks), ("FIRST", first), ("COUNT", count)];
    let program = host.urxe("neighbours all_to_all").env("MEETING", meeting.home().join("meeting"));
    numbers.into_iter().fold(program, |program, (name, value)| program.env(name, value.to_string())).spawn()
}

fn udp_counter(host: &Host, name: &str) -> u64 {
    let line = host.admin("nstat --noupdate --ignore --zeros").arg(name).succeeds().stdout;
    line.split_whitespace().nth_back(1).and_then(|count| count.parse().ok()).expect(&line)
}

#[test]
fn a_crowd_that_has_just_opened_the_device_reaches_all_and_drops_nothing() {
    let (alone, (a, b)) = (Host::alone(), Link::default().hosts());
    ranks(&alone, &alone, [64, 0, 64]).succeeds();
    for job in [ranks(&a, &a, [64, 0, 48]), ranks(&b, &a, [64, 48, 16])] {
        job.succeeds();
    }
    assert_eq!([&alone, &a, &b].map(|host| udp_counter(host, "UdpRcvbufErrors")), [0; 3]);
}

/// A program of the user that administers `host`, who is root where the tests are run by root.
fn as_admin(host: &Host, line: &str) -> Program {
    host.admin(&format!("env -u HOME urxe run -- {line}")).env("TMPDIR", host.home())
}

fn listening(server: Program) -> Process {
    let mut server = server.env("URXE_LOG", "urxe::cm=info").spawn();
    server.wait_for("listening on");
    server
}

#[test]
fn two_users_connect_both_ways_and_neither_gets_the_others_port() {
    let host = Host::alone();
    let users: [&dyn Fn(&str) -> Program; 2] = [&|line| as_admin(&host, line), &|line| host.urxe(line)];
    for [owner, other] in [users, [users[1], users[0]]] {
        let server = listening(owner("rping -s -C 3 -V"));
        for address in ["0.0.0.0", "127.0.0.1"] {
            let rival = other("rping -s -a").arg(address).output();
            assert!(rival.stderr.contains("rdma_bind_addr"), "{rival}");
        }
        other("rping -c -C 3 -V -a 127.0.0.1").succeeds();
        server.succeeds();
    }
}

#[test]
fn the_default_device_works_under_gvisor() {
    let host = Host::alone();
    let script = r#"export HOME=/nonexistent TMPDIR=/dev/shm
        pair() { # The client starts once the server has said that it listens.
            line=$1; shift
            URXE_LOG=urxe::cm=info urxe run -- sh -c "$line -s && echo served" 2>&1 |
                { read -r _; urxe run -- $line "$@"; grep served; }
        }
        pair 'rping -V -C 3 -S 60000' -c -a 127.0.0.1
        urxe doctor"#;
    let runsc = host.admin("runsc --rootless --network=none --ignore-cgroups --root . do sh -ec");
    let output = runsc.arg(script).succeeds();
    assert!(output.stdout.contains("served") && output.stdout.contains("warn  GSO"), "{output}");
}

#[track_caller]
fn assert_one_line(output: &Output, parts: [&str; 2]) {
    let lines: Vec<_> = output.stderr.lines().filter(|line| line.starts_with("urxe")).collect();
    assert!(matches!(lines[..], [line] if parts.iter().all(|part| line.contains(part))), "{output}");
}

/// Returns what the server of two `ibv_rc_pingpong`s has printed, once it has failed to connect.
fn failing_server(server: Program, at: &Host, client: Program) -> Output {
    let mut server = server.spawn();
    server.wait_until(|| at.listens_on(18515));
    client.arg(at.ipv4().to_string()).output();
    server.output()
}

#[test]
fn a_connection_by_lid_alone_and_gids_of_two_families_are_explained() {
    let host = Host::alone();
    let pingpong = |options: &str| host.urxe(&format!("ibv_rc_pingpong {options}"));
    assert_one_line(&failing_server(pingpong("-n 1"), &host, pingpong("-n 1")), ["LID", "GID index"]);
    let output = failing_server(pingpong("-g 0"), &host, pingpong("-g 1"));
    assert_one_line(&output, ["two address families", "use GID index 1"]);
}

#[test]
fn a_server_without_netdev_and_its_client_from_outside_are_told_so() {
    let (a, b) = Link::default().hosts();
    let client = || b.urxe("rping -c -C 1 -a").arg(a.ipv4().to_string()).output();
    let with_no_server = client();
    assert_one_line(&with_no_server, [&a.ipv4().to_string(), "the server is not running"]);
    assert!(!with_no_server.stderr.contains("--netdev"), "{with_no_server}");
    let mut server = listening(a.urxe("rping -s").env("URXE_NETDEV", ""));
    assert_one_line(&client(), [&a.ipv4().to_string(), "serves only its own host"]);

    // With another device there, the request is rejected, and the server gets the line.
    let mut bystander = a.urxe("ibv_rc_pingpong -g 1").spawn();
    bystander.wait_until(|| a.listens_on(18515));
    assert!(client().stderr.contains("REJECTED"));
    server.wait_for("asks for a connection, but the default device");
    drop(bystander);

    let mut server = a.urxe("ibv_rc_pingpong -g 1 -p 18516").env("URXE_NETDEV", "").spawn();
    server.wait_until(|| a.listens_on(18516));
    let _client = b.urxe("ibv_rc_pingpong -g 1 -p 18516 -e").arg(a.ipv4().to_string()).spawn();
    server.wait_for(
        "is not on this host, and the default device does not leave it: choose an interface with --netdev",
    );
}

#[test]
fn a_nic_that_does_roce_itself_is_named() {
    let (host, _peer) = Link::default().hosts();
    let with_a_card = |line: &str| {
        let script = format!(
            "mount -t tmpfs none /sys/class; mkdir -p /sys/class/net/eth0/device/infiniband/mlx5_0; exec {line}"
        );
        let program = host.admin("unshare --mount env -u HOME sh -ec").arg(script);
        program.env("TMPDIR", host.home()).env("URXE_NETDEV", Link::NETDEV).output()
    };
    assert_one_line(&with_a_card("urxe run -- true"), ["mlx5_0", "--udp-port"]);
    assert!(with_a_card("urxe doctor").stdout.contains("FAIL  port       eth0 is a RoCE NIC"));
    assert_eq!(with_a_card("urxe run --udp-port 4792 -- true").stderr, "");
}
