//! `--devices`, `--name` and `--link-layer`.

use std::collections::BTreeSet;
use std::thread;

use urxe_tests::{Host, Output};

use crate::stat::assert_says;

const INFINIBAND: &str = "urxe run --link-layer InfiniBand";

fn converse(host: &Host, server: &str, client: &str) -> Output {
    let mut serving = host.command(server).spawn();
    serving.wait_until(|| host.listens_on(18515));
    let output = host.command(client).arg("127.0.0.1").output();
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
        let output = converse(&host, &server, &client);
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
        let output = converse(&host, &line, &line);
        assert!(output.status.success() && output.stdout.contains("LID 0"), "{output}");
    }
    let line = "urxe run ibv_rc_pingpong -e -n 20";
    assert!(!converse(&host, line, line).status.success());
}

#[test]
fn a_datagram_tells_its_senders_lid() {
    let host = Host::alone();
    host.compile("rails", &["-rdynamic", "-libverbs", "-lrdmacm"]);
    host.command(&format!("{INFINIBAND} --devices 2 rails answering_by_lid")).succeeds();
}

#[test]
fn qperf_runs_without_the_connection_manager_on_infiniband() {
    let run = |tests: &'static str| {
        let host = Host::alone();
        let mut server = host.command(&format!("{INFINIBAND} qperf")).spawn();
        server.wait_until(|| host.listens_on(19765));
        let output = host.command(&format!("{INFINIBAND} qperf 127.0.0.1 --time 1 {tests}")).succeeds();
        let figures: Vec<_> = output.stdout.lines().filter_map(|line| line.split_once('=')).collect();
        assert!(
            figures.len() >= 2 && figures.iter().all(|(_, figure)| !figure.trim().starts_with("0 ")),
            "{output}"
        );
    };
    thread::scope(|scope| {
        for tests in ["rc_lat rc_rdma_read_bw", "uc_lat uc_rdma_write_bw", "ud_lat ud_bw"] {
            scope.spawn(move || run(tests));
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
        (&["--link-layer", "infiniband", "--netdev", "lo"], &["LIDs", "interface lo"]),
        (&["--fault", "device=rxe1,loss=1%"], &["\"device=rxe1\"", "rxe0"]),
    ] {
        let output = host.command("urxe run").args(options).args(["echo", "ran"]).output();
        assert!(!output.status.success() && output.stdout.is_empty(), "{output}");
        assert_says(&output.stderr, facts);
    }
}
