use std::time::{Duration, Instant};

use urxe_net::{Io, Notice, QP_RANGE, Route};

use crate::fixture::*;
use crate::neighbour::{Neighbour, from, signer, taker};

const REQ: u16 = 0x10;
const REJ: u16 = 0x12;
const REP: u16 = 0x13;
const SIDR_REQ: u16 = 0x17;
const SIDR_REP: u16 = 0x18;

fn reaches(node: &mut Node, qp: u32) {
    for address in [V4, V6] {
        assert_eq!(taker(node, Route::new(address, address), packet(qp, 0, 32)), qp);
    }
}

/// Sends again as a transport would, since datagrams are lost while the kernel reorders its group.
fn comes_to_reach(node: &mut Node, qp: u32) {
    for address in [V4, V6] {
        let mut last = Instant::now() - LIMIT;
        node.until(|node| {
            if last.elapsed() > Duration::from_millis(10) {
                node.send(Route::new(address, address), &from(node.qp, packet(qp, 0, 32)));
                last = Instant::now();
            }
            node.got.drain(..).find(|got| signer(got) == qp && got.route.source == address)
        });
    }
}

fn every_member_gets_its_own(io: Io) {
    let mut node = Node::open(io);
    let neighbours = [1, 2, 3].map(|service| Neighbour::with(io, "", service));
    for (service, neighbour) in (1..).zip(&neighbours) {
        let (own, id) = (node.qp, 0xab00_0000 | neighbour.qp);
        reaches(&mut node, neighbour.qp);
        let messages = [
            mad(REQ, own, 0, service),
            mad(SIDR_REQ, own, 0, service),
            mad(REP, own, id, 0),
            mad(REJ, own, id, 0),
            mad(SIDR_REP, id, own, 0),
        ];
        messages.into_iter().for_each(|message| assert_eq!(taker(&mut node, local(), message), neighbour.qp));
    }
    node.send(local(), &from(node.qp, mad(REJ, 0, 0, 0)));
    let mut everyone: Vec<u32> = neighbours.iter().map(|neighbour| neighbour.qp).chain([node.qp]).collect();
    let mut takers = [(); 4].map(|()| signer(&node.next()));
    everyone.sort();
    takers.sort();
    assert_eq!(everyone, takers);
    assert!(everyone.contains(&taker(&mut node, local(), mad(REQ, 0, 0, 99))));
}

#[test]
fn datagrams_and_cm_messages_find_their_member() {
    on_each_back_end(every_member_gets_its_own);
}

#[test]
fn forwarding_alone_is_enough() {
    on_each_back_end(|io| {
        refuse(libc::SYS_setsockopt, Some(libc::SO_ATTACH_REUSEPORT_CBPF));
        every_member_gets_its_own(io);
    });
}

#[test]
fn a_batch_for_two_members_is_split() {
    on_each_back_end(|io| {
        let (neighbour, mut node) = (Neighbour::start(io), Node::open(io));
        let qps = [node.qp, neighbour.qp, neighbour.qp, node.qp];
        for (serial, qp) in (0..).zip(qps) {
            let datagram = from(node.qp, packet(qp, serial, 32));
            node.sender.reserve(&local(), node.qp, 32, 0).bytes.copy_from_slice(&datagram);
            node.sender.commit();
        }
        node.sender.flush();
        let mut takers = qps.map(|_| node.next()).map(|got| (got.serial(), signer(&got)));
        takers.sort();
        assert_eq!(takers.map(|(_, qp)| qp), qps);
    });
}

#[test]
fn nothing_depends_on_a_stopped_member() {
    on_each_back_end(|io| {
        let stopped = [(); 3].map(|()| Neighbour::start(io));
        stopped.iter().for_each(Neighbour::stop);
        let server = Neighbour::with(io, "", 7);
        let mut node = Node::open(io);
        node.rest();
        for _ in 0..20 {
            reaches(&mut node, server.qp);
            for (message, owner) in [
                (mad(REQ, 0, 0, 7), server.qp),
                (mad(REP, 0, server.qp, 0), server.qp),
                (mad(SIDR_REP, server.qp, 0, 0), server.qp),
                (mad(REQ, node.qp, 0, 8), node.qp),
            ] {
                assert_eq!(taker(&mut node, local(), message), owner);
            }
        }
        stopped.iter().for_each(Neighbour::resume);
        stopped.iter().for_each(|neighbour| comes_to_reach(&mut node, neighbour.qp));
    });
}

#[test]
fn a_request_for_a_stopped_listener_is_not_taken_by_another() {
    isolated(|| {
        let listener = Neighbour::with(Io::Auto, "", 7);
        listener.stop();
        let mut node = Node::open(Io::Auto);
        assert_eq!(node.port.claim_service(7, Some(V4)).unwrap_err().errno(), libc::EADDRINUSE);
        node.send(local(), &mad(REQ, node.qp, 0, 7));
        node.send(local(), &packet(node.qp, 1, 16));
        assert_eq!(node.next().serial(), 1);
    });
}

#[test]
fn members_survive_each_others_deaths() {
    on_each_back_end(|io| {
        let mut neighbours: Vec<_> = (0..5).map(|_| Neighbour::start(io)).collect();
        // It would swallow its share of whatever is not steered.
        let stopped = neighbours.remove(2);
        stopped.stop();
        let mut node = Node::open(io);
        for round in 0..6 {
            let victim = neighbours.remove(round % neighbours.len());
            let qp_range = victim.qp / QP_RANGE * QP_RANGE;
            drop(victim);
            assert_eq!(node.next_notice(), Notice::NeighbourGone { qp_range });
            neighbours.extend((round % 2 == 0).then(|| Neighbour::start(io)));
            neighbours.iter().for_each(|neighbour| comes_to_reach(&mut node, neighbour.qp));
        }
    });
}

#[test]
fn members_that_start_at_once_find_each_other() {
    isolated(|| {
        let name = std::thread::current().name().unwrap().to_owned();
        let (started, neighbours) = std::sync::mpsc::channel();
        for _ in 0..12 {
            let started = started.clone();
            // A neighbour lives no longer than the thread that started it.
            let start = move || {
                started.send(Neighbour::start(Io::Auto)).unwrap();
                std::thread::sleep(LIMIT * 6);
            };
            std::thread::Builder::new().name(name.clone()).spawn(start).unwrap();
        }
        let mut node = Node::open(Io::Auto);
        let neighbours: Vec<_> = neighbours.iter().take(12).collect();
        neighbours.iter().for_each(|neighbour| comes_to_reach(&mut node, neighbour.qp));
    });
}

#[test]
fn further_ranges_are_distinct_and_reach_their_owner() {
    isolated(|| {
        let (_neighbour, mut node) = (Neighbour::start(Io::Auto), Node::open(Io::Auto));
        let ranges: std::collections::BTreeSet<u32> =
            (0..100).map(|_| node.port.claim_qp_range().unwrap()).collect();
        assert_eq!(ranges.len(), 100);
        for range in ranges {
            assert!(range % QP_RANGE == 0 && range > 1 && range + QP_RANGE <= 0xff_ffff);
            assert_eq!(taker(&mut node, local(), packet(range + QP_RANGE - 1, 0, 32)), node.qp);
        }
    });
}

#[test]
fn a_service_has_one_owner_on_each_address() {
    isolated(|| {
        let ports = [(); 2].map(|()| open(None, Io::Sockets).0);
        let (any_v4, any_v6) = (Some(ip("0.0.0.0")), Some(ip("::")));
        let cases = [
            (None, None, true),
            (None, Some(V6), true),
            (None, any_v6, true),
            (Some(V4), Some(V4), true),
            (any_v4, Some(V4), true),
            (any_v4, Some(V6), false),
            (any_v4, any_v6, false),
            (Some(V4), Some(V6), false),
        ];
        for (a, b, conflict) in cases {
            for (first, second, rival) in [(a, b, 0), (b, a, 0), (a, b, 1), (b, a, 1)] {
                let _held = ports[0].claim_service(0x0106_0007, first).unwrap();
                let refusal =
                    ports[rival].claim_service(0x0106_0007, second).err().map(|error| error.errno());
                assert_eq!(refusal, conflict.then_some(libc::EADDRINUSE), "{first:?} {second:?} {rival}");
                ports[rival].claim_service(0x0111_0007, second).unwrap();
            }
        }
        let owner = Neighbour::with(Io::Auto, "", 9);
        assert!(ports[0].claim_service(9, None).is_err());
        drop(owner);
        ports[0].claim_service(9, None).unwrap();
    });
}

#[test]
fn devices_on_different_interfaces_may_each_claim_a_wildcard() {
    isolated(|| {
        shell(
            "ip link add name if0 type veth peer name if1; ip address add 10.0.0.1/24 dev if0; ip address add 10.0.1.1/24 dev if1",
        );
        let ports = [Some("if0"), Some("if1"), Some("if0"), None].map(|netdev| open(netdev, Io::Sockets).0);
        let claims = ports.each_ref().map(|port| port.claim_service(7, None));
        assert_eq!(claims.each_ref().map(Result::is_ok), [true, true, false, false]);
    });
}

#[test]
fn a_request_goes_to_the_claim_on_its_address_however_many_there_are() {
    isolated(|| {
        let mut nodes = [Node::open(Io::Auto), Node::open(Io::Auto)];
        let before = descriptors();
        let many = (1..=3000).map(|service| nodes[0].port.claim_service(service, Some(V4)).unwrap());
        let _claims: Vec<_> = many.chain([nodes[1].port.claim_service(3000, Some(V6)).unwrap()]).collect();
        assert_eq!(descriptors(), before);
        [0, 1, 0, 1, 0, 1].into_iter().for_each(|i| nodes[i].rest());
        for (owner, address) in [(0, V4), (1, V6)] {
            let other = &mut nodes[1 - owner];
            other.send(Route::new(address, address), &mad(REQ, other.qp, 0, 3000));
            other.rest();
            assert!(other.got.is_empty());
            assert_eq!(nodes[owner].next().route.destination, address);
        }
    });
}
