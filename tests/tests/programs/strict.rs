//! `--strict`. Each test runs one function of `clients/strict.c`, which prints the QP at fault.

use urxe_tests::Host;

fn host() -> Host {
    let host = Host::alone();
    host.compile("strict", &["-rdynamic", "-libverbs"]);
    host
}

/// Returns the misuse reports, with `N` for the QP's number.
fn reports_on(host: &Host, function: &str) -> Vec<String> {
    let output =
        host.command("prlimit --memlock=1572864 urxe run --strict -- strict").arg(function).succeeds();
    let reports = output.stderr.lines().filter_map(|line| line.split_once("strict: "));
    reports.map(|(_, report)| report.replace(&format!("QP {}", output.stdout), "QP N")).collect()
}

fn reports(function: &str) -> Vec<String> {
    reports_on(&host(), function)
}

/// Asserts that each function gets one report with the given words, or no report for `None`.
#[track_caller]
fn assert_reports(cases: &[(&str, Option<&str>)]) {
    let host = host();
    for &(function, words) in cases {
        match (&reports_on(&host, function)[..], words) {
            ([], None) => {}
            ([report], Some(words)) if report.contains(words) => {}
            (reports, _) => panic!("{function}: {reports:?}"),
        }
    }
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

#[test]
fn registering_past_the_memlock_limit_is_reported() {
    assert_reports(&[
        ("pinned_twice", Some("2113536 bytes are registered, and RLIMIT_MEMLOCK is 1572864")),
        ("pinned_once", None),
    ]);
}

#[test]
fn a_region_used_after_its_pages_have_gone_is_reported() {
    let replaced = Some("used after its pages were replaced");
    assert_reports(&[
        ("unmapped", Some("used after its pages were unmapped")),
        ("remapped", replaced),
        ("remapped_and_registered", replaced),
        ("discarded", replaced),
        ("freed_and_allocated_again", replaced),
        ("not_discarded", None),
        ("remapped_elsewhere", None),
        ("overlapped", None),
        ("locked_and_unlocked", None),
        ("forked", None),
    ]);
}

#[test]
fn more_reads_in_flight_than_the_responder_allows_are_reported() {
    assert_reports(&[
        (
            "three_reads",
            Some("QP N: its peer has 3 READs and atomics in flight, and its max_dest_rd_atomic is 2"),
        ),
        ("two_reads", None),
        ("fenced_reads", None),
    ]);
}

#[test]
fn what_a_card_would_drop_clamp_or_discard_is_reported() {
    assert_reports(&[
        ("over_the_mtu", Some("QP N drops a datagram of 4097 bytes")),
        ("of_the_mtu", None),
        ("clamped", Some("retry_cnt of QP N is 8, and the most is 7")),
        ("polled_after_destroy", Some("QP N wr_id 77: the completion was polled after the QP was destroyed")),
    ]);
}

#[test]
fn a_clean_librdmacm_program_gets_no_report() {
    let host = Host::alone();
    let line =
        |side| format!("urxe run --log info --fail-on misuse,no-traffic -- rping {side} -a 127.0.0.1 -C 3");
    let mut server = host.command(&line("-s")).spawn();
    server.wait_for("listening on");
    host.command(&line("-c")).succeeds();
    server.succeeds();
}

#[test]
fn only_the_programs_own_writes_to_a_buffer_are_reported() {
    assert_reports(&[
        ("forwarded_with_a_fence", None),
        ("forwarded_without_a_fence", Some("QP N wr_id 77: it sends a buffer that the READ")),
        ("changed_by_the_peer", None),
        ("receive_changed", Some("QP N wr_id 0: the receive buffer was written to while it was posted")),
    ]);
}

#[test]
fn a_buffer_in_two_receives_is_reported_unless_it_is_a_sink() {
    assert_reports(&[
        ("posted_twice", Some("QP N wr_id 1: its buffer is posted already, for the receive with wr_id 0")),
        ("posted_twice_with_one_wr_id", Some("QP N wr_id 0: its buffer is posted already")),
        ("posted_as_a_sink", None),
        ("posted_with_a_shared_header", None),
    ]);
}

#[test]
fn pages_that_the_program_has_locked_stay_locked() {
    assert_eq!(reports("locked_by_the_program"), [""; 0]);
}
