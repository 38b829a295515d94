//! The flight recorder: the places of misuse and of hangs, `urxe trace` and `--trace`.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};
use urxe_tests::{Host, Output, Process};

use crate::stat::assert_says;

const SOURCE: &str = include_str!("../clients/tracing.c");

fn built_with(flags: &[&str]) -> Host {
    let host = Host::alone();
    host.compile("tracing", &[flags, &["-rdynamic", "-libverbs", "-lrdmacm"]].concat());
    host
}

fn line_of(mark: &str) -> usize {
    SOURCE.lines().position(|line| line.ends_with(&format!("/* @{mark} */"))).expect(mark) + 1
}

fn place_of(mark: &str) -> String {
    format!("tracing.c:{})", line_of(mark))
}

fn run(host: &Host, line: &str) -> (Output, Value) {
    let output = host.command(&format!("urxe run --report - {line}")).output();
    let report = serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output}"));
    (output, report)
}

#[test]
fn misuse_gets_its_lines_and_its_story_however_the_program_is_built() {
    for flags in [&["-O0"][..], &["-O2"], &["-O2", "-fno-omit-frame-pointer", "-no-pie"]] {
        let host = built_with(flags);
        let (output, report) = run(&host, "--strict tracing changing_buffers");
        let [first, second] = &report["misuse_places"].as_array().unwrap()[..] else { panic!("{output}") };
        let facts = |place: &Value| {
            json!([place["count"], place["posted_in"][0]["function"], place["posted_in"][0]["line"]])
        };
        assert_eq!(facts(first), json!([12, "changing_buffers", line_of("first post")]), "{output}");
        assert_eq!(facts(second), json!([1, "changing_buffers", line_of("second post")]), "{output}");
        assert_eq!(first["found_in"][0]["line"], line_of("first poll"));
        assert_eq!(report["misuse"]["buffer_changed"]["count"], 13);
        let story = ["posted RDMA WRITE of 64 B, signaled", "sent WRITE", "got ACK", "send completed"];
        assert_says(&output.stderr, &[&story[..], &["12 times: QP", &place_of("first post")]].concat());

        let (output, report) = run(&host, "--strict tracing changing_a_buffer_with_the_extended_verbs");
        let lines = ["posted_in", "found_in"].map(|frames| &report["misuse_places"][0][frames][0]["line"]);
        assert_eq!(lines, ["extended post", "extended poll"].map(line_of), "{output}");
    }
}

#[test]
fn reports_are_folded_across_processes_and_need_no_debug_information() {
    let host = built_with(&["-g0"]);
    let script = "tracing changing_buffers; tracing changing_buffers";
    let said = host.command("urxe run --fail-on misuse sh -c").arg(script).output().stderr;
    assert_says(&said, &["in tracing (2 processes), 24 times", "in changing_buffers (tracing+0x"]);
}

#[test]
fn strict_mode_alone_folds_its_log_and_gives_offsets_on_a_small_stack() {
    let host = built_with(&["-O2"]);
    let said = host.command("urxe run --strict tracing changing_buffers_on_a_small_stack").succeeds().stderr;
    let reports: Vec<_> = said.lines().filter(|line| line.contains("strict: ")).collect();
    assert!(reports.len() == 3 && reports[1].ends_with("(10 times from this place)"), "{said}");
    let offset = said.split_once("found in tracing+").unwrap().1.split([',', '\n']).next().unwrap();
    let places = host.command("addr2line -i -e tracing").arg(offset).succeeds().stdout;
    assert_says(&places, &[&format!("tracing.c:{}", line_of("first poll"))]);
}

#[test]
fn a_wait_that_nothing_can_satisfy_is_ended_with_its_cause_and_its_line() {
    let host = built_with(&[]);
    for (program, mark, cause) in [
        ("tracing waiting_for_discarded_work", "discarded", "4242: it was discarded as its QP was destroyed"),
        ("tracing waiting_for_unsignaled_work", "unsignaled", "5: it has succeeded, and has no completion"),
        ("--strict tracing waiting_on_an_overrun_cq", "overrun", "2: its completion is lost"),
        (
            "tracing waiting_for_a_refused_post",
            "refused",
            "8: it has no completion, as the device never took it",
        ),
        ("tracing arming_too_late", "late", "armed only after that"),
        ("tracing arming_only_once", "once", "has not been armed again"),
        ("tracing destroying_a_cq_too_soon", "cq unacknowledged", "events are acknowledged"),
        ("tracing destroying_an_id_too_soon", "id unacknowledged", "events are acknowledged"),
        ("--history 64 tracing sending_to_no_receive", "no receive", "6: the peer has no receive posted"),
    ] {
        let (output, report) = run(&host, &format!("--hang-timeout 300ms {program}"));
        assert_eq!(output.status.code(), Some(124), "{output}");
        let has_cause = |explanation: &&Value| explanation["text"].as_str().unwrap().contains(cause);
        let explanation = report["hang"].as_array().unwrap().iter().find(has_cause);
        assert_eq!(explanation.map(|it| &it["call"][0]["line"]), Some(&json!(line_of(mark))), "{output}");
        assert_says(&output.stderr, &[cause, &place_of(mark)]);
    }
    host.command("urxe run --hang-timeout 300ms tracing resting_with_an_armed_cq").succeeds();
}

/// A program that has paused so that the test can inspect it.
struct Patient {
    host: Host,
    program: Process,
    qpn: String,
}

impl Patient {
    fn start(options: &str, function: &str, stop: &str) -> Self {
        let host = built_with(&[]);
        let mut program = host.command(&format!("urxe run {options} -- tracing {function}")).spawn();
        program.wait_for(&format!("{stop} 0x"));
        let qpn = program.stdout().split_whitespace().nth(1).unwrap().into();
        Self { host, program, qpn }
    }

    fn go_on_to(&mut self, stop: &str) {
        self.program.tell("");
        self.program.wait_for(&format!("{stop} 0x"));
    }

    fn trace(&self, options: &str) -> Output {
        self.host.command(&format!("urxe trace {} {options}", self.program.pid())).output()
    }

    /// Waits until `urxe trace` shows `fact` for a request.
    fn wait_for(&mut self, wr_id: u64, fact: &str) {
        let line = format!("urxe trace {} --wr-id {wr_id}", self.program.pid());
        self.program.wait_until(|| self.host.command(&line).succeeds().stdout.contains(fact));
    }

    fn of_qp(&self, options: &str) -> String {
        self.trace(&format!("--qp {} {options}", self.qpn)).stdout
    }
}

#[track_caller]
fn assert_in_order(text: &str, facts: &[&str]) {
    facts.iter().fold(text, |rest, fact| match rest.split_once(fact) {
        Some((_, rest)) => rest,
        None => panic!("{fact:?} is not where it belongs in\n{text}"),
    });
}

#[test]
fn a_burst_on_a_full_cq_is_seen_to_wait_and_then_to_be_polled() {
    let mut patient = Patient::start("--history 1000", "a_burst_on_a_full_cq_that_is_being_resized", "full");
    let story = [
        "posted receive",
        &place_of("burst"),
        "receive completed, 64 B",
        "its CQ is full",
        "resized CQ 2 to 3",
    ];
    assert_in_order(&patient.of_qp("--wr-id 5"), &[&["CQ 2 was full"][..], &story].concat());
    assert_in_order(
        &patient.of_qp(""),
        &["What is missing", "wr_id 0 (and 1 more like it)", "wr_id 2 (and 3 more"],
    );
    patient.go_on_to("drained");
    assert_in_order(
        &patient.of_qp("--wr-id 0x5"),
        &[&["has polled"][..], &story, &["polled from CQ 2"]].concat(),
    );
    assert_says(&patient.of_qp(""), &["No completion is missing"]);
}

#[test]
fn a_scsi_initiators_buffer_is_found_in_the_cq_that_it_polled_too_early() {
    let patient =
        Patient::start("--strict", "a_scsi_initiator_that_polls_only_when_out_of_buffers", "replied");
    assert_in_order(
        &patient.of_qp("--wr-id 3"),
        &["lies in CQ 3, which the program has not polled", &place_of("only poll")],
    );
    assert_in_order(&patient.of_qp("--all"), &["wr_id 3: send completed", "wr_id 2: receive completed"]);
}

#[test]
fn a_targets_srq_buffers_are_accounted_for_after_it_has_freed_its_qp() {
    let patient = Patient::start("--strict", "a_target_that_frees_its_qp_on_last_wqe_reached", "freed");
    let story = [
        "lies in CQ 2",
        "to SRQ 1",
        &place_of("srq"),
        "receive completed",
        "QP_LAST_WQE_REACHED",
        "QP destroyed",
    ];
    assert_in_order(&patient.of_qp("--wr-id 1"), &story);
    assert_says(&patient.trace("--wr-id 2").stdout, &["SRQ wr_id 2: no message has completed this receive"]);
}

#[test]
fn an_ip_senders_full_queue_is_traced_to_completions_that_it_has_not_polled() {
    let mut patient = Patient::start("--history 1000", "an_ip_sender_that_signals_one_in_four", "refused");
    patient.wait_for(15, "was full");
    assert_says(&patient.of_qp("--wr-id 2"), &["lacks IBV_SEND_SIGNALED", "sent SEND"]);
    let missing =
        ["What is missing", "wr_id 3: it has succeeded, and its completion lies in CQ 1", "wr_id 7 (and "];
    assert_in_order(
        &patient.of_qp(""),
        &[&missing[..], &["CQ 1 was full", "the send queue is full"]].concat(),
    );
}

#[test]
fn each_request_of_a_cut_nfs_chain_is_seen_to_complete_once() {
    let mut patient = Patient::start("--history 1000", "an_nfs_chain_that_is_cut", "posted");
    patient.wait_for(3, "it waits behind wr_id 2: the peer has no receive posted");
    patient.go_on_to("cut");
    assert_in_order(
        &patient.of_qp("--wr-id 3"),
        &["failed with IBV_WC_WR_FLUSH_ERR", "QP moved to ERR", &place_of("cut")],
    );
    let all = patient.of_qp("--all");
    assert_eq!(
        [1, 2, 3].map(|id| all.matches(&format!("wr_id {id}: send completed")).count()),
        [1; 3],
        "{all}"
    );
}

#[test]
fn a_trace_that_cannot_be_given_says_why() {
    let refused = |output: Output, facts: &[&str]| {
        assert!(!output.status.success() && output.stdout.is_empty(), "{output}");
        assert_says(&output.stderr, facts);
    };
    let off = Patient::start("", "an_nfs_chain_that_is_cut", "posted");
    refused(off.trace(""), &["keeps no history", "--history"]);
    refused(off.trace("--qp 0x1000000"), &["0x069694"]);
    refused(off.trace("--wr-id seven"), &["seven", "4242"]);
    refused(off.host.command("urxe trace 4194999").output(), &["no device open"]);
    refused(off.host.command("urxe run --history lots echo ran").output(), &["\"lots\"", "from 0"]);
    refused(off.host.command("urxe run --history 0 --trace t.json echo ran").output(), &["--history is 0"]);
    refused(off.host.command("urxe run --trace missing/t.json echo ran").output(), &["missing/t.json"]);

    let short =
        Patient::start("--history 2", "a_scsi_initiator_that_polls_only_when_out_of_buffers", "replied");
    refused(short.trace("--wr-id 1"), &["no request with wr_id 1", "forgotten"]);
    refused(short.trace("--qp 5"), &["no event of QP 0x000005"]);
}

#[test]
fn a_timeline_has_every_process_however_it_ends_and_names_stay_text() {
    let (host, name) = (crate::verdict::host(), "a\"}\\\n<b>");
    host.command("install verdict").arg(name).succeeds();
    host.command("urxe run --trace t.json --fault drop=send:2").args([name, "in_children"]).succeeds();
    let trace: Value = serde_json::from_slice(&fs::read(host.home().join("t.json")).unwrap()).unwrap();
    let of_phase = |phase: &'static str| {
        trace["traceEvents"].as_array().unwrap().iter().filter(move |it| it["ph"] == phase)
    };
    let names =
        of_phase("M").filter(|event| event["name"] == "process_name").map(|event| &event["args"]["name"]);
    assert_eq!(Vec::from_iter(names), [name; 3]);

    let ends: BTreeMap<_, _> = of_phase("e").map(|end| (end["id2"].to_string(), end)).collect();
    let mut operations = BTreeMap::<_, u32>::new();
    for begin in of_phase("b") {
        let end = ends[&begin["id2"].to_string()];
        assert!(end["ts"].as_f64() > begin["ts"].as_f64() && end["name"] == begin["name"], "{begin} {end}");
        assert_eq!(begin["args"]["fate"], "polled");
        *operations.entry(begin["name"].as_str().unwrap().rsplit(' ').next().unwrap()).or_default() += 1;
    }
    assert_eq!(operations, [("READ", 1), ("SEND", 6), ("WRITE", 2), ("receive", 6)].into());

    let named =
        |start: &'static str| of_phase("i").filter(move |it| it["name"].as_str().unwrap().starts_with(start));
    assert_eq!(named("a fault dropped SEND").count(), 2);
    let places = named("posted SEND").filter_map(|event| event["args"]["in"].as_str());
    assert_eq!(places.filter(|place| place.starts_with("post (") && place.contains("fixture.h:")).count(), 6);
}

#[test]
fn the_library_stays_a_good_guest_while_it_records() {
    let host = Host::alone();
    for (client, rules) in [
        (
            "guest",
            &[
                "every_call_works_on_a_stack_of_32_kib",
                "a_polling_thread_may_be_cancelled_at_any_instruction",
                "only_a_wait_for_an_event_is_a_cancellation_point",
                "a_signal_handler_may_exit_whatever_it_interrupts",
            ][..],
        ),
        (
            "events",
            &["a_waiting_thread_can_be_cancelled", "destroying_a_cq_waits_for_its_events_to_be_acknowledged"],
        ),
        ("posting", &["posting_and_polling_do_not_allocate"]),
        ("processes", &["a_child_of_a_busy_parent_queries_cleans_up_and_opens_afresh"]),
    ] {
        host.compile(client, &["-rdynamic", "-libverbs", "-lrdmacm"]);
        rules.iter().for_each(|rule| drop(host.urxe(client).arg(rule).env("URXE_HISTORY", "256").succeeds()));
    }
}
