//! `urxe demo`.

use urxe_tests::{BACK_ENDS, Host, Link, Output};

#[track_caller]
fn assert_all_is_well(output: &Output) {
    let steps = output.stdout.lines().filter(|line| line.starts_with("ok ")).count();
    assert_eq!((steps, output.stderr.as_str()), (4, ""), "{output}");
    assert!(output.stdout.contains("100,000 completions"), "{output}");
    assert!(!output.stdout.contains(" 0 found it full"), "{output}");
}

#[test]
fn the_demo_passes_with_no_warning_on_each_back_end() {
    let host = Host::alone();
    for (io, name) in BACK_ENDS.into_iter().zip(["io_uring", "plain sockets"]) {
        let output = host.command("urxe demo --io").arg(io).succeeds();
        assert_all_is_well(&output);
        assert!(output.stdout.contains(name), "{output}");
    }
}

#[test]
fn the_demo_takes_the_device_options() {
    let (host, _peer) = Link::default().hosts();
    let output = host.command("urxe demo --netdev eth0 --udp-port 5000").env("URXE_NETDEV", "").succeeds();
    assert_all_is_well(&output);
    assert!(output.stdout.contains(&format!("{} port 5000", host.ipv4())), "{output}");
}

#[test]
fn the_demo_fails_when_no_packet_arrives() {
    let host = Host::alone();
    host.configure(
        "nft 'add table inet cut; add chain inet cut input { type filter hook input priority 0; policy drop; }'",
    );
    let output = host.command("urxe demo").output();
    assert_eq!(output.status.code(), Some(1), "{output}");
    assert!(output.stderr.contains("RetryExceeded") && !output.stdout.contains("ok "), "{output}");
}

#[test]
fn the_demo_refuses_a_wrong_option_in_one_line() {
    let output = Host::alone().command("urxe demo --netdev nowhere0").output();
    assert_eq!((output.status.code(), output.stderr.lines().count()), (Some(1), 1), "{output}");
    assert!(output.stderr.contains("nowhere0"), "{output}");
}

#[test]
fn the_demo_passes_on_a_bad_link_and_on_a_strict_device() {
    let host = Host::alone();
    for option in ["--fault loss=1%,corrupt=1%,duplicate=1%,reorder=1% --seed 1", "--strict"] {
        let output = host.command(&format!("urxe demo {option}")).succeeds();
        assert!(output.stdout.contains("none lost") && !output.stderr.contains("warn"), "{output}");
    }
}
