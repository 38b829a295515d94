//! Correct programs pass in the worst case. `bugs.rs` has the incorrect ones.

use std::time::Duration;

use urxe_tests::{Host, Program};

use crate::valgrind::rules;

fn worst(host: &Host, line: &str) -> Program {
    host.urxe(line).env("URXE_WORST_CASE", "1").env("URXE_SEED", "1")
}

/// These tests check promises that the worst case does not keep.
const OF_THE_DEFAULT_DEVICE: [&str; 5] = [
    "the_limits_are_at_least_kernel_rxes_and_hold",
    "posting_and_polling_do_not_allocate",
    // A queue has exactly the size that was asked for.
    "a_query_gives_back_what_was_set",
    "bad_wr_is_the_first_request_not_posted",
    "a_batch_is_posted_whole_or_not_at_all",
];

#[test]
fn the_clients_pass() {
    let host = Host::alone();
    for client in ["events", "memory", "objects", "posting"] {
        host.compile(client, &["-rdynamic", "-libverbs"]);
        for rule in rules(client).iter().filter(|rule| !OF_THE_DEFAULT_DEVICE.contains(&rule.as_str())) {
            worst(&host, client).arg(rule).succeeds();
        }
    }
}

#[test]
fn rping_passes_with_no_report() {
    let host = Host::alone();
    let rping = |side| worst(&host, &format!("rping {side} -V -a 127.0.0.1 -C 20")).env("URXE_LOG", "info");
    let mut server = rping("-s").spawn();
    server.wait_for("listening on");
    for output in [rping("-c").succeeds(), server.succeeds()] {
        assert!(!output.stderr.contains("strict:"), "{output}");
    }
}

#[test]
fn rdma_cores_suite_passes_but_for_its_own_assumptions() {
    // This test assumes that a datagram's completion is in the CQ as soon as the post returns.
    const ASSUMING: [&str; 1] = ["test_cq.CQTest.test_resize_cq"];
    let host = Host::alone();
    host.install("scripts/rdma-core-tests");
    host.install("tests/tests/clients/mended_suite.py");
    let report =
        worst(&host, "mended_suite.py --address 127.0.0.1").limit(Duration::from_secs(400)).output().stdout;
    let names = |outcome| report.lines().filter_map(move |line| line.strip_prefix(outcome)).map(str::trim);
    assert!(names("fail ").all(|name| ASSUMING.contains(&name)) && names("pass ").count() >= 130, "{report}");
}
