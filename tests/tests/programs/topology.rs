//! `--devices`, `--name` and `--link-layer`.

use std::collections::BTreeSet;
use std::thread;

use urxe_tests::{Host, Link, Output};

use crate::stat::assert_says;

const INFINIBAND: &str = "urxe run --link-layer InfiniBand";

/// Runs a server and its client, each a host and a command line, and returns the client's output.
fn converse((host, server): (&Host, &str), (from, client): (&Host, &str)) -> Output {
    let mut serving = host.command(server).spawn();
    serving.wait_until(|| host.listens_on(18515));
    let output = from.command(client).arg(host.ipv4().to_string()).output();
    if output.status.success() {
        assert!(!serving.succeeds().stdout.contains("invalid data"));
    }
    output
}

#[test]
fn each_device_has_its_name_address_and_guid() {
    let host = Host::alone();
    let run = |line: &str| {
        host.command(&format!("urxe run --devices 3 --name rxe_eth0 --name mlx5_0 {line}")).succeeds().stdout
    };
    let listed = run("ibv_devices");
    let (names, guids): (Vec<_>, BTreeSet<_>) = listed
        .lines()
        .skip(2)
        .filter_map(|line| line.split_once('\t'))
        .map(|(name, guid)| (name.trim(), guid))
        .unzip();
    assert_eq!((names, guids.len()), (vec!["rxe_eth0", "mlx5_0", "rxe2"], 3));
    assert_says(&run("ibv_devinfo -v -d rxe2"), &["::ffff:127.0.0.3"]);
    assert_eq!(run("rdma link").lines().count(), 3);
}

#[test]
fn programs_talk_between_two_devices_on_either_of_the_first_gids() {
    let host = Host::alone();
    for gid in [0, 1] {
        let [server, client] = ["rxe0", "rxe1"]
            .map(|name| format!("urxe run --devices 2 ibv_rc_pingpong -e -c -n 20 -g {gid} -d {name}"));
        let output = converse((&host, &server), (&host, &client));
        assert!(output.status.success(), "{output}");
    }
    for address in ["127.0.0.1", "127.0.0.2"] {
        let mut server = host.command("urxe run --devices 2 --log info rping -s -a 0.0.0.0 -C 2").spawn();
        server.wait_for("listening on");
        host.command("urxe run --devices 2 rping -c -C 2 -V -a").arg(address).succeeds();
        server.succeeds();
    }
}

#[test]
fn the_pingpongs_connect_by_lid_only_on_infiniband() {
    let host = Host::alone();
    for kind in ["rc", "uc", "ud", "srq", "xsrq"] {
        let line = format!("{INFINIBAND} ibv_{kind}_pingpong -e -n 20");
        let output = converse((&host, &line), (&host, &line));
        assert!(output.status.success() && output.stdout.contains("LID 0"), "{output}");
    }
    let line = "urxe run ibv_rc_pingpong -e -n 20";
    assert!(!converse((&host, line), (&host, line)).status.success());
}

#[test]
fn a_datagram_tells_its_senders_lid() {
    let host = Host::alone();
    host.compile("rails", &["-rdynamic", "-libverbs", "-lrdmacm"]);
    host.command(&format!("{INFINIBAND} --devices 2 rails answering_by_lid")).succeeds();
}

#[test]
fn the_pingpongs_connect_by_lid_between_hosts() {
    let (a, b) = Link::default().hosts();
    // -c checks the data, except in the last, where it counts clients.
    for (kind, check) in [("rc", "-c"), ("uc", "-c"), ("ud", "-c"), ("srq", "-c"), ("xsrq", "")] {
        let line = format!("{INFINIBAND} ibv_{kind}_pingpong -e {check} -n 20");
        let output = converse((&b, &line), (&a, &line));
        assert!(output.status.success() && !output.stdout.contains("invalid data"), "{output}");
        let remote = output.stdout.lines().find(|line| line.contains("remote"));
        assert!(remote.is_some_and(|line| line.replace("0x", "").contains("LID 0002")), "{output}");
    }
}

#[test]
fn datagrams_from_another_host_tell_its_lid_and_whether_it_gave_a_grh() {
    let (a, b) = Link::default().hosts();
    for (host, address) in [(&a, "10.7.1.2/16"), (&b, "10.7.191.255/16")] {
        host.configure(&format!("ip -4 address flush dev eth0; ip address add {address} dev eth0"));
        host.compile("rails", &["-rdynamic", "-libverbs", "-lrdmacm"]);
    }
    let mut echo = b.command(&format!("{INFINIBAND} rails echo")).spawn();
    echo.wait_for("\n");
    let said = echo.stdout();
    assert!(said.starts_with("49151 "), "{said}");
    a.command(&format!("{INFINIBAND} rails call_echo")).env("PEER", said).succeeds();
    assert_eq!(echo.succeeds().stdout.lines().last(), Some("the caller has LID 258"));
    for line in ["cat /sys/class/infiniband/rxe0/ports/1/lid", "rdma link"] {
        let shown = a.command(&format!("{INFINIBAND} {line}")).succeeds().stdout;
        assert!(shown == "0x102\n" || shown.contains(" lid 258 "), "{shown}");
    }
}

#[test]
fn the_connection_manager_gives_the_lids_of_both_ends() {
    let host = Host::alone();
    host.compile("rails", &["-rdynamic", "-libverbs", "-lrdmacm"]);
    host.command(&format!("{INFINIBAND} --devices 2 rails lids_of_a_connection")).succeeds();
}

#[test]
fn the_lid_follows_the_address() {
    let (host, _peer) = Link { mtu: 1500, ipv6: false }.hosts();
    host.compile("rails", &["-rdynamic", "-libverbs", "-lrdmacm"]);
    let mut watcher = host.command(&format!("{INFINIBAND} rails watch_lid")).spawn();
    watcher.wait_for("LID 1, usable");
    host.configure("ip address del 192.0.2.1/24 dev eth0");
    watcher.wait_for("LID 0, not usable");
    host.configure("ip address add 192.0.2.77/26 dev eth0");
    watcher.wait_for("LID 13, usable");
}

#[test]
fn an_interface_whose_address_is_no_lid_is_named_and_nothing_runs() {
    let (host, _peer) = Link::default().hosts();
    let refusal = |options: &str| {
        let output = host.command(&format!("urxe run {options} echo ran")).output();
        assert!(!output.status.success() && output.stdout.is_empty(), "{output}");
        output.stderr
    };
    for address in ["10.1.192.1/16", "10.1.2.3/8", "192.0.2.1/32"] {
        host.configure(&format!("ip -4 address flush dev eth0; ip address add {address} dev eth0"));
        assert_says(&refusal("--link-layer infiniband"), &["eth0 gets no LID", address, "/17 to /31"]);
    }
    host.configure("ip -4 address flush dev eth0");
    for option in ["--link-layer infiniband", "--ipv4-gid0"] {
        assert_says(&refusal(option), &["eth0 has no IPv4 address", option]);
    }
}

#[test]
fn qperf_runs_without_the_connection_manager_on_infiniband() {
    let run = |tests: &str, server: &Host, client: &Host| {
        let mut serving = server.command(&format!("{INFINIBAND} qperf")).spawn();
        serving.wait_until(|| server.listens_on(19765));
        let output =
            client.command(&format!("{INFINIBAND} qperf {} --time 1 {tests}", server.ipv4())).succeeds();
        let figures: Vec<_> = output.stdout.lines().filter_map(|line| line.split_once('=')).collect();
        assert!(
            figures.len() >= 2 && figures.iter().all(|(_, figure)| !figure.trim().starts_with("0 ")),
            "{output}"
        );
    };
    thread::scope(|scope| {
        for tests in ["rc_lat rc_rdma_read_bw", "uc_lat uc_rdma_write_bw", "ud_lat ud_bw"] {
            scope.spawn(move || {
                // The datagrams of ud_bw have 2048 bytes.
                let (alone, (a, b)) = (Host::alone(), Link { mtu: 9000, ipv6: true }.hosts());
                run(tests, &alone, &alone);
                run(tests, &a, &b);
            });
        }
    });
}

#[test]
fn a_wrong_topology_is_named_and_nothing_runs() {
    let host = Host::alone();
    for (options, facts) in [
        (&["--devices", "0"][..], &["\"0\"", "1 to 32"][..]),
        (&["--devices", "33"], &["\"33\""]),
        (&["--devices", "2", "--netdev", "lo"], &["interface lo"]),
        (&["--name", "a", "--name", "b"], &["\"b\"", "2 devices"]),
        (&["--name", "../x"], &["\"../x\""]),
        (&["--name", ""], &["mlx5_0"]),
        (&["--devices", "2", "--name", "rxe1"], &["two devices", "\"rxe1\""]),
        (&["--link-layer", "omnipath"], &["\"omnipath\"", "infiniband"]),
        (&["--fault", "device=rxe1,loss=1%"], &["\"device=rxe1\"", "rxe0"]),
    ] {
        let output = host.command("urxe run").args(options).args(["echo", "ran"]).output();
        assert!(!output.status.success() && output.stdout.is_empty(), "{output}");
        assert_says(&output.stderr, facts);
    }
}
