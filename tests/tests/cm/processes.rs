//! Processes that share an address, and that exit, die and stop. See `tests/clients/cm_peer.c`.

use std::time::Duration;

use urxe_tests::{Host, Process, Signal};

use crate::Site;

/// Per mille. The filter accepts no higher value.
const LOSE_ALL: u32 = 999;

fn sites() -> [Site; 2] {
    Site::both().map(|site| site.with("cm_peer"))
}

/// A server and a client with a connection between them.
fn connected(site: &Site, client: &str) -> [Process; 2] {
    let mut ends = [site.serve("cm_peer server"), site.call("cm_peer").arg(client).spawn()];
    ends.iter_mut().for_each(|end| end.wait_for("established"));
    ends
}

fn bystander(site: &Site) -> Process {
    let mut bystander = site.program(site.server(), "cm_peer bystander").spawn();
    bystander.wait_for("open");
    bystander
}

#[test]
fn a_port_is_in_use_for_as_long_as_its_process_lives() {
    let site = Site::one_host().with("cm_peer");
    let behind_wildcard = "server_behind_a_wildcard";
    for (address, late) in [("@", "late_server"), ("0.0.0.0", behind_wildcard), ("::", behind_wildcard)] {
        let server = site.serve(&format!("rping -s -p 7471 -a {address}"));
        site.call("cm_peer").arg(late).succeeds();
        server.signal(Signal::KILL);
        server.output();
    }
}

#[test]
fn a_port_with_no_listener_is_rejected_even_if_no_process_is_there() {
    for site in sites() {
        site.call("cm_peer rejected_client").succeeds();
    }
}

#[test]
fn a_process_that_only_has_the_device_open_rejects_a_request() {
    let site = Site::two_hosts().with("cm_peer");
    let _bystander = bystander(&site);
    site.call("cm_peer rejected_client").succeeds();
}

#[test]
fn a_process_that_exits_disconnects_its_peer() {
    for site in sites() {
        let [mut server, client] = connected(&site, "client");
        client.succeeds();
        server.wait_for("disconnected");
        server.succeeds();

        let [server, mut client] = connected(&site, "client");
        server.succeeds();
        client.wait_for("disconnected");
    }
}

#[test]
fn an_exit_that_runs_no_destructors_disconnects_its_peer_too() {
    let site = Site::two_hosts().with("cm_peer");
    for client in ["client_that_calls__exit", "client_that_calls_quick_exit"] {
        let [mut server, client] = connected(&site, client);
        // The server's keepalives are lost, so only the client's own message can tell it.
        site.client().lose_per_mille(LOSE_ALL);
        client.succeeds();
        server.wait_for("disconnected");
        server.succeeds();
        site.client().lose_per_mille(0);
    }
}

#[test]
fn the_last_message_is_acknowledged_however_its_receiver_exits() {
    for (way, is_raw) in [("-DBY_C_LIBRARY", false), ("-DBY_SYSCALL", true), ("-DBY_INSTRUCTION", true)] {
        let host = Host::alone();
        host.compile("last_receive", &[way, "-rdynamic", "-libverbs"]);
        let output =
            host.urxe("last_receive the_last_message_is_acknowledged").env("URXE_LOG", "info").succeeds();
        assert_eq!(output.stderr.contains("ACKs are not delayed"), is_raw, "{way}: {output}");
    }
}

#[test]
fn a_process_that_is_killed_disconnects_its_peer_on_the_same_host() {
    let site = Site::one_host().with("cm_peer");
    for victim in [0, 1] {
        let mut ends = connected(&site, "client");
        ends[victim].signal(Signal::KILL);
        ends[1 - victim].wait_for("disconnected");
    }
}

#[test]
fn a_process_that_is_killed_disconnects_its_idle_peer_on_another_host() {
    for (victim, has_survivor) in [(0, false), (1, false), (0, true)] {
        let site = Site::two_hosts().with("cm_peer");
        let _survivor = has_survivor.then(|| bystander(&site));
        let mut ends = connected(&site, "client");
        ends[victim].signal(Signal::KILL);
        ends[1 - victim].wait_for("disconnected");
    }
}

#[test]
fn a_stopped_process_is_not_taken_for_dead_until_it_is_killed() {
    let site = Site::two_hosts().with("cm_peer");
    let [server, mut client] = connected(&site, "client");
    server.signal(Signal::STOP);
    let _newcomer = bystander(&site);
    // Long enough for two keepalives to go unanswered.
    std::thread::sleep(Duration::from_millis(2500));
    assert!(!client.stdout().contains("disconnected"));
    server.signal(Signal::KILL);
    client.wait_for("disconnected");
}

#[test]
fn a_server_that_changes_its_user_keeps_its_listener() {
    let site = Site::one_host().with("cm_peer");
    let start = |part| {
        let admin =
            site.server().admin("env -u HOME urxe run -- cm_peer").env("TMPDIR", site.server().home());
        admin.arg(part).env("ADDRESS", "127.0.0.1").spawn()
    };
    let mut server = start("server_that_drops_its_privileges");
    server.wait_for("serving");
    start("client").succeeds();
    server.wait_for("disconnected");
}

#[test]
fn root_keeps_the_library_where_its_programs_can_read_it_as_another_user() {
    let site = Site::one_host();
    let script = "umask 077; mkdir private; export TMPDIR=$PWD HOME=$PWD/private
                  urxe run -- sh -c 'echo $LD_PRELOAD; stat --format %a ${LD_PRELOAD%-*}.so ${LD_PRELOAD%/*}'";
    let found = site.server().admin("sh -ec").arg(script).succeeds().stdout;
    assert!(!found.contains("private") && found.ends_with("\n444\n755\n"), "{found}");
}

#[test]
fn a_forked_childs_exit_leaves_its_parents_connection_alone() {
    for site in sites() {
        // The client says "established" only after its child has gone.
        let [server, mut client] = connected(&site, "forking_client");
        assert!(!server.succeeds().stdout.contains("disconnected"));
        client.wait_for("disconnected");
    }
}

#[test]
fn stopped_neighbours_hold_up_no_connection_and_no_rejection() {
    for site in sites() {
        let neighbours = [bystander(&site), bystander(&site)];
        neighbours.iter().for_each(|neighbour| neighbour.signal(Signal::STOP));
        let [mut server, client] = connected(&site, "client");
        site.call("rping -c -a @ -p 9").output().stderr.find("RDMA_CM_EVENT_REJECTED").expect("a rejection");
        client.succeeds();
        server.wait_for("disconnected");
    }
}

#[test]
fn each_of_many_listeners_on_one_address_gets_its_own_requests() {
    for site in Site::both() {
        let line = |side, port| format!("rping {side} -a @ -V -C 3 -p {port}");
        let servers: Vec<_> = (7000..7006).map(|port| site.serve(&line("-s", port))).collect();
        let clients: Vec<_> = (7000..7006).map(|port| site.call(&line("-c", port)).spawn()).collect();
        clients.into_iter().chain(servers).for_each(|process| drop(process.succeeds()));
    }
}

#[test]
fn the_default_device_neither_leaves_the_host_nor_lets_others_in() {
    let site = Site::two_hosts().with("cm_peer");
    let refusal = site.call("env -u URXE_NETDEV cm_peer stranded_client").succeeds().stderr;
    assert!(refusal.contains("--netdev"), "{refusal}");

    let server = site.serve("env -u URXE_NETDEV cm_peer server");
    let outsider = site.call("timeout 2 cm_peer client").output();
    assert!(!outsider.stdout.contains("established"), "{outsider}");
    site.program(site.server(), "env -u URXE_NETDEV cm_peer client").succeeds();
    server.succeeds();
}

#[test]
fn a_listener_outlives_the_removal_of_its_address() {
    let site = Site::two_hosts().with("cm_peer");
    let mut server = site.serve("cm_peer server_whose_address_returns");
    for (change, sign) in [("delete", "changed"), ("add", "serving")] {
        site.server().configure(&format!("ip address {change} {}/24 dev eth0", site.address));
        server.wait_for(sign);
    }
    site.call("cm_peer client").succeeds();
    server.succeeds();
}

#[test]
fn a_connect_with_no_descriptor_free_fails_at_once() {
    Site::one_host().with("cm_peer").run("cm_peer server", "cm_peer client_short_of_descriptors");
}

#[test]
fn an_interface_that_is_bare_or_missing_leaves_the_other_devices_working() {
    let site = Site::two_hosts();
    site.server().configure("ip link add name bare type veth peer name end");
    let server = site.serve("env URXE_NETDEV=bare,gone,eth0 rping -s -a 0.0.0.0 -C 1");
    site.call("rping -c -a @ -C 1").succeeds();
    let said = server.succeeds().stderr;
    assert!(said.contains("bare has no usable IP address") && said.contains("named \"gone\""), "{said}");
    let refusal = site.server().command("urxe run --netdev bare --netdev gone -- true").output();
    assert!(!refusal.status.success() && refusal.stderr.contains("bare has no usable"), "{refusal}");
}

#[test]
fn the_address_of_a_removed_device_leads_to_no_other() {
    let site = Site::one_host();
    for (removed, address, other) in [("rxe1", "127.0.0.2", "127.0.0.1"), ("rxe0", "127.0.0.1", "127.0.0.2")]
    {
        let neighbour = site.serve(&format!("env URXE_DEVICES=2 rping -s -a {other}"));
        let without =
            format!("env URXE_DEVICES=2 URXE_FAULT=device={removed},remove rping -C 1 -a {address}");
        let client = site.call(&without).arg("-c").output();
        assert!(client.stderr.contains("REJECTED"), "{client}");
        let server = site.call(&without).args(["-s", "-p", "9"]).output();
        assert!(server.stderr.contains("rdma_bind_addr: No such device"), "{server}");
        // With no process left at the address, only the kernel's ICMP error tells.
        neighbour.signal(Signal::KILL);
        neighbour.output();
        let client = site.call(&without).arg("-c").output();
        assert!(client.stderr.contains("REJECTED"), "{client}");
    }
}

#[test]
fn connections_are_made_over_a_link_that_loses_a_tenth() {
    let site = Site::two_hosts();
    site.hosts.iter().for_each(|host| host.lose_per_mille(100));
    site.run("ucmatose -c 20 -C 1", "ucmatose -c 20 -C 1 -s @");
}

#[test]
fn disconnecting_from_a_killed_peer_on_another_host_does_not_wait_for_a_timeout() {
    for site in [Site::two_hosts(), Site::two_hosts().on_ipv6()].map(|site| site.with("cm_peer")) {
        let [server, mut client] = connected(&site, "disconnecting_client");
        server.signal(Signal::KILL);
        server.output();
        client.tell("disconnect");
        client.succeeds();
    }
}

#[test]
fn a_thousand_connections_at_once_a_hundred_times_over_leak_nothing() {
    let site = Site::two_hosts().with("cm_peer");
    let start = |host, part| site.program(host, part).limit(Duration::from_secs(300)).spawn();
    let mut server = start(site.server(), "cm_peer churning_server");
    server.wait_for("listening");
    let mut client = start(site.client(), "cm_peer churning_client");
    for rounds in ["round over\n", "round over\nround over\n"] {
        server.wait_for(rounds);
        client.tell("go on");
    }
    client.succeeds();
    server.succeeds();
}
