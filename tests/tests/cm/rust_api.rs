//! The Rust API's listener and connect, with Debian's `rping` at the other end.

use urxe_tests::Signal;

use crate::Site;

fn sites() -> [Site; 3] {
    [Site::one_host(), Site::two_hosts(), Site::two_hosts().on_ipv6()].map(|site| {
        site.hosts.iter().for_each(|host| drop(host.install(env!("CARGO_BIN_EXE_rust-rping"))));
        site
    })
}

#[test]
fn a_c_client_talks_to_a_listener() {
    for site in sites() {
        let server = site.serve("rust-rping server @");
        let client = site.call("rping -c -a @ -V -v -C 20 -S 5000").succeeds();
        assert_eq!(client.stdout.matches("ping data: rdma-ping-").count(), 20, "{client}");
        assert!(server.succeeds().stderr.contains("gone, after 20 rounds"));
    }
}

#[test]
fn a_connection_talks_to_a_c_server() {
    for site in sites() {
        let server = site.serve("rping -s -a @ -S 9001");
        assert!(site.call("rust-rping client @").succeeds().stderr.contains("20 rounds verified"));
        server.succeeds();
    }
}

#[test]
fn waiting_work_learns_that_its_peer_was_killed() {
    for site in sites() {
        let server = site.serve("rust-rping server @");
        let mut client = site.call("stdbuf -oL rping -c -a @ -v").spawn();
        client.wait_for("rdma-ping-3:");
        client.signal(Signal::KILL);
        assert!(server.succeeds().stderr.contains("the client has gone"));
    }
}

#[test]
fn a_rust_program_has_a_history_too() {
    let site = Site::one_host();
    site.hosts[0].install(env!("CARGO_BIN_EXE_rust-rping"));
    let server = site.serve("env URXE_HISTORY=65536 rust-rping server @");
    let mut client = site.call("stdbuf -oL rping -c -a @ -v").spawn();
    client.wait_for("rdma-ping-3:");
    let trace = site.hosts[0].command(&format!("urxe trace --all {}", server.pid())).succeeds().stdout;
    for fact in ["rust-rping (pid", "posted RDMA READ", "got READ response", "polled from CQ"] {
        assert!(trace.contains(fact), "{fact:?} is not in\n{trace}");
    }
}
