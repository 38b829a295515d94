//! What a receiver learns about its own backlog.

use std::time::{Duration, Instant};

use urxe_net::Route;

use crate::fixture::*;

#[test]
fn a_datagram_tells_how_long_it_has_waited() {
    on_each_back_end(|io| {
        let (mut node, pause) = (Node::open(io), Duration::from_millis(20));
        // The kernel starts to stamp arrivals a moment after the first socket asks.
        node.rest();
        for route in [local(), Route::new(V6, V6)] {
            let start = Instant::now();
            (0..3).for_each(|serial| _ = node.queue(route, &packet(node.qp, serial, 100)));
            node.send(route, &vendor_mad(0, node.qp));
            std::thread::sleep(pause);
            for got in [(); 4].map(|()| node.next()) {
                assert!((pause..=start.elapsed()).contains(&got.waited), "{:?}", got.waited);
            }
        }
    });
}

#[test]
fn only_the_first_datagram_after_an_overflow_tells_of_it() {
    on_each_back_end(|io| {
        let mut node = Node::open(io);
        for route in [local(), Route::new(V6, V6), local()] {
            let count = node.port.receive_buffer() / 60_000 + 5;
            (0..count).for_each(|_| node.send(route, &packet(node.qp, 0, 60_000)));
            node.receiver.drain(&mut record(&mut node.got));
            assert!(node.got.len() < count && node.got.drain(..).all(|got| !got.follows_overflow));
            // A datagram for QP 0 is not delivered, and must not take the news with it.
            std::net::UdpSocket::bind((route.source, 0))
                .and_then(|stranger| stranger.send_to(&packet(0, 0, 16), (route.source, port_of(node.qp))))
                .unwrap();
            (0..2).for_each(|serial| node.send(route, &packet(node.qp, serial, 100)));
            assert_eq!([(); 2].map(|()| node.next().follows_overflow), [true, false]);
        }
    });
}
