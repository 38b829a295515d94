//! Sends that the host's own firewall refuses.

use std::process::Command;

use urxe_tests::Link;

use crate::isolation::isolated;
use crate::shared::fixture::{RC, Status, pair};

const DROP_UDP: &str =
    "table inet t { chain o { type filter hook output priority 0; meta l4proto udp drop; }; }";

#[test]
fn refused_packets_count_in_send_err_and_go_once_the_rule_does() {
    isolated(|| {
        let nft = |rules| assert!(Command::new("nft").arg(rules).status().unwrap().success());
        let (net, a, b) = pair(RC);
        let refused = || a.host.context.counters().unwrap().send_err;
        assert_eq!((a.perform(b.write_at(0), 64), refused()), (Status::Success, 0));
        nft(DROP_UDP);
        a.post(1, b.write_at(0), 64);
        net.until(|| refused() > 0);
        nft("flush ruleset");
        assert_eq!(a.sent(1), [(1, Status::Success)]);
    });
}

#[test]
fn the_firewall_is_named_in_one_line() {
    let (a, b) = Link::default().hosts();
    let mut server = b.urxe("ibv_rc_pingpong -g 1 -e").spawn();
    server.wait_until(|| b.listens_on(18515));
    a.admin("nft").arg(DROP_UDP).succeeds();
    let output = a.urxe("ibv_rc_pingpong -g 1 -e").arg(b.ipv4().to_string()).output();
    let lines: Vec<_> = output.stderr.lines().filter(|line| line.contains("cannot send")).collect();
    let parts = [&b.ipv4().to_string(), "firewall", "port 4791"];
    assert!(matches!(lines[..], [line] if parts.iter().all(|part| line.contains(part))), "{output}");
}
