//! `--strict`. Each test runs one function of `clients/strict.c`, which prints the QP at fault.

use urxe_tests::Host;

/// What is reported, with `N` for the QP's number.
fn reports(function: &str) -> Vec<String> {
    let host = Host::alone();
    host.compile("strict", &["-rdynamic", "-libverbs"]);
    let output = host.command("urxe run --strict -- strict").arg(function).succeeds();
    let reports = output.stderr.lines().filter_map(|line| line.split_once("strict: "));
    reports.map(|(_, report)| report.replace(&format!("QP {}", output.stdout), "QP N")).collect()
}

#[test]
fn a_full_cq_overruns_and_fails_its_qps() {
    assert_eq!(
        reports("overrun"),
        ["QP N wr_id 3: its CQ of 2 entries has overrun; poll sooner or enlarge it"]
    );
}

#[test]
fn send_slots_are_freed_only_by_polling_a_later_completion() {
    assert_eq!(reports("slots"), [""; 0]);
}

#[test]
fn a_datagram_too_long_for_its_receive_fails_that() {
    assert_eq!(reports("too_long"), [""; 0]);
}

#[test]
fn the_limits_are_a_cards() {
    assert_eq!(reports("limits"), [""; 0]);
}

#[test]
fn a_queue_of_unsignaled_sends_is_reported() {
    assert_eq!(
        reports("unsignaled"),
        ["QP N wr_id 77: all 16 sends in the queue are unsignaled, so no slot will ever be freed"]
    );
}

#[test]
fn a_send_buffer_changed_before_its_completion_is_reported() {
    assert_eq!(reports("changed"), ["QP N wr_id 77: the send buffer was changed before its completion"]);
}

#[test]
fn a_region_deregistered_in_use_is_reported() {
    let [report] = &reports("deregistered")[..] else { panic!("not one report") };
    assert!(
        report.starts_with("QP N wr_id 77: its region") && report.ends_with("deregistered while in use"),
        "{report}"
    );
}

#[test]
fn what_is_left_at_exit_is_reported() {
    assert_eq!(
        reports("leaked"),
        ["not destroyed at exit: QP N, CQs: 1, memory regions: 1, protection domains: 1"]
    );
}
