//! Addresses and interfaces that go and come back.

use std::net::UdpSocket;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use urxe_net::{Config, Error, Io, Link, Port, Route};

use crate::fixture::*;

fn gids(link: &Link) -> String {
    link.addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
}

fn on_near() -> Config {
    Config { netdev: Some("near".into()), ..Config::default() }
}

#[test]
fn an_address_that_returns_works_again_beside_an_idle_sender() {
    on_each_back_end(|io| {
        let mut far = far_host(io);
        let mut near = Node::on(Some("near"), io);
        let _idle = near.port.sender();
        warm_up(&mut near, &mut far);
        shell("ip address delete 10.0.0.1/24 dev near");
        near.await_link(|link| gids(link) == "fe80::1 :: fd00::1");
        shell("ip link set near down");
        near.await_link(|link| link.addresses.is_empty());
        shell(
            "ip link set near up; ip address add fd00::1/64 dev near nodad
             ip address add 10.0.0.1/24 dev near; ip address add fe80::1/64 dev near nodad",
        );
        near.await_link(|link| link.up && gids(link) == "fe80::1 10.0.0.1 fd00::1");
        warm_up(&mut near, &mut far);
        near.send(Route::new(NEAR_V4, FAR_V4), &packet(far.qp, 7, 16));
        assert_eq!(far.next().serial(), 7);
        shell("ip link delete near");
    });
}

#[test]
fn the_default_device_follows_an_address_to_another_interface() {
    on_each_back_end(|io| {
        shell(
            "ip link add name one up type veth peer name two; ip link set two up; ip address add 10.0.0.1/32 dev one",
        );
        let mut node = Node::open(io);
        let _idle = node.port.sender();
        node.rest();
        shell(
            "ip address delete 10.0.0.1/32 dev one; ip address add 10.0.0.1/32 dev two; ip address add 10.0.0.9/32 dev two",
        );
        node.await_link(|link| link.has(NEAR_V4) && link.has(ip("10.0.0.9")));
        node.send(Route::new(V4, NEAR_V4), &packet(node.qp, 7, 16));
        assert_eq!(node.next().serial(), 7);
        shell("ip link delete one");
    });
}

#[test]
fn an_interface_that_is_made_again_keeps_its_groups_claims_and_guid() {
    isolated(|| {
        let (_first, group) = (far_host(Io::Auto), ip("239.1.2.3"));
        let mut near = Node::on(Some("near"), Io::Auto);
        let (_claim, mac) = (near.port.claim_service(7, None).unwrap(), near.port.link().mac);
        near.join(group);
        shell("ip link delete near");
        near.await_link(|link| link.addresses.is_empty());
        let mut far = far_host(Io::Auto);
        near.await_link(|link| link.up && gids(link) == "fe80::1 10.0.0.1 fd00::1");
        warm_up(&mut near, &mut far);
        far.send(Route::new(FAR_V4, group), &packet(0xff_ffff, 7, 16));
        assert_eq!((near.next().route.destination, near.port.link().mac), (group, mac));
        let rival = Node::on(Some("near"), Io::Auto);
        assert!(matches!(rival.port.claim_service(7, None), Err(Error::ServiceInUse { .. })));
    });
}

#[test]
fn a_port_may_start_before_its_interface_exists() {
    on_each_back_end(|io| {
        let mut near =
            Node::new(Port::open(&Config { may_start_down: true, io, ..on_near() }).unwrap(), None);
        let (_claim, link) = (near.port.claim_service(7, None).unwrap(), near.port.link());
        assert!(!link.up && link.addresses.is_empty() && near.port.has_gso());
        let mut far = far_host(io);
        near.await_link(|link| link.up && gids(link) == "fe80::1 10.0.0.1 fd00::1");
        warm_up(&mut near, &mut far);
        assert!(Node::on(Some("near"), Io::Sockets).port.claim_service(7, None).is_err());
        shell("ip link delete near");
    });
}

#[test]
fn a_change_is_followed_once_descriptors_are_free() {
    isolated(|| {
        let (mut node, added, usual) =
            (Node::open(Io::Sockets), ip("127.0.0.9"), getrlimit(Resource::Nofile));
        shell("ip address add 127.0.0.9/32 dev lo");
        // `ppoll` takes no more descriptors than the limit, so the table is filled instead of the limit set to zero.
        setrlimit(Resource::Nofile, Rlimit { current: Some(64), ..usual }).unwrap();
        let mut hoard: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
        // With none free the survey fails, and with one the address gets only its first socket.
        for _ in 0..2 {
            for _ in 0..3 {
                node.step(Duration::from_millis(20));
            }
            assert!(node.port.run_timers().is_some() && !node.port.link().has(added));
            hoard.pop();
        }
        drop(hoard);
        node.await_link(|link| link.has(added));
    });
}

#[test]
fn an_address_is_bound_once_its_port_is_free() {
    isolated(|| {
        let _far = far_host(Io::Sockets);
        let (mut near, added) = (Node::on(Some("near"), Io::Auto), ip("10.0.0.9"));
        near.rest();
        shell("ip address add 10.0.0.9/24 dev near");
        let holder = UdpSocket::bind((added, PORT)).unwrap();
        near.until(|node| node.port.run_timers());
        assert!(!near.port.link().has(added));
        drop(holder);
        near.await_link(|link| link.has(added));
    });
}

#[test]
fn gid_indexes_outlast_the_closing_of_the_port() {
    isolated(|| {
        let (_far, config) = (far_host(Io::Sockets), on_near());
        drop(Port::open(&config).unwrap());
        shell("ip address add 10.0.0.9/24 dev near");
        let table = "fe80::1 10.0.0.1 fd00::1 10.0.0.9";
        assert_eq!(gids(&Link::of(&config).unwrap()), table);
        assert_eq!(gids(&Port::open(&config).unwrap().0.link()), table);
    });
}

#[test]
fn an_interface_with_no_mac_address_gets_one_of_its_hosts_own() {
    isolated(|| {
        let far = far_host(Io::Sockets);
        let mac = || {
            Link::of(&Config { netdev: Some("wg0".into()), may_start_down: true, ..Config::default() })
                .unwrap()
                .mac
        };
        assert_eq!(mac(), mac());
        assert_ne!(mac(), within(&far.home, mac));
    });
}
