mod dead_hosts;
mod offloads;
mod refusals;

use std::io::Read;
use std::net::UdpSocket;

use socket2::{Domain, Protocol, Socket, Type};
use urxe_net::{Io, QP_RANGE, Route};

use crate::fixture::*;
use crate::neighbour::Neighbour;

/// A near node and a far one, each of which has resolved the other's addresses.
fn hosts(io: Io) -> (Node, Node) {
    let (mut far, mut near) = (far_host(io), Node::on(Some("near"), io));
    warm_up(&mut near, &mut far);
    for (from, to) in [(NEAR_V4, FAR_V4), (ip("fd00::1"), ip("fd00::2"))] {
        near.send(Route::new(from, to), &packet(far.qp, 0, 16));
        far.next();
    }
    (near, far)
}

#[test]
fn a_datagram_arrives_with_its_ip_header() {
    on_each_back_end(|io| {
        let mut node = Node::open(io);
        for address in [V4, V6] {
            let plain = Route::new(address, address);
            // A socket keeps the hop limit of its first send, and others must still get their own.
            let marked = Route { traffic_class: 0xb9, hop_limit: 7, ..plain };
            for route in [marked, plain, marked] {
                let sent = packet(node.qp, 1, 100);
                node.send(route, &sent);
                let got = node.next();
                assert_eq!((got.route, got.source.port(), got.bytes), (route, port_of(node.qp), sent));
            }
        }
    });
}

#[test]
fn equal_datagrams_travel_as_one_batch() {
    on_each_back_end(|io| {
        let mut node = Node::open(io);
        for address in [V4, V6] {
            let sent: Vec<_> = (0..15).map(|i| packet(node.qp, i, if i < 14 { 4112 } else { 20 })).collect();
            sent.iter().for_each(|bytes| _ = node.queue(Route::new(address, address), bytes));
            node.sender.flush();
            for bytes in sent {
                let got = node.next();
                assert_eq!((got.batch, got.bytes), (15, bytes));
            }
        }
    });
}

#[test]
fn a_batch_ends_at_a_change_of_size_route_or_process() {
    isolated(|| {
        let mut node = Node::open(Io::Sockets);
        let (qp, marked) = (node.qp, Route { traffic_class: 4, ..local() });
        let cases = [
            (local(), qp, 100, 0),
            (local(), qp + 1, 100, 1),
            (local(), qp, 50, 2),
            (local(), qp, 50, 0),
            (local(), qp, 100, 0),
            (marked, qp, 100, 0),
            (marked, qp + QP_RANGE, 100, 0),
            (local(), 1, 100, 0),
            (local(), 1, 100, 0),
        ];
        for (i, (route, qp, len, id)) in cases.into_iter().enumerate() {
            assert_eq!(node.queue(route, &packet(qp, 0, len)), id, "case {i}");
        }
    });
}

#[test]
fn room_that_is_not_committed_is_not_sent() {
    isolated(|| {
        let mut node = Node::open(Io::Sockets);
        node.queue(local(), &packet(node.qp, 1, 100));
        node.sender.reserve(&local(), node.qp, 40, 0);
        assert_eq!(node.queue(local(), &packet(node.qp, 2, 100)), 1);
        node.sender.flush();
        assert_eq!([node.next().bytes, node.next().bytes], [1, 2].map(|serial| packet(node.qp, serial, 100)));
    });
}

#[test]
fn order_holds_while_callers_and_the_waiter_take_turns() {
    on_each_back_end(|io| {
        let (mut node, mut random) = (Node::open(io), fastrand::Rng::with_seed(1));
        let mut sent = std::collections::VecDeque::new();
        for round in 0..400 {
            let usual = random.usize(12..1100);
            for i in 0..random.u32(..70) {
                let len = if random.u8(..3) == 0 { random.usize(12..1100) } else { usual };
                sent.push_back(packet(node.qp, round * 100 + i, len));
                node.queue(local(), &sent[sent.len() - 1]);
            }
            node.sender.flush();
            while node.got.len() < sent.len() {
                match random.u8(..4) {
                    0 => _ = node.receiver.poll(&mut record(&mut node.got)),
                    1 => node.waiter.stop_receiving(&mut node.receiver, &mut record(&mut node.got)),
                    2 => node.waiter.stand_by(Some(std::time::Duration::ZERO)),
                    _ => _ = node.step(LIMIT),
                }
            }
            assert!(node.got.drain(..).map(|got| got.bytes).eq(sent.drain(..)), "round {round}");
        }
    });
}

#[test]
fn order_holds_while_a_spin_meets_small_packets_and_bulk_by_turns() {
    on_each_back_end(|io| {
        let (mut node, mut random) = (Node::open(io), fastrand::Rng::with_seed(1));
        let mut sent = Vec::new();
        for _ in 0..2000 {
            let first = sent.len();
            let (count, len) = if random.u8(..20) == 0 { (random.u32(2..40), 1024) } else { (1, 64) };
            for _ in 0..count {
                sent.push(packet(node.qp, sent.len() as u32, len));
                node.queue(local(), &sent[sent.len() - 1]);
                if random.u8(..16) == 0 {
                    node.sender.flush();
                }
            }
            node.sender.flush();
            let start = std::time::Instant::now();
            while node.got.len() <= first {
                assert!(start.elapsed() < LIMIT, "packet {first} does not come");
                node.waiter.peek();
                node.waiter.deliver(&mut node.receiver, &mut record(&mut node.got));
            }
        }
        while node.got.len() < sent.len() {
            node.step(LIMIT);
        }
        assert!(node.got.drain(..).map(|got| got.bytes).eq(sent));
    });
}

#[test]
fn every_poll_reads_every_socket_even_while_the_ring_has_receives_on_them() {
    on_each_back_end(|io| {
        let mut node = Node::open(io);
        for address in [V4, V6, V4, V6] {
            node.send(Route::new(address, address), &packet(node.qp, 0, 16));
            node.next();
            node.send(Route::new(address, address), &packet(node.qp, 1, 16));
            let mut readiness = [rustix::event::PollFd::from_borrowed_fd(
                node.port.readiness(),
                rustix::event::PollFlags::IN,
            )];
            assert_eq!(rustix::event::poll(&mut readiness, LIMIT.try_into().ok().as_ref()), Ok(1));
            assert_eq!(node.receiver.poll(&mut record(&mut node.got)), 1);
            assert_eq!(node.next().serial(), 1);
        }
    });
}

#[test]
fn the_wire_carries_the_promised_identifications() {
    isolated(|| {
        let mut far = far_host(Io::Sockets);
        let capture =
            within(&far.home, || Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::UDP)).unwrap());
        // The batch is then cut up before the link, as for a card with no offload.
        shell("ip link set near gso_max_segs 1");
        let mut near = Node::on(Some("near"), Io::Sockets);
        warm_up(&mut near, &mut far);
        let route = Route::new(NEAR_V4, FAR_V4);
        let ids: Vec<_> = (0..70).map(|i| near.queue(route, &packet(far.qp, 100 + i, 200))).collect();
        near.sender.flush();
        assert_eq!(ids, (0..64).chain(0..6).collect::<Vec<_>>());

        let source_port = u32::from(near.sender.reserve(&route, far.qp, 200, SOURCE_QP).source_port);
        capture.set_read_timeout(Some(LIMIT)).unwrap();
        let frames = std::iter::repeat_with(|| {
            let mut frame = vec![0; 2000];
            let len = (&capture).read(&mut frame).unwrap();
            frame.truncate(len);
            frame
        });
        for (id, frame) in ids.into_iter().zip(frames.filter(|frame| frame.len() == 228)) {
            let dont_fragment = 0x4000;
            assert_eq!(word(&frame, 4), u32::from(id) << 16 | dont_fragment);
            assert_eq!((frame[1], frame[8], word(&frame, 20)), (2, 64, source_port << 16 | u32::from(PORT)));
        }
    });
}

#[test]
fn a_datagram_over_the_mtu_is_reported_and_gso_stays_on() {
    isolated(|| {
        shell("ip link set lo mtu 1500");
        let mut node = Node::open(Io::Sockets);
        for route in [local(), Route::new(V6, V6)] {
            for (tag, len) in [(1, 2000), (2, 2000), (3, 3000)] {
                node.queue(route, &packet(node.qp, tag, len));
            }
            node.send(Route { hop_limit: 9, ..route }, &packet(node.qp, 4, 1000));
            assert_eq!(
                std::iter::from_fn(|| node.sender.take_oversized()).collect::<Vec<_>>(),
                [1, 2, 3].map(|tag| SOURCE_QP + tag)
            );
            assert_eq!(node.next().serial(), 4);
        }
        assert!(node.port.has_gso());
    });
}

#[test]
fn odd_datagrams_from_other_senders_do_no_harm() {
    on_each_back_end(|io| {
        let mut node = Node::open(io);
        let stranger = UdpSocket::bind((V6, 0)).unwrap();
        // SAFETY: the option is one `int`.
        let no_checksum = unsafe {
            let fd = std::os::fd::AsRawFd::as_raw_fd(&stranger);
            libc::setsockopt(fd, libc::SOL_UDP, libc::UDP_NO_CHECK6_TX, [1i32].as_ptr().cast(), 4)
        };
        assert_eq!(no_checksum, 0);
        let swallowed = [vec![], packet(0, 0, 12), packet(0, 0, 20)];
        let delivered = [vec![1], packet(1, 0, 30), packet(0xff_ffff, 0, 16), packet(node.qp, 0, 65_000)];
        for port in [PORT, port_of(node.qp)] {
            for datagram in swallowed.iter().chain(&delivered) {
                stranger.send_to(datagram, (V6, port)).unwrap();
            }
            delivered.iter().for_each(|sent| assert_eq!(node.next().bytes, *sent));
        }
    });
}

#[test]
fn each_local_member_of_a_group_gets_one_copy() {
    on_each_back_end(|io| {
        let _bystander = Neighbour::start(io);
        let mut nodes = [Node::open(io), Node::open(io)];
        for route in [Route::new(V4, ip("239.1.2.3")), Route::new(V6, ip("ff0e::123"))] {
            let group = route.destination;
            [0, 1, 1].into_iter().for_each(|i| nodes[i].port.join(group).unwrap());
            nodes[1].port.leave(group);
            (1..=2).for_each(|serial| nodes[0].send(route, &packet(0xff_ffff, serial, 64)));
            for node in &mut nodes {
                assert_eq!(
                    [node.next(), node.next()].map(|got| (got.route, got.serial())),
                    [(route, 1), (route, 2)]
                );
            }
            nodes[1].port.leave(group);
            nodes[0].send(route, &packet(0xff_ffff, 3, 64));
            assert_eq!(nodes[0].next().serial(), 3);
            nodes[1].rest();
            assert!(nodes[1].got.is_empty());
        }
        assert_eq!(nodes[0].port.join(V4).unwrap_err().errno(), libc::EINVAL);
    });
}
