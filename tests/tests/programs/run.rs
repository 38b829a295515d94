//! What `urxe run` and `urxe env` do for any program.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;

use urxe_tests::{Host, Link, Output, Signal};

#[track_caller]
fn assert_refused(output: &Output, status: i32, words: &[&str]) {
    assert_eq!(output.status.code(), Some(status), "{output}");
    assert_eq!((output.stdout.as_str(), output.stderr.lines().count()), ("", 1), "{output}");
    assert!(words.iter().all(|word| output.stderr.contains(word)), "{output}");
}

#[test]
fn the_exit_status_is_the_programs() {
    assert_eq!(Host::alone().urxe("sh -c").arg("exit 42").output().status.code(), Some(42));
}

#[test]
fn a_signal_reaches_the_program() {
    let host = Host::alone();
    let mut program = host.urxe("sh -c").arg("echo ready; exec sleep 100").spawn();
    program.wait_for("ready");
    program.signal(Signal::TERM);
    assert_eq!(program.output().status.signal(), Some(Signal::TERM.as_raw()));
}

#[test]
fn a_program_that_cannot_run_gets_a_shells_status() {
    let host = Host::alone();
    assert_refused(&host.urxe("no-such-program").output(), 127, &["no-such-program", "not found"]);
    assert_refused(&host.urxe("/etc/passwd").output(), 126, &["/etc/passwd", "executable"]);
}

#[test]
fn options_override_variables_and_leave_the_others() {
    let (host, _peer) = Link::default().hosts();
    let run = host.command("urxe run --udp-port 5000 -- printenv URXE_UDP_PORT URXE_NETDEV");
    assert_eq!(run.env("URXE_UDP_PORT", "6000").succeeds().stdout, "5000\neth0\n");
}

#[test]
fn nested_runs_load_the_library_once_and_keep_other_preloads() {
    let host = Host::alone();
    let list = host.urxe("urxe run -- printenv LD_PRELOAD").env("LD_PRELOAD", "libm.so.6").succeeds().stdout;
    assert!(
        matches!(list.split(':').collect::<Vec<_>>()[..], ["libm.so.6", ours] if ours.contains("liburxe"))
    );
}

#[test]
fn the_library_avoids_a_directory_that_others_can_write() {
    let host = Host::alone();
    host.command("mkdir -p .cache/urxe tmp").succeeds();
    fs::set_permissions(host.home().join(".cache/urxe"), Permissions::from_mode(0o777)).unwrap();
    let tmp = host.home().join("tmp");
    let library = host.urxe("printenv LD_PRELOAD").env("TMPDIR", &tmp).succeeds().stdout;
    assert!(library.starts_with(tmp.to_str().unwrap()), "{library}");
}

#[test]
fn exports_keep_their_text_through_a_shell() {
    let host = Host::alone();
    let filter = "it's$(text)=warn";
    let script = r#"eval "$(urxe env --log "$0")"; printenv URXE_LOG"#;
    assert_eq!(host.command("sh -ec").args([script, filter]).succeeds().stdout.trim_end(), filter);
}

#[test]
fn a_wrong_setting_is_named_before_the_program_starts() {
    let host = Host::alone();
    let cases = [("--netdev", "nowhere0"), ("--udp-port", "70000"), ("--io", "pigeon"), ("--log", "loud")];
    for (option, value) in cases {
        assert_refused(&host.command("urxe run").args([option, value, "--", "echo"]).output(), 1, &[value]);
    }
}

#[test]
fn a_held_port_is_reported_with_the_way_out() {
    let host = Host::alone();
    let script =
        "from socket import *; s = socket(type=SOCK_DGRAM); s.bind(('', 4791)); print('bound'); input()";
    let mut holder = host.command("/usr/bin/python3 -uc").arg(script).spawn();
    holder.wait_for("bound");
    assert_refused(&host.urxe("echo").output(), 1, &["4791", "--udp-port"]);
    host.command("urxe run --udp-port 4792 -- ibv_devinfo").succeeds();
}

#[test]
fn the_library_is_silent_unless_asked_to_log() {
    let host = Host::alone();
    let run = |filter| host.urxe("ibv_devinfo -i 1").env("URXE_LOG", filter).succeeds().stderr;
    assert_eq!(run(""), "");
    assert!(run("debug").contains("opened rxe0"));
}

#[test]
fn an_orphan_without_descriptors_or_home_still_has_the_device() {
    let host = Host::alone();
    let script = "import os; os.closerange(3, 9999); r, w = os.pipe()
if os.fork() == 0: os.close(w); os.read(r, 1); os.execlp('ibv_devices', 'ibv_devices')";
    let line = r#"urxe run -- /usr/bin/python3 -c "$0" | cat"#;
    let run =
        host.command("sh -c").args([line, script]).env("HOME", "/nonexistent").env("TMPDIR", host.home());
    assert!(run.succeeds().stdout.contains("rxe0"));
}
