//! This build beside the last release.

use std::collections::BTreeSet;
use std::{env, fs};

use serde_json::Value;
use urxe_tests::{Host, Link, Process, Program};

use crate::stat::host;

/// Puts the released executable on the host's path, as `released`.
fn with_release(host: Host) -> Host {
    let path = env::var("URXE_TEST_RELEASED").expect("URXE_TEST_RELEASED is the released executable");
    Program::new("install").arg(path).arg(host.home().join("released")).succeeds();
    host
}

fn two_hosts() -> [Host; 2] {
    <[_; 2]>::from(Link::default().hosts()).map(with_release)
}

fn listening(server: Program, host: &Host, port: u16) -> Process {
    let mut server = server.spawn();
    server.wait_until(|| host.listens_on(port));
    server
}

/// The faults of this side's packets show as resends, and those of the other's as duplicates.
#[test]
#[ignore = "scripts/check-released runs it"]
fn nothing_is_sent_twice_on_a_clean_link() {
    let [a, b] = two_hosts();
    let perftest =
        ["send_bw -Q 100", "write_bw -s 8192", "read_bw -s 8192", "atomic_bw", "send_lat", "write_lat"];
    let perftest = perftest.map(|test| (format!("ib_{test} -F -x 1 -n 2000"), 18515));
    // UCX leaves its sends unsignaled.
    let ucx = ("env UCX_TLS=rc_verbs,ud_verbs ucx_perftest -t tag_lat -n 5000".into(), 13337);
    for (line, port) in perftest.into_iter().chain([ucx, ("ibv_rc_pingpong -g 1 -c -e".into(), 18515)]) {
        let [old, new] =
            ["released run", "urxe run --report report.json"].map(|run| format!("{run} -- {line}"));
        for (server, client, reporter) in [(&old, &new, &b), (&new, &old, &a)] {
            let server = listening(a.command(server), &a, port);
            b.command(client).arg(a.ipv4().to_string()).succeeds();
            server.succeeds();
            let report: Value =
                serde_json::from_slice(&fs::read(reporter.home().join("report.json")).unwrap()).unwrap();
            let count = |name: &str| report["counters"][name].as_u64().unwrap();
            assert!(count("rcvd_pkts") > 0, "{client}");
            let faults = ["resent_pkts", "duplicate_request", "out_of_seq_request", "rcvd_seq_err"];
            assert_eq!(faults.map(count), [0; 4], "{client}");
        }
    }
}

fn rping_server(host: &Host, urxe: &str) -> Process {
    let mut server = host.command(&format!("{urxe} run --log urxe::cm=info -- rping -s -V -S 9001")).spawn();
    server.wait_for("listening on");
    server
}

#[test]
#[ignore = "scripts/check-released runs it"]
fn the_two_connect_across_hosts_and_refuse_each_other_on_one() {
    let ([a, b], alone) = (two_hosts(), with_release(Host::alone()));
    for [first, second] in [["released", "urxe"], ["urxe", "released"]] {
        let server = rping_server(&a, first);
        b.command(&format!("{second} run -- rping -c -V -S 9001 -C 50 -a {}", a.ipv4())).succeeds();
        server.succeeds();

        let _holder = rping_server(&alone, first);
        let refused = alone.command(&format!("{second} run -- ibv_devinfo")).output();
        assert!(!refused.status.success() && refused.stderr.contains("--udp-port"), "{refused}");
    }
}

#[test]
#[ignore = "scripts/check-released runs it"]
fn a_released_capture_is_added_to() {
    let host = with_release(Host::alone());
    let capture = |urxe: &str| {
        host.command(&format!("{urxe} demo")).env("URXE_PCAP", host.home().join("x.pcap")).succeeds();
        fs::read(host.home().join("x.pcap")).unwrap()
    };
    let (before, after) = (capture("released"), capture("urxe"));
    assert!(after.len() > before.len() && after.starts_with(&before));
    host.command("capinfos -c x.pcap").succeeds();
}

/// Each key, after those of the objects that it is in.
fn fields(value: &Value, path: &str) -> BTreeSet<String> {
    match value {
        Value::Object(map) => {
            map.iter().flat_map(|(key, value)| fields(value, &format!("{path}.{key}"))).collect()
        }
        Value::Array(items) => items.iter().flat_map(|item| fields(item, path)).collect(),
        _ => [path.to_owned()].into(),
    }
}

#[test]
#[ignore = "scripts/check-released runs it"]
fn every_released_option_and_json_field_is_still_there() {
    let host = with_release(host());
    for command in ["demo", "run", "env", "stat", "top", "doctor", "bench"] {
        let [old, new] = ["released", "urxe"].map(|urxe| {
            let help = host.command(&format!("{urxe} {command} --help")).succeeds().stdout;
            let words = help.split(|it: char| !it.is_alphanumeric() && !"-_".contains(it));
            BTreeSet::from_iter(
                words.filter(|it| it.starts_with("--") || it.starts_with("URXE_")).map(String::from),
            )
        });
        assert!(old.is_subset(&new), "urxe {command} lacks {:?}", &old - &new);
    }

    let [old, new] = ["released", "urxe"].map(|urxe| {
        let mut program = host.command(&format!("{urxe} run -- stuck on_a_full_cq")).spawn();
        program.wait_for("ready");
        let json = host.command(&format!("{urxe} stat --json")).succeeds().stdout;
        fields(&serde_json::from_str(&json).unwrap(), "")
    });
    assert!(old.len() > 40 && old.is_subset(&new), "urxe stat lacks {:?} of {old:?}", &old - &new);
}
