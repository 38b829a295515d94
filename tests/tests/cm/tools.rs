//! Debian's own programs, between two hosts and on one with the default device.

use urxe_tests::{BACK_ENDS, Host, Link};

use crate::Site;

const RPING_SERVER: &str = "rping -s -a @ -V -C 20 -S 5000";
const RPING_CLIENT: &str = "rping -c -a @ -V -v -C 20 -S 5000";

#[track_caller]
fn assert_rping_works(site: &Site, server: &str, client: &str) {
    assert_eq!(site.run(server, client).matches("ping data: rdma-ping-").count(), 20);
}

#[test]
fn rping_verifies_its_data_on_ipv4_and_ipv6_and_either_back_end() {
    for site in Site::both().into_iter().chain(Site::both().map(Site::on_ipv6)) {
        for io in BACK_ENDS {
            let [server, client] =
                [RPING_SERVER, RPING_CLIENT].map(|line| format!("env URXE_IO={io} {line}"));
            assert_rping_works(&site, &server, &client);
        }
    }
}

#[test]
fn rping_works_with_qps_of_its_own() {
    assert_rping_works(&Site::two_hosts(), &format!("{RPING_SERVER} -q"), &format!("{RPING_CLIENT} -q"));
}

#[test]
fn rping_works_on_link_local_addresses() {
    let site = Site::two_hosts();
    site.server().configure("ip address add fe80::1/64 dev eth0 nodad");
    let [server, client] = [RPING_SERVER, RPING_CLIENT].map(|line| line.replace('@', "fe80::1%eth0"));
    assert_rping_works(&site, &server, &client);
}

#[test]
fn rping_works_between_links_of_unequal_mtu() {
    let (server, client) = Link { mtu: 9000, ..Link::default() }.hosts();
    server.configure("ip link set eth0 mtu 1500");
    let site = Site { address: server.ipv4().into(), hosts: vec![server, client] };
    assert_rping_works(&site, RPING_SERVER, RPING_CLIENT);
}

#[test]
fn the_default_device_serves_each_of_the_hosts_addresses() {
    let host = Host::alone();
    host.configure(
        "ip link add one type veth peer name two; ip address add 192.0.2.7/24 dev one; ip link set one up",
    );
    let site = Site { address: host.ipv4().into(), hosts: vec![host] };
    for (listen, address) in
        [("0.0.0.0", "192.0.2.7"), ("192.0.2.7", "192.0.2.7"), ("127.0.1.1", "127.0.1.1")]
    {
        assert_rping_works(&site, &RPING_SERVER.replace('@', listen), &RPING_CLIENT.replace('@', address));
    }
}

#[test]
fn a_wildcard_listener_serves_every_device() {
    let site = Site::two_hosts();
    for (number, host) in (1..).zip(&site.hosts) {
        host.configure(&format!(
            "ip link add second link eth0 type macvlan mode bridge
             ip address add 198.51.100.{number}/24 dev second
             ip link set second up"
        ));
    }
    let on_both = |line: &str, address| format!("env URXE_NETDEV=eth0,second {}", line.replace('@', address));
    for address in ["192.0.2.1", "198.51.100.1"] {
        assert_rping_works(&site, &on_both(RPING_SERVER, "0.0.0.0"), &on_both(RPING_CLIENT, address));
    }
}

#[test]
fn rdma_client_talks_to_rdma_server() {
    for site in Site::both() {
        assert!(site.run("rdma_server", "rdma_client -s @").contains("rdma_client: end 0"));
    }
}

#[test]
fn an_xrc_sender_connects_to_an_xrc_target() {
    for site in Site::both() {
        assert!(site.run("rdma_xserver -c x", "rdma_xclient -c x -s @").contains("end 0"));
    }
}

#[test]
fn ucmatose_makes_many_connections_and_migrates_them() {
    for site in Site::both() {
        assert!(
            site.run("ucmatose -c 50 -m", "ucmatose -c 50 -m -s @ -t 96 -a 18").contains("return status 0")
        );
    }
}

#[test]
fn udaddy_resolves_datagram_services() {
    for site in Site::both() {
        assert!(site.run("udaddy -c 4", "udaddy -c 4 -s @").contains("data transfers complete"));
    }
}

#[test]
fn mckey_receives_what_is_sent_to_its_group() {
    std::thread::scope(|scope| {
        for site in Site::both() {
            scope.spawn(move || {
                let line = |host: &Host| format!("stdbuf -oL mckey -m 239.1.2.3 -b {}", host.ipv4());
                let mut receiver = site.program(site.server(), &line(site.server())).spawn();
                receiver.wait_for("joined dgid");
                site.call(&line(site.client())).arg("-s").succeeds();
                assert!(receiver.succeeds().stdout.contains("data transfers complete"));
            });
        }
    });
}

#[test]
fn rsockets_carry_verified_streams() {
    for site in Site::both() {
        // In its async mode, rstream fails if the server's shutdown comes together with its last data.
        for mode in ["blocking", "nonblocking"] {
            let server = format!("rstream -T verify -T {mode} -S 100000 -C 4 -I 5");
            assert!(site.run(&server, &format!("{server} -s @")).contains("custom"));
        }
    }
}

#[test]
fn perftest_connects_through_it() {
    for site in Site::both() {
        for test in ["ib_write_bw", "ib_read_bw", "ib_send_bw", "ib_atomic_bw", "ib_send_lat"] {
            let server = format!("{test} -R -F -n 50");
            assert!(site.run(&server, &format!("{server} @")).contains("#iterations"));
        }
    }
}

#[test]
fn rdma_cores_connection_manager_tests_pass() {
    for site in Site::both() {
        site.server().install("scripts/rdma-core-tests");
        let report = site.program(site.server(), "rdma-core-tests --address @ test_rdmacm").succeeds().stdout;
        assert!(report.contains(" 0 skipped"), "{report}");
    }
}
