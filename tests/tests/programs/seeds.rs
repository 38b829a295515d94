//! What a run's processes share: the seed and its streams, `--runs`, the UDP port and the settings.

use std::collections::BTreeSet;
use std::fs;

use serde_json::Value;
use urxe_tests::{Host, Signal};

use crate::stat::{assert_says, devices};
use crate::verdict::host;

#[test]
fn each_process_has_a_stream_of_its_own_that_the_seed_repeats() {
    let host = host();
    let drops = |options: &str| {
        let line = format!("urxe run --fault loss=50% --log rxe_core::fault=debug {options} -- sh -c");
        let script = "for i in 1 2 3 4 5; do verdict with_datagrams; echo next >&2; done";
        let log = host.command(&line).arg(script).env("TMPDIR", host.home()).succeeds().stderr;
        let of_process = |log: &str| {
            Vec::from_iter(log.lines().filter_map(|line| Some(line.split_once("injected: ")?.1.to_owned())))
        };
        Vec::from_iter(log.split_terminator("next\n").take(5).map(of_process))
    };
    let first = drops("--seed 1");
    assert!(BTreeSet::from_iter(&first).len() > 2, "{first:?}");
    assert_eq!(drops("--seed 1 --summary"), first);
    assert_ne!(drops("--seed 2"), first);
}

#[test]
fn runs_stop_at_the_first_failure_and_print_what_repeats_it() {
    let host = Host::alone();
    let script = "echo $URXE_SEED $URXE_WORST_CASE; grep ^SigBlk /proc/self/status >>masks; [ $URXE_SEED != 12 ] || exit 7";
    let output = host.command("urxe run --runs 5 --worst-case --seed=10 -- sh -c").arg(script).output();
    assert_eq!((output.status.code(), &*output.stdout), (Some(7), "10 1\n11 1\n12 1\n"), "{output}");
    assert_says(&output.stderr, &["doing the worst; repeat with --seed 11", "run 3 of 5 failed"]);

    let repeated = host.command("sh -c").arg(output.stderr.lines().last().unwrap()).output();
    assert_eq!((repeated.status.code(), &*repeated.stdout), (Some(7), "12 1\n"), "{repeated}");
    let masks = fs::read_to_string(host.home().join("masks")).unwrap();
    assert_eq!(BTreeSet::from_iter(masks.lines()).len(), 1, "{masks}");

    let passed = host.command("urxe run --runs 2 --seed 5 --fault loss=1% --report - true").succeeds();
    let reports = serde_json::Deserializer::from_str(&passed.stdout).into_iter::<Value>();
    assert_eq!(Vec::from_iter(reports.map(|report| report.unwrap()["seed"].clone())), [5, 6]);
    assert_says(&passed.stderr, &["all 2 runs passed"]);
}

#[test]
fn a_signal_ends_the_runs_though_the_program_exits_with_0() {
    let host = Host::alone();
    let script = "trap 'exit 0' TERM; echo ready; while :; do sleep 0.01; done";
    let mut runs = host.command("urxe run --runs 3 -- sh -c").arg(script).spawn();
    runs.wait_for("ready");
    runs.signal(Signal::TERM);
    let output = runs.output();
    assert_eq!((output.status.code(), &*output.stdout), (Some(1), "ready\n"), "{output}");
}

#[test]
fn an_automatic_port_is_shared_within_a_job_and_not_between_jobs() {
    let host = host();
    let start = |line: &str| {
        let script = "verdict idle | { read ready; verdict idle; }";
        let mut job = host.command(line).args(["sh", "-c", script]).spawn();
        job.wait_for("ready");
        job
    };
    let _jobs = [start("urxe run --udp-port Auto --"), start("env URXE_UDP_PORT=auto urxe run --")];
    let mut ports = Vec::from_iter(devices(&host).iter().map(|device| device["udp_port"].as_u64().unwrap()));
    ports.sort();
    let [a, b, c, d] = ports[..] else { panic!("{ports:?}") };
    assert!(a == b && b != c && c == d && !ports.contains(&4791), "{ports:?}");
}

#[test]
fn an_unknown_variable_is_named_once_whoever_sets_it() {
    let host = host();
    let line = "env URXE_FAULTS=loss=1% urxe run -- env URXE_STRCT=1 verdict leaking";
    let said = host.command(line).succeeds().stderr;
    let [by_command, by_library] = said.lines().collect::<Vec<_>>()[..] else { panic!("{said}") };
    assert!(by_command.contains("URXE_FAULTS") && by_command.ends_with("URXE_FAULT"), "{said}");
    assert!(by_library.contains("URXE_STRCT") && by_library.ends_with("URXE_STRICT"), "{said}");
}
