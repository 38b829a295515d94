//! `urxe bench`. These tests look at what is reported, and never at how fast anything was.

use std::fs;

use serde_json::Value;
use urxe_tests::{Host, Link, Output};

fn bench(host: &Host, arguments: &str) -> urxe_tests::Program {
    host.command(&format!("urxe bench {arguments} --rounds 1 --seconds 1 --json report.json"))
}

fn report(host: &Host) -> Value {
    serde_json::from_slice(&fs::read(host.home().join("report.json")).unwrap()).unwrap()
}

/// Returns the names of the cases that have a figure.
fn measured(report: &Value) -> Vec<String> {
    let results = report["results"].as_array().unwrap().iter();
    let results =
        results.filter(|result| result["median"]["messages_per_s"].as_f64().is_some_and(|rate| rate > 0.0));
    results.map(|result| format!("{}/{}", result["row"], result["on"]).replace('"', "")).collect()
}

#[test]
fn a_row_brings_what_it_is_compared_with_between_two_hosts() {
    let (far, near) = Link::default().hosts();
    let mut server = far.command("urxe bench --server --netdev eth0").spawn();
    server.wait_for("unauthenticated");
    let peer = format!("--peer {} --netdev eth0 --html report.html", far.ipv4());
    bench(&near, &format!("read-bw-64K checked-2 --on urxe,bare,tcp,ucx {peer}")).succeeds();

    let report = report(&near);
    let cases = "stream/bare stream/tcp write-bw-64K/ucx read-bw-64K/urxe send-bw-64K/urxe checked-2/urxe";
    assert_eq!(measured(&report).join(" "), cases);
    assert_eq!(report["peer"]["mtu"], 1500);
    let ratio = &report["ratios"][1];
    let rate = |index: usize| report["results"][index]["median"]["messages_per_s"].as_f64().unwrap();
    assert!((ratio["value"].as_f64().unwrap() / (rate(3) / rate(1)) - 1.0).abs() < 1e-9, "{ratio}");
    assert_eq!(ratio["target"]["at_least"], 1.0);
    assert!(fs::read_to_string(near.home().join("report.html")).unwrap().contains("<svg"));
}

#[test]
fn the_rows_that_perftest_cannot_do_are_measured_beside_their_baselines() {
    let host = Host::alone();
    bench(&host, "idle-100 cq-16 threads-2 --on urxe").succeeds();
    let rows = ["idle-0", "idle-100", "cq-16", "cq-4096", "threads-1", "threads-2"];
    assert_eq!(measured(&report(&host)), rows.map(|row| format!("{row}/urxe")));
}

/// Runs on loopback, but libfabric needs the host to have another interface too.
#[test]
fn each_program_runs_on_urxe_and_on_its_own_tcp_transport() {
    let (host, _other) = Link::default().hosts();
    let rows =
        ["ucx-lat-8", "fabric-lat-64", "qperf-lat-2", "iscsi-read-4K", "epoll-write-1", "epoll-send-3"];
    bench(&host, &format!("{} --on urxe,tcp", rows.join(" "))).succeeds();
    let cases = rows.map(|row| [format!("{row}/urxe"), format!("{row}/tcp")]);
    assert_eq!(measured(&report(&host)), cases.concat());
}

#[test]
fn a_baseline_runs_a_row_under_its_own_library_and_with_the_rows_faults() {
    let host = Host::alone();
    let script = r#"#!/bin/sh\necho "$1 $URXE_FAULT" >> calls; exec urxe "$@"\n"#;
    host.configure(&format!("printf '{script}' > old; chmod 755 old"));
    bench(&host, "write-bw-4K-delay --on urxe --baseline ./old").succeeds();

    let report = report(&host);
    assert_eq!(measured(&report), ["write-bw-4K-delay/urxe", "write-bw-4K-delay/baseline"]);
    assert_eq!(report["ratios"][0]["against"]["on"], "baseline");
    let calls = fs::read_to_string(host.home().join("calls")).unwrap();
    assert_eq!(calls, "--version \nrun delay=1ms\nrun delay=1ms\n");
}

fn mbit_per_s(result: &Value) -> f64 {
    result["median"]["messages_per_s"].as_f64().unwrap() * result["message_bytes"].as_f64().unwrap() * 8e-6
}

/// A busy machine makes a link slower, and never faster.
#[test]
fn nothing_beats_the_rate_or_the_delay_of_an_emulated_link() {
    let host = Host::alone();
    bench(&host, "incast-2 loaded-2 --link rate=40M,rtt=2ms/12ms,queue=64K --plot plot.svg").succeeds();
    let reports = report(&host);
    for (report, round_trip_us) in [(&reports[0], 2e3), (&reports[1], 12e3)] {
        assert_eq!(measured(report), ["incast-2/urxe", "incast-2/tcp", "loaded-2/urxe", "loaded-2/tcp"]);
        let (incast, loaded) = report["results"].as_array().unwrap().split_at(2);
        // What was under way when the counting began may arrive within it.
        assert!(incast.iter().all(|result| mbit_per_s(result) < 2.0 * 40.0), "{incast:?}");
        assert!(
            loaded.iter().all(|result| result["median"]["p50_us"].as_f64() > Some(round_trip_us)),
            "{loaded:?}"
        );
    }
    assert!(fs::read_to_string(host.home().join("plot.svg")).unwrap().contains("incast-2 on tcp"));
}

#[test]
fn a_lossy_link_counts_resends_and_a_rival_gets_its_own_figure() {
    let host = Host::alone();
    bench(&host, "read-bw-16K-rival --link slow,loss=3%").succeeds();
    let report = &report(&host)[0];
    let sample = &report["results"][0]["median"];
    assert!(sample["resent_per_lost"].as_f64() > Some(0.0), "{sample}");
    let (own, rival) = (mbit_per_s(&report["results"][0]), 8e3 * sample["rival_gb_per_s"].as_f64().unwrap());
    assert!((report["ratios"][0]["value"].as_f64().unwrap() - own / (own + rival)).abs() < 1e-9, "{report}");
}

#[test]
fn both_hosts_of_an_emulated_link_have_cubic_and_the_links_socket_buffers() {
    let host = Host::alone();
    let script = r#"#!/usr/bin/python3
import sys
from socket import *
probe = socket(AF_INET, SOCK_DGRAM)
for option in SO_RCVBUF, SO_SNDBUF:
    probe.setsockopt(SOL_SOCKET, option, 1 << 24)
    print(probe.getsockopt(SOL_SOCKET, option), file=open("seen", "a"))
port = int(sys.argv[sys.argv.index("--port") + 1])
tcp = create_server(("", port)).accept()[0] if "--server" in sys.argv else create_connection((sys.argv[2], port))
print(tcp.getsockopt(IPPROTO_TCP, TCP_CONGESTION, 5).decode(), file=open("seen", "a"))
print('{"end": {"sum_received": {"bits_per_second": 1}}}')
"#;
    fs::write(host.home().join("script"), script).unwrap();
    host.configure("install script iperf3");
    bench(&host, "stream --link slow,buffers=100000").succeeds();
    let seen = fs::read_to_string(host.home().join("seen")).unwrap();
    assert_eq!(seen, "100000\n".repeat(4) + &"cubic\n".repeat(2));
}

#[test]
fn a_missing_peer_is_named_and_has_no_figure() {
    let host = Host::alone();
    let only_urxe = format!("env PATH={}", host.home().display());
    let output = host
        .command(&format!("{only_urxe} urxe bench stream --rounds 1 --seconds 1 --json report.json"))
        .succeeds();
    assert!(output.stdout.contains("iperf3 is missing (apt install iperf3)"), "{output}");
    assert_eq!(measured(&report(&host)), ["stream/bare"]);
}

#[test]
fn a_run_that_fails_is_reported_with_its_cause_and_fails_the_command() {
    let host = Host::alone();
    host.configure("printf '#!/bin/sh\necho out of order >&2; exit 3\n' > iperf3; chmod 755 iperf3");
    let output = bench(&host, "stream --on tcp").output();
    assert!(!output.status.success() && output.stdout.contains("out of order"), "{output}");
    assert_eq!(measured(&report(&host)), [""; 0]);
}

#[test]
fn bad_input_is_refused_in_one_line_before_anything_runs() {
    let host = Host::alone();
    for (arguments, cause) in [
        ("write-bw-16M", "2 to 8M"),
        ("--link moon", "office, cloud"),
        ("--link office,cloud --plot plot.svg", "one rate"),
        ("--vm --link slow --link slow,mtu=9000", "same mtu"),
        ("--netdev nope0", "no interface \"nope0\""),
        ("--json absent/report.json", "cannot write"),
        ("--peer 127.0.0.1 --netdev lo", "urxe bench --server"),
        ("cq-16 --on tcp", "nothing to run"),
        ("cq-16 --on baseline", "give --baseline"),
        ("--baseline /bin/true", "not a urxe executable"),
    ] {
        let Output { status, stderr, .. } = host.command(&format!("urxe bench {arguments}")).output();
        assert!(
            !status.success() && stderr.contains(cause) && stderr.lines().count() == 1,
            "{arguments}: {stderr}"
        );
    }
}
