use std::net::{SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};
use urxe_net::{Config, Io, Notice, Port, QP_RANGE, Route};

use crate::fixture::*;
use crate::neighbour::{Neighbour, from, signer, taker};

const REQ: u16 = 0x10;
const REJ: u16 = 0x12;
const REP: u16 = 0x13;
const SIDR_REQ: u16 = 0x17;
const SIDR_REP: u16 = 0x18;

/// A node, and the routes by which it reaches the neighbours that it starts.
struct Site {
    node: Node,
    io: Io,
    netdev: &'static str,
    routes: [Route; 2],
}

impl Site {
    fn one_host(io: Io) -> Site {
        Site { node: Node::open(io), io, netdev: "", routes: [local(), Route::new(V6, V6)] }
    }

    /// The node is on the far host.
    fn two_hosts(io: Io) -> Site {
        let mut node = far_host(io);
        warm_up(&mut Node::on(Some("near"), Io::Sockets), &mut node);
        let routes = [Route::new(FAR_V4, NEAR_V4), Route::new(ip("fd00::2"), ip("fd00::1"))];
        Site { node, io, netdev: "near", routes }
    }

    fn start(&self, service: u32) -> Neighbour {
        Neighbour::with(self.io, self.netdev, service)
    }

    /// Checks delivery on each route, with no second attempt.
    fn reaches(&mut self, datagram: &[u8], qp: u32) {
        self.routes
            .into_iter()
            .for_each(|route| assert_eq!(taker(&mut self.node, route, datagram.into()), qp));
    }

    fn reaches_qp(&mut self, qp: u32) {
        self.reaches(&packet(qp, 0, 32), qp);
    }

    /// Sends again as a transport would.
    fn comes_to_reach(&mut self, datagram: &[u8], qp: u32) {
        for route in self.routes {
            let mut last = Instant::now() - LIMIT;
            self.node.until(|node| {
                if last.elapsed() > Duration::from_millis(10) {
                    node.send(route, &from(node.qp, datagram.into()));
                    last = Instant::now();
                }
                node.got.drain(..).find(|got| signer(got) == qp && got.route.source == route.destination)
            });
        }
    }

    /// Starts neighbours all at once.
    fn crowd(&self, count: usize) -> Vec<Neighbour> {
        let (name, io, netdev) = (std::thread::current().name().unwrap().to_owned(), self.io, self.netdev);
        let (started, neighbours) = std::sync::mpsc::channel();
        for _ in 0..count {
            let started = started.clone();
            // A neighbour lives no longer than the thread that started it.
            let start = move || {
                started.send(Neighbour::with(io, netdev, 0)).unwrap();
                std::thread::sleep(LIMIT * 6);
            };
            std::thread::Builder::new().name(name.clone()).spawn(start).unwrap();
        }
        neighbours.iter().take(count).collect()
    }
}

/// Runs `test` on one host, and then from another.
fn at_each_site(test: impl Fn(Site)) {
    on_each_back_end(|io| {
        test(Site::one_host(io));
        test(Site::two_hosts(io));
        shell("ip link delete near 2> /dev/null || true");
    });
}

fn each_device_gets_its_own(mut site: Site) {
    let neighbours = [1, 2, 3].map(|service| site.start(service));
    for (service, neighbour) in (1..).zip(&neighbours) {
        let (own, id) = (site.node.qp, 0xab00_0000 | neighbour.qp);
        site.reaches_qp(neighbour.qp);
        let messages = [
            mad(REQ, own, 0, service),
            mad(SIDR_REQ, own, 0, service),
            mad(REP, own, id, 0),
            mad(REJ, own, id, 0),
            mad(SIDR_REP, id, own, 0),
            vendor_mad(own, neighbour.qp),
        ];
        messages.iter().for_each(|message| site.reaches(message, neighbour.qp));
    }
}

#[test]
fn datagrams_and_cm_messages_find_their_device() {
    at_each_site(each_device_gets_its_own);
}

#[test]
fn forwarding_alone_is_enough() {
    at_each_site(|site| {
        ignore(libc::SYS_setsockopt, Some(libc::SO_ATTACH_REUSEPORT_CBPF));
        each_device_gets_its_own(site);
    });
}

#[test]
fn the_withdrawal_of_a_request_reaches_its_listener() {
    at_each_site(|mut site| {
        let neighbours = [1, 2, 3].map(|service| site.start(service));
        // Other implementations do not name the service.
        let service = if site.netdev.is_empty() { 2 } else { 0 };
        site.comes_to_reach(&mad(REJ, site.node.qp, 0, service), neighbours[1].qp);
    });
}

#[test]
fn what_nobody_owns_is_taken_by_a_device_that_can_reject_it() {
    at_each_site(|mut site| {
        let neighbour = site.start(7);
        let taker = if site.netdev.is_empty() { site.node.qp } else { neighbour.qp };
        site.reaches(&mad(REQ, site.node.qp, 0, 8), taker);
        if !site.netdev.is_empty() {
            let dead = Node::open(Io::Sockets).qp;
            site.reaches(&mad(REP, site.node.qp, dead, 0), taker);
        }
    });
}

#[test]
fn a_batch_for_two_devices_is_split() {
    on_each_back_end(|io| {
        let mut site = Site::two_hosts(io);
        let neighbours = [site.start(0), site.start(0)];
        let qps = [0, 1, 1, 0].map(|i| neighbours[i].qp);
        let node = &mut site.node;
        for (serial, qp) in (0..).zip(qps) {
            let datagram = from(node.qp, packet(qp, serial, 32));
            node.sender.reserve(&site.routes[0], qps[0], 32, 0).bytes.copy_from_slice(&datagram);
            node.sender.commit();
        }
        node.sender.flush();
        let mut takers = qps.map(|_| node.next()).map(|got| (got.serial(), signer(&got)));
        takers.sort();
        assert_eq!(takers.map(|(_, qp)| qp), qps);
        shell("ip link delete near");
    });
}

#[test]
fn nothing_depends_on_a_stopped_neighbour() {
    at_each_site(|mut site| {
        let stopped = [(); 3].map(|()| site.start(0));
        stopped.iter().for_each(Neighbour::stop);
        let server = site.start(7);
        // The kernel's steering learns of a claim a moment after it is made.
        site.comes_to_reach(&mad(REQ, 0, 0, 7), server.qp);
        site.node.rest();
        site.node.got.clear();
        for _ in 0..20 {
            site.reaches_qp(server.qp);
            for message in [
                mad(REQ, 0, 0, 7),
                mad(REP, 0, server.qp, 0),
                mad(SIDR_REP, server.qp, 0, 0),
                vendor_mad(0, server.qp),
            ] {
                site.reaches(&message, server.qp);
            }
        }
        stopped.iter().for_each(Neighbour::resume);
        stopped.iter().for_each(|neighbour| site.comes_to_reach(&packet(neighbour.qp, 0, 32), neighbour.qp));
    });
}

#[test]
fn a_request_for_a_stopped_listener_waits_for_it() {
    isolated(|| {
        let listener = Neighbour::with(Io::Auto, "", 7);
        listener.stop();
        let mut node = Node::open(Io::Auto);
        assert_eq!(node.port.claim_service(7, Some(V4)).unwrap_err().errno(), libc::EADDRNOTAVAIL);
        (0..100).for_each(|_| node.send(local(), &from(node.qp, mad(REQ, node.qp, 0, 7))));
        node.send(local(), &packet(node.qp, 1, 16));
        assert_eq!(node.next().serial(), 1);
        listener.resume();
        (0..100).for_each(|_| assert_eq!(signer(&node.next()), listener.qp));
    });
}

#[test]
fn no_coming_or_going_costs_a_packet_on_one_host() {
    on_each_back_end(|io| {
        // The node and its neighbours are on the near host.
        let Site { node: _far, .. } = Site::two_hosts(io);
        for (netdev, address) in [("", V4), ("near", NEAR_V4)] {
            let node = Node::on(Some(netdev).filter(|name| !name.is_empty()), io);
            let mut site = Site { node, io, netdev, routes: [Route::new(address, address); 2] };
            let mut neighbours: Vec<_> = (0..4).map(|_| site.start(0)).collect();
            for round in 0..8 {
                drop(neighbours.remove(round % 3));
                neighbours.iter().for_each(|neighbour| site.reaches_qp(neighbour.qp));
                neighbours.push(site.start(0));
                neighbours.iter().for_each(|neighbour| site.reaches_qp(neighbour.qp));
            }
        }
        shell("ip link delete near");
    });
}

#[test]
fn steering_is_repaired_after_each_death_without_a_stopped_neighbours_help() {
    on_each_back_end(|io| {
        let mut site = Site::two_hosts(io);
        // Stopped processes would swallow their share of whatever is not steered.
        let stopped = [(); 3].map(|()| site.start(0));
        stopped.iter().for_each(Neighbour::stop);
        let mut neighbours: Vec<_> = (0..6).map(|_| site.start(0)).collect();
        for round in 0..6 {
            drop(neighbours.remove(round % neighbours.len()));
            neighbours.extend((round % 2 == 0).then(|| site.start(0)));
            neighbours
                .iter()
                .for_each(|neighbour| site.comes_to_reach(&packet(neighbour.qp, 0, 32), neighbour.qp));
        }
        shell("ip link delete near");
    });
}

#[test]
fn the_device_that_moves_is_reached_though_all_others_are_stopped() {
    on_each_back_end(|io| {
        // The last of 4 watches all others, and the last of 12 does not.
        for count in [4, 12] {
            let mut site = Site::two_hosts(io);
            let mut others: Vec<_> = (1..count).map(|_| site.start(0)).collect();
            let last = site.start(0);
            others.iter().for_each(Neighbour::stop);
            for leaver in [1, 0] {
                drop(others.remove(leaver));
                // The kernel's hash could send one flow to the right socket by chance, but hardly all of these.
                for _ in 0..10 {
                    let flow = within(&site.node.home, || UdpSocket::bind((FAR_V4, 0)).unwrap());
                    let datagram = from(site.node.qp, packet(last.qp, 0, 32));
                    site.node.until(|node| {
                        flow.send_to(&datagram, (NEAR_V4, PORT)).unwrap();
                        node.got.pop_front()
                    });
                    site.node.rest();
                    site.node.got.clear();
                }
            }
            shell("ip link delete near");
        }
    });
}

#[test]
fn devices_that_start_at_once_are_reached_at_once() {
    at_each_site(|mut site| {
        let neighbours = site.crowd(24);
        neighbours.iter().for_each(|neighbour| site.reaches_qp(neighbour.qp));
    });
}

#[test]
fn a_watched_neighbours_going_is_noticed_whether_it_ran_or_not() {
    on_each_back_end(|io| {
        let mut node = Node::open(io);
        for (is_stopped, is_dead) in [(false, false), (true, false), (false, true)] {
            let mut neighbour = Some(Neighbour::start(io));
            let qp_range = neighbour.as_ref().unwrap().qp / QP_RANGE * QP_RANGE;
            neighbour.iter().filter(|_| is_stopped).for_each(Neighbour::stop);
            neighbour.take_if(|_| is_dead);
            node.port.watch_neighbour(V4, qp_range);
            if neighbour.is_some() {
                node.rest();
                assert_eq!(node.waiter.next_notice(), None);
            }
            drop(neighbour);
            assert_eq!(node.next_notice(), Notice::NeighbourGone { qp_range });
        }
    });
}

#[test]
fn jobs_on_different_udp_ports_stay_apart() {
    isolated(|| {
        let (mut node, other) = (Node::open(Io::Auto), Config { udp_port: PORT + 1, ..Config::default() });
        let (_claim, (other, _receiver)) =
            (node.port.claim_service(7, None).unwrap(), Port::open(&other).unwrap());
        let (_same_port, mut sender) = (other.claim_service(7, None).unwrap(), other.sender());
        sender.reserve(&local(), node.qp, 16, 0).bytes.copy_from_slice(&packet(node.qp, 1, 16));
        sender.commit();
        sender.flush();
        node.send(local(), &packet(node.qp, 2, 16));
        assert_eq!(node.next().serial(), 2);
    });
}

fn bind_udp(address: SocketAddr, reuse_address: bool, reuse_port: bool) -> std::io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    socket.set_reuse_address(reuse_address)?;
    socket.set_reuse_port(reuse_port)?;
    socket.bind(&address.into()).map(|()| socket)
}

#[test]
fn no_other_socket_can_have_a_devices_port_or_speak_for_a_neighbour() {
    isolated(|| {
        let mut node = Node::open(Io::Auto);
        for address in [V4, V6, ip("0.0.0.0"), ip("::")] {
            assert!(bind_udp((address, port_of(node.qp)).into(), true, true).is_err());
        }
        // A tunnel from 127.0.0.1 to itself.
        let ends = [[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 127, 0, 0, 1]; 2];
        let tunnel =
            [&[0xfe, 0, 0, 0, 0, 0, 0, 0], ends.as_flattened(), &[1; 6], &packet(node.qp, 1, 16)].concat();
        UdpSocket::bind((V4, 0)).unwrap().send_to(&tunnel, (V4, port_of(node.qp))).unwrap();
        node.send(local(), &packet(node.qp, 2, 16));
        assert_eq!(node.next().serial(), 2);
    });
}

#[test]
fn further_ranges_are_distinct_and_reach_their_owner() {
    isolated(|| {
        let (_neighbour, mut node) = (Neighbour::start(Io::Auto), Node::open(Io::Auto));
        let ranges: std::collections::BTreeSet<u32> =
            (0..20).map(|_| node.port.claim_qp_range().unwrap()).collect();
        assert_eq!(ranges.len(), 20);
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
                let errno = if [a, b] == [Some(V4); 2] { libc::EADDRINUSE } else { libc::EADDRNOTAVAIL };
                assert_eq!(refusal, conflict.then_some(errno), "{first:?} {second:?} {rival}");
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
            "ip link add name if0 type veth peer name if1; ip address add 10.0.0.1/24 dev if0; ip address add 10.0.1.1/24 dev if1
             echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6; ip link set if0 up; ip link set if1 up",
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
        let many = (2700..=3000).map(|service| nodes[0].port.claim_service(service, Some(V4)).unwrap());
        let _claims: Vec<_> = many.chain([nodes[1].port.claim_service(3000, Some(V6)).unwrap()]).collect();
        for (owner, address) in [(0, V4), (1, V6)] {
            let other = &mut nodes[1 - owner];
            other.send(Route::new(address, address), &mad(REQ, other.qp, 0, 3000));
            other.rest();
            assert!(other.got.is_empty());
            assert_eq!(nodes[owner].next().route.destination, address);
        }
    });
}
