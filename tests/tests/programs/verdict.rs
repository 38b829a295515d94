//! `urxe run` with `--summary`, `--report`, `--fail-on` and `--hang-timeout`.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use serde_json::{Value, json};
use urxe_tests::{Host, Output, Signal};

use crate::stat::assert_says;

pub fn host() -> Host {
    let host = Host::alone();
    host.compile("verdict", &["-rdynamic", "-libverbs"]);
    host
}

fn report(host: &Host) -> Value {
    serde_json::from_slice(&fs::read(host.home().join("report.json")).unwrap()).unwrap()
}

fn run(host: &Host, line: &str) -> Output {
    host.command(&format!("urxe run --report report.json {line}")).env("TMPDIR", host.home()).output()
}

#[test]
fn processes_count_however_they_end() {
    let host = host();
    let output = run(&host, "--summary -- verdict in_children");
    let report = report(&host);
    let done = |count: u64| json!({ "count": count, "bytes": 64 * count });
    let operations = json!({ "send": done(6), "receive": done(6), "write": done(2), "read": done(1) });
    assert_eq!(report["operations"], operations, "{output}");
    assert_eq!(["qps", "connections", "traffic_bytes"].map(|name| &report[name]), [6, 6, 9 * 64]);
    assert_eq!((&report["passed"], &report["exit_code"]), (&json!(true), &json!(0)));
    let processes = report["processes"].as_array().unwrap();
    assert_eq!(Vec::from_iter(processes.iter().map(|process| &process["qps"])), [2; 3]);
    assert_says(&output.stderr, &["verdict exited with 0", "3 verdict", "6 send, 384 B", "not looked for"]);
    assert!(output.stdout.is_empty() && output.status.success());
    let left = fs::read_dir(host.home()).unwrap().map(|file| file.unwrap().file_name());
    assert_eq!(left.filter(|name| name.to_string_lossy().starts_with("urxe-run")).count(), 0);
}

#[test]
fn each_check_fails_the_program_that_earns_it_and_no_other() {
    let host = host();
    let clean =
        run(&host, "--fail-on no-traffic=320,misuse --fail-on CQ_Stall,error-completion -- verdict clean");
    assert!(clean.status.success() && clean.stderr.is_empty(), "{clean}");
    assert_eq!((&report(&host)["flushes"], &report(&host)["qps"]), (&json!(5), &json!(10)));

    for (check, program, reason) in [
        ("no-traffic", "true", "no process opened a device"),
        ("no-traffic", "verdict only_connecting", "no message"),
        ("no-traffic=1kB", "verdict clean", "carried 320 B, and 1.0 kB are wanted"),
        ("misuse", "--log off verdict leaking", "not destroyed at exit"),
        ("no-fault", "--fault drop=send:99 verdict clean", "no fault struck"),
        ("cq-stall", "verdict with_a_small_cq", "full CQ (3)"),
        ("error-completion", "verdict with_a_wrong_key", "1 IBV_WC_REM_ACCESS_ERR"),
    ] {
        let (output, name) =
            (run(&host, &format!("--fail-on {check} {program}")), check.split('=').next().unwrap());
        assert_eq!(output.status.code(), Some(1), "{output}");
        assert_says(&output.stderr, &[&format!("urxe: failed on {name}: "), reason]);
        assert_eq!(
            (&report(&host)["passed"], &report(&host)["failures"][0]["check"]),
            (&json!(false), &json!(name))
        );
    }
    assert!(run(&host, "--fail-on no-traffic,cq-stall -- verdict with_a_wrong_key").status.success());
    assert!(run(&host, "--fail-on no-fault --fault drop=send:1 verdict clean").status.success());
}

#[test]
fn faults_are_counted_also_in_a_run_within_the_run() {
    let host = host();
    let inner = "urxe run --summary --fault drop=send:1 -- verdict leaking";
    assert_says(&run(&host, &format!("--fail-on no-traffic -- {inner}")).stderr, &["1 dropped"]);
    let report = report(&host);
    assert_eq!((&report["faults"]["dropped"], &report["passed"]), (&json!(1), &json!(true)));
}

#[test]
fn a_qp_fails_only_if_its_peer_is_the_one_named() {
    let host = host();
    for (peer, failed) in [("127.0.0.1", 1), ("127.0.0.9", 0)] {
        run(&host, &format!("--fault peer={peer},fail-qp=1:0 verdict leaking"));
        assert_eq!(report(&host)["faults"]["failed_qps"], failed);
        assert_eq!(report(&host)["error_completions"]["LOC_QP_OP_ERR"].as_u64().unwrap_or(0), failed);
    }
}

#[test]
fn the_programs_status_and_signals_pass_through() {
    let host = Host::alone();
    let shell = |script| host.command("urxe run --fail-on no-traffic -- sh -c").arg(script).spawn();
    assert_eq!(shell("exit 7").output().status.code(), Some(7));
    assert_eq!(shell("kill -SEGV $$").output().status.signal(), Some(libc::SIGSEGV));
    assert_eq!(host.command("urxe run --summary -- no-such-program").output().status.code(), Some(127));

    let lost = host.command("urxe run --summary sh -c").arg("rm -r $URXE_JOURNAL; exit 7").output();
    assert!(lost.status.code() == Some(7) && lost.stderr.contains("no verdict"), "{lost}");

    let mut program = shell("trap 'echo got it' USR1; echo ready; while :; do read line; done");
    program.wait_for("ready");
    // A shell's job control sees only urxe, which must stop with the program.
    let stat = format!("/proc/{}/stat", program.pid());
    program.signal(Signal::TSTP);
    program.wait_until(|| fs::read_to_string(&stat).unwrap().contains(") T "));
    program.signal(Signal::CONT);
    program.signal(Signal::USR1);
    program.wait_for("got it");
    program.signal(Signal::TERM);
    assert_eq!(program.output().status.signal(), Some(libc::SIGTERM));

    let masks = |options| {
        let line = format!(
            "env --ignore-signal=CHLD,HUP --block-signal=USR2 urxe run {options} grep ^Sig[BI] /proc/self/status"
        );
        host.command(&line).succeeds().stdout
    };
    assert_eq!(masks("--summary"), masks(""));
}

#[test]
fn the_program_keeps_the_terminal_and_gets_one_interrupt() {
    let host = Host::alone();
    let program = "import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGUSR1])
print('in front', os.tcgetpgrp(0) == os.getpgrp(), flush=True)
print('from', signal.sigwaitinfo([signal.SIGINT]).si_pid, flush=True)
os.system('kill -USR1 %d' % os.getppid())
print('then', signal.sigwait([signal.SIGINT, signal.SIGUSR1]).name)";
    fs::write(host.home().join("program.py"), program).unwrap();
    let line = "exec urxe run --summary -- /usr/bin/python3 program.py";
    let mut terminal = host.command("script -qfec").args([line, "/dev/null"]).spawn();
    terminal.wait_for("in front True");
    terminal.tell("\x03");
    terminal.wait_for("exited with 0");
    assert_says(&terminal.succeeds().stdout, &["from 0", "then SIGUSR1"]);
}

#[test]
fn a_hung_run_is_explained_and_ended_whole() {
    let host = host();
    let output = run(&host, "--hang-timeout 300ms -- verdict sending_in_vain");
    assert_eq!(output.status.code(), Some(124), "{output}");
    assert_says(&output.stderr, &["nothing moved for 300ms", "waits, as the peer has no receive posted"]);
    let state = fs::read_to_string(format!("/proc/{}/stat", output.stdout)).unwrap_or_default();
    assert!(state.is_empty() || state.contains(") Z "), "{state}");
    assert_eq!(report(&host)["failures"][0]["check"], "hang-timeout");

    for program in ["receiving_in_vain", "polling_in_vain"] {
        assert_eq!(run(&host, &format!("--hang-timeout 0.2 verdict {program}")).status.code(), Some(124));
    }
}

#[test]
fn a_run_that_is_idle_or_busy_does_not_hang_though_another_does() {
    let host = host();
    let _other = host.urxe("verdict receiving_in_vain").spawn();
    let runs = [("0.6", "pausing_with_receives_posted"), ("1s", "busy_for_long")].map(|(time, program)| {
        host.command(&format!("urxe run --hang-timeout {time} verdict {program}")).spawn()
    });
    runs.into_iter().for_each(|run| drop(run.succeeds()));
}

#[test]
fn a_report_on_standard_output_has_each_command_line() {
    let host = host();
    let output =
        host.command("urxe run --report - -- sh -c").arg("verdict clean; ./verdict leaking").succeeds();
    let report: Value = serde_json::from_str(&output.stdout).unwrap();
    let commands = Vec::from_iter(report["processes"].as_array().unwrap().iter().map(|it| &it["command"]));
    assert_eq!(commands.len(), 2);
    assert!(
        commands.contains(&&json!(["verdict", "clean"]))
            && commands.contains(&&json!(["./verdict", "leaking"]))
    );
    assert!(!host.home().join("-").exists());
}

#[test]
fn a_hang_dump_has_what_is_stuck_first_and_no_zero_counter() {
    let host = host();
    let script = "verdict idle | { read ready; verdict sending_in_vain; }";
    let dump = host.command("urxe run --hang-timeout 200ms sh -c").arg(script).output().stderr;
    let devices: Vec<_> = dump.split("): rxe0 on lo").skip(1).collect();
    assert!(devices.len() == 2 && devices[0].contains("  ! ") && !devices[1].contains("  ! "), "{dump}");
    assert!(dump.contains("rcvd_rnr_err") && !dump.contains("cq_stalls"), "{dump}");
}

#[test]
fn a_programs_name_stays_text() {
    let (host, name) = (host(), "a\"\\\n\x1b[2J");
    host.command("install verdict").arg(name).succeeds();
    let output = host.command("urxe run --summary --report report.json").args([name, "clean"]).succeeds();
    assert_eq!(
        (&report(&host)["command"][0], &report(&host)["processes"][0]["program"]),
        (&json!(name), &json!(name))
    );
    assert!(output.stderr.contains("1 a\"\\\\n\\u{1b}[2J") && !output.stderr.contains('\x1b'), "{output}");
}

#[test]
fn a_wrong_value_is_named_and_nothing_runs() {
    let host = Host::alone();
    for (option, value, facts) in [
        ("--fail-on", "misuse,stalls", &["\"stalls\"", "cq-stall"][..]),
        ("--fail-on", "no-traffic=lots", &["no-traffic=lots", "1MB"]),
        ("--fail-on", " ", &["no check"]),
        ("--runs", "0", &["from 1"]),
        ("--hang-timeout", "soon", &["soon", "60s"]),
        ("--report", "missing/report.json", &["missing/report.json", "No such file"]),
    ] {
        let output = host.command("urxe run").args([option, value, "echo", "ran"]).output();
        assert!(!output.status.success() && output.stdout.is_empty(), "{output}");
        assert_says(&output.stderr, facts);
    }
}
