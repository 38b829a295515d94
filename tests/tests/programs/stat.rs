//! `urxe stat`, `urxe top` and the log explain a program that has gone wrong.

use std::fs;

use serde_json::{Value, json};
use urxe::verbs::{QpCapacity, QpInit, QpType};
use urxe_tests::{Host, Process, Signal};

pub fn host() -> Host {
    let host = Host::alone();
    host.compile("stuck", &["-rdynamic", "-libverbs"]);
    host
}

/// Starts a function of `stuck.c`, and returns the process and the numbers of its two QPs.
pub fn stuck(host: &Host, how: &str) -> (Process, u32, u32) {
    let mut program = host.urxe("stuck").arg(how).spawn();
    program.wait_for("ready");
    let numbers: Vec<_> = program.stdout().split(' ').map_while(|word| word.parse().ok()).collect();
    (program, numbers[0], numbers[1])
}

pub fn devices(host: &Host) -> Vec<Value> {
    let json: Value = serde_json::from_str(&host.command("urxe stat --json").succeeds().stdout).unwrap();
    json["devices"].as_array().unwrap().clone()
}

fn qp(device: &Value, qpn: u32) -> &Value {
    device["qps"].as_array().unwrap().iter().find(|qp| qp["qpn"] == qpn).unwrap()
}

/// Waits until `qpn` has had an RNR NAK, and returns the report of the only device.
fn once_refused(host: &Host, program: &mut Process, qpn: u32) -> Value {
    let mut device = Value::Null;
    program.wait_until(|| {
        device = devices(host).remove(0);
        qp(&device, qpn)["stalls"].as_array().unwrap().contains(&json!("peer_not_ready"))
    });
    device
}

#[track_caller]
pub fn assert_says(text: &str, facts: &[&str]) {
    facts.iter().for_each(|fact| assert!(text.contains(fact), "{fact:?} is not in\n{text}"));
}

#[test]
fn a_full_cq_is_shown_with_its_entries_and_who_waits() {
    let host = host();
    let (mut program, a, b) = stuck(&host, "on_a_full_cq");
    let device = once_refused(&host, &mut program, a);
    assert_eq!((&device["pid"], &device["program"]), (&json!(program.pid()), &json!("stuck")));
    assert_eq!((&device["name"], &device["counters"]["cq_stalls"]), (&json!("rxe0"), &json!(4)));

    let (sender, cq) = (qp(&device, a), &device["cqs"][0]);
    assert_eq!(sender["peer"], json!({ "address": "127.0.0.1", "qpn": b }));
    assert_eq!((&sender["state"], &sender["send_cq"]), (&json!("RTS"), &cq["id"]));
    assert_eq!(
        ["sq_psn", "unacked_psn", "oldest_wr_id"].map(|name| sender[name].as_u64().unwrap()),
        [7, 6, 106]
    );
    assert_eq!(sender["sq"], json!({ "used": 5, "capacity": 16 }));
    assert_eq!(sender["stalls"], json!(["cq_full", "peer_not_ready"]));
    assert_eq!(qp(&device, b)["stalls"], json!(["no_receive"]));
    for (list, wr_ids) in [("entries", json!([100, 101])), ("waiting", json!([102, 103, 104, 105]))] {
        assert_eq!((&cq[list][0]["qpn"], &cq[list][0]["wr_ids"]), (&json!(a), &wr_ids));
    }
    let waited = |device: &Value| device["cqs"][0]["waiting"][0]["seconds"].as_f64().unwrap();
    program.wait_until(|| waited(&devices(&host)[0]) > waited(&device));

    let holds = format!("holds 2 sends of QP {a:#08x}: wr_id 100 101");
    let facts = ["CQ 1 is full (2/2)", &holds, "room for 4 sends: wr_id 102 103 104 105", "rcvd_rnr_err"];
    assert_says(&host.command("urxe stat").succeeds().stdout, &facts);
}

#[test]
fn a_peer_is_shown_with_its_round_trip_and_windows() {
    let host = host();
    let (mut program, ..) = stuck(&host, "on_a_full_cq");
    let mut peer = Value::Null;
    program.wait_until(|| {
        peer = devices(&host)[0]["peers"][0].clone();
        peer["selective"] == true && peer["send"]["pacing_rate"].is_u64()
    });
    assert_eq!((&peer["address"], &peer["qps"]), (&json!("127.0.0.1"), &json!(2)));
    let numbers = [
        &peer["min_rtt_us"],
        &peer["rtt_us"],
        &peer["send"]["congestion_window"],
        &peer["send"]["flow_window"],
    ];
    assert!(numbers.iter().all(|number| number.as_u64() > Some(0)), "{peer}");
    assert_says(
        &host.command("urxe stat").succeeds().stdout,
        &["MIN_RTT", "127.0.0.1  2    selective", "Mb/s"],
    );
}

#[test]
fn an_empty_srq_is_named_as_the_cause() {
    let host = host();
    let (mut program, a, b) = stuck(&host, "on_an_empty_srq");
    let device = once_refused(&host, &mut program, a);
    assert_eq!(
        device["srqs"],
        json!([{ "id": 1, "used": 0, "capacity": 5, "available": 0, "limit": 0, "cq": null, "pd": 2 }])
    );
    let cause = format!("QP {b:#08x}: a message from the peer waits, as SRQ 1 has no receive");
    assert_says(&host.command("urxe stat").succeeds().stdout, &[&cause]);
}

#[test]
fn a_cq_without_qps_is_a_leak_and_dropped_datagrams_are_pointed_out() {
    let host = host();
    let (mut program, ..) = stuck(&host, "with_a_leaked_cq_and_no_receives");
    let mut text = String::new();
    program.wait_until(|| {
        text = host.command("urxe stat").succeeds().stdout;
        text.contains("CQ 1 looks like a leak")
    });
    let stalls: Vec<_> = text.lines().filter(|line| line.starts_with("  !")).collect();
    assert_eq!(
        stalls,
        ["  ! datagrams or UC messages were dropped, as no receive was posted for them: 1 so far"]
    );
}

#[test]
fn prometheus_parses_the_metrics_and_gets_the_programs_name_back() {
    let host = host();
    let _programs = ["under_a_name_with_quotes", "on_a_full_cq"].map(|how| stuck(&host, how));
    let script = "import subprocess
from prometheus_client.parser import text_string_to_metric_families as parse
text = subprocess.check_output(['urxe', 'stat', '--prometheus']).decode()
samples = [(family.type, sample) for family in parse(text) for sample in family.samples]
print(sorted(s.labels['program'] for _, s in samples if s.name == 'urxe_up'))
print([(kind, s.value) for kind, s in samples if s.name == 'urxe_operation_bytes_total' and s.labels['kind'] == 'send'])";
    let printed = host.command("/usr/bin/python3 -c").arg(script).succeeds().stdout;
    assert_eq!(printed, "['a\"} 1\\n\\\\', 'stuck']\n[('counter', 384.0)]\n");
}

#[test]
fn a_flushed_queue_takes_one_line_of_the_log_and_a_gid_scan_or_a_full_queue_none() {
    let log = host().urxe("stuck with_many_flushes").env("URXE_LOG", "info").succeeds().stderr;
    let lines: Vec<_> = log.lines().collect();
    assert_eq!(lines.len(), 2, "{log}");
    assert_says(lines[0], &["16 receives from 0 on are flushed"]);
    assert_says(lines[1], &["receive 0 is flushed, as later posts will be"]);
}

#[test]
fn ten_thousand_qps_fit_a_screen_and_the_stalled_ones_are_on_it() {
    let host = host();
    let (mut program, a, _) = stuck(&host, "among_ten_thousand_qps");
    assert_eq!(once_refused(&host, &mut program, a)["qps"].as_array().unwrap().len(), 10_000);
    let text = host.command("urxe stat").succeeds().stdout;
    assert_says(&text, &["10000 QPs: 2 RC in RTS, 9998 UD in RESET", &format!("{a:#08x}  RC"), "9980 more"]);
    assert!(text.lines().count() < 45, "{text}");
    let rows =
        host.command("sh -c").arg("urxe stat --all | grep -c ' UD  '; urxe stat --all | head -1").succeeds();
    assert!(rows.stdout.starts_with("9998\n") && rows.stderr.is_empty(), "{rows}");
}

#[test]
fn a_stopped_process_is_reported_however_often_and_hides_no_other() {
    let host = host();
    let programs = [(); 2].map(|()| stuck(&host, "on_an_empty_srq").0);
    let status = |program: &Process| {
        devices(&host).iter().find(|device| device["pid"] == program.pid()).unwrap()["status"].clone()
    };
    programs[0].signal(Signal::STOP);
    // More connections than the stopped device's listen backlog holds.
    host.command("sh -c").arg("for _ in $(seq 40); do urxe stat & done; wait").succeeds();
    assert_eq!([status(&programs[0]), status(&programs[1])], ["stopped", "running"]);
    let alone = host.command("urxe stat").arg(programs[0].pid().to_string()).succeeds().stdout;
    assert!(alone.contains("is stopped") && alone.lines().count() == 2, "{alone}");

    let [mut first, second] = programs;
    first.signal(Signal::CONT);
    drop(second);
    first.wait_until(|| matches!(&devices(&host)[..], [only] if only["status"] == "running"));
}

#[test]
fn a_closed_device_is_gone_though_a_forked_child_lives() {
    let host = host();
    let (program, ..) = stuck(&host, "after_closing_with_a_child_alive");
    assert_eq!(devices(&host), [] as [Value; 0]);
    assert!(!host.command("cat /proc/net/unix").succeeds().stdout.contains("urxe"));
    let asked = host.command("urxe stat").arg(program.pid().to_string()).output();
    assert!(asked.status.code() == Some(1) && asked.stderr.contains("no device open"), "{asked}");
}

#[test]
fn a_programs_name_stays_text_and_an_idle_device_is_never_woken() {
    let host = host();
    let (mut program, ..) = stuck(&host, "under_a_name_with_controls");
    let text = host.command("urxe stat").succeeds().stdout;
    assert!(text.starts_with("a\\u{1b}[2J\\n\\u{9b}\u{fffd} (pid"), "{text}");

    let threads = format!("/proc/{}/task", program.pid());
    let switches = || {
        let files = fs::read_dir(&threads).unwrap().map(|task| task.unwrap().path().join("status"));
        let bytes: Vec<_> = files.flat_map(|file| fs::read(file).unwrap()).collect();
        let text = String::from_utf8_lossy(&bytes);
        text.lines()
            .filter(|line| line.contains("ctxt_switches") || line.starts_with("State"))
            .collect::<String>()
    };
    program.wait_until(|| {
        let before = switches();
        std::thread::sleep(std::time::Duration::from_millis(300));
        before == switches() && !before.contains("running")
    });
}

#[test]
fn a_thread_that_hangs_inside_a_post_does_not_hang_the_answer() {
    let (end, _other) = urxe::pair().unwrap();
    let (context, capacity) = (end.context(), QpCapacity::default());
    let init = QpInit::new(QpType::Ud, &context.create_cq(4321, None, 0).unwrap(), capacity);
    let qp = context.create_pd().unwrap().create_qp(&init).unwrap();
    let is_incomplete = || {
        let mut snapshots = urxe_runtime::observe::stat::reports()
            .unwrap()
            .into_iter()
            .filter_map(|it| Some(it.details?.snapshot));
        snapshots.find(|it| it.cqs.iter().any(|cq| cq.slots.capacity == 4321)).unwrap().incomplete
    };
    let held = qp.lock_send_queue().unwrap();
    assert!(is_incomplete());
    drop(held);
    assert!(!is_incomplete());
}

/// A Python script. `listen UID` poses as a device of that user. `ask` sends a device faults, and prints the
/// length of the answer.
const STRANGER: &str = r#"
import socket, sys
s = socket.socket(socket.AF_UNIX)
if sys.argv[1] == "listen":
    s.bind(f"\0urxe/stat/{sys.argv[2]}/1/rxe0/0"); s.listen(); print("ready")
    c, _ = s.accept()
    try: c.send(b'{"pid": 1, "program": "", "name": "rxe0", "status": "stopped"}')
    except OSError: pass
else:
    s.connect("\0" + next(line for line in open("/proc/net/unix") if "@urxe/stat" in line).split("@")[1].strip())
    try: s.send(b'{"faults": "loss=1%"}'); s.shutdown(socket.SHUT_WR); print(len(s.recv(99)))
    except OSError: print(0)
"#;

/// Only root can switch users. Without root every command runs as the same user, and must be answered.
#[test]
fn another_user_neither_reads_a_device_nor_changes_its_faults_nor_poses_as_one() {
    let host = host();
    let uid = host.command("id -u").succeeds().stdout;
    let is_same_user = uid == host.admin("id -u").succeeds().stdout;
    let stranger = if is_same_user { "" } else { "setpriv --reuid 65533" };
    let (program, ..) = stuck(&host, "on_an_empty_srq");
    let told =
        host.admin(&format!("{stranger} /usr/bin/python3 -uc")).args([STRANGER, "ask"]).succeeds().stdout;
    assert_eq!(told, if is_same_user { "99\n" } else { "0\n" });
    assert_eq!(devices(&host)[0]["faults"].is_null(), !is_same_user);
    let refused = host.admin(&format!("{stranger} urxe fault {} loss=2%", program.pid())).output();
    assert_eq!(refused.stderr.contains("another user's"), !is_same_user, "{refused}");
    host.admin(&format!("urxe fault {} loss=3%", program.pid())).succeeds();
    assert_says(&host.admin("urxe stat").succeeds().stdout, &["faults loss=3%"]);
    drop(program);

    let mut poser = host.admin("/usr/bin/python3 -uc").args([STRANGER, "listen", uid.trim()]).spawn();
    poser.wait_for("ready");
    assert_eq!(devices(&host).len(), usize::from(is_same_user));
    poser.succeeds();
}

#[test]
fn top_gives_the_terminal_back_when_it_is_terminated() {
    let host = host();
    let _program = stuck(&host, "on_a_full_cq");
    let line = "stty rows 40 cols 120; sh -c 'echo $$ >~/pid; exec urxe top -i 3600'; stty -a";
    let mut top = host.command("script -qfec").args([line, "/dev/null"]).spawn();
    top.wait_for("CQ 1 is full");
    host.command("sh -c").arg("kill $(cat ~/pid)").succeeds();
    assert_says(&top.succeeds().stdout, &["\x1b[?1049l", " icanon", " echo "]);
}

#[test]
fn top_shows_rates_and_gives_the_terminal_back() {
    let host = host();
    let _program = stuck(&host, "on_a_full_cq");
    let mut top = host
        .command("script -qfec")
        .args(["stty rows 40 cols 120; urxe top -i 0.1; stty -a", "/dev/null"])
        .spawn();
    top.wait_for("CQ 1 is full");
    top.wait_for("/s)");
    top.tell("q");
    assert_says(&top.succeeds().stdout, &["\x1b[?1049l", " icanon", " echo "]);
    assert_says(&host.command("urxe top").output().stderr, &["needs a terminal", "urxe stat"]);
}

#[test]
fn each_error_has_its_reason_in_the_log() {
    let log = host().urxe("stuck with_errors").env("URXE_LOG", "info").succeeds().stderr;
    for (step, facts) in [
        ("transition", &["cannot go from Rts to Rtr"][..]),
        ("attribute", &["IBV_QP_PKEY_INDEX", "IBV_QP_ACCESS_FLAGS"]),
        ("size", &["entries, not 1073741824"]),
        ("busy", &["ibv_destroy_cq"]),
        ("unmapped", &["0x1000"]),
        ("bounds", &["RemoteAccessError", "does not cover 64 bytes"]),
        ("flush", &["send 55 is flushed"]),
        ("key", &["send 66 fails with LocalProtectionError", "1234"]),
        ("length", &["receive 77 fails with LocalLengthError", "send 78 fails with RemoteInvalidRequest"]),
    ] {
        assert_says(log.split("step: ").find(|part| part.starts_with(step)).unwrap(), facts);
    }
    assert!(log.lines().all(|line| line.starts_with("step: ") || line.starts_with("urxe[")), "{log}");
}
