//! Which of several polling threads does a lane's work.

use std::num::NonZero;
use std::time::Duration;

use rxe_core::Instant;
use rxe_core::wire::{Body, Header, Position, Segments, Service};
use urxe_runtime::adapter::Poller;

use crate::network::{Frame, envelope};
use crate::shared::fixture::*;
use crate::shared::forge::packet;

/// Two ends of one host, each in its own lane and with a thread that has just polled it.
fn polled_ends() -> [(End, Poller); 2] {
    let net = Net::seeded(2, 2, false);
    [1, 2].map(|thread| {
        let (_, end) = pair_on(&net, RC);
        let poller = Poller::new(NonZero::new(thread).unwrap(), &end.recv_cq.core);
        end.host.adapter.progress_for(poller, net.now());
        (end, poller)
    })
}

/// Has `poller` take writes for `end` from the socket. Each puts the low byte of its number in place.
fn take(poller: Poller, end: &End, numbers: std::ops::Range<u32>, now: Instant) {
    let (route, mut batch) = (end.route_from_peer(), end.host.adapter.receiving_for(poller, now));
    for number in numbers {
        let body = Body::Write(Position::Only, Some(end.reth(0, 1)), None);
        let header = Header::new(Service::Rc, end.qp.qpn(), end.psn(number), body);
        let frame = Frame::sealed(route, packet(&header, &[(number + 1) as u8]));
        batch.packets(&envelope(route), Segments::one(0, &frame.bytes), |_| {});
    }
    drop(batch);
    end.host.adapter.progress_for(poller, now);
}

#[test]
fn a_packet_is_left_to_the_thread_that_polls_for_its_qp() {
    let [(_, other), (end, own)] = polled_ends();
    take(other, &end, 0..1, end.net.now());
    assert_eq!(end.memory.read(0, 1), [0]);
    end.host.adapter.progress_for(own, end.net.now());
    assert_eq!(end.memory.read(0, 1), [1]);
}

#[test]
fn what_was_left_to_a_thread_that_has_stopped_polling_is_due_and_done_by_another() {
    let [(_, other), (end, _)] = polled_ends();
    take(other, &end, 0..1, end.net.now());
    assert!(end.host.adapter.deadline() <= end.net.now());
    end.host.adapter.progress_for(other, end.net.now() + Duration::from_millis(1));
    assert_eq!(end.memory.read(0, 1), [1]);
}

#[test]
fn a_backlog_is_bounded_and_neither_loses_nor_reorders() {
    let [(_, other), (end, own)] = polled_ends();
    (0..100).for_each(|batch| take(other, &end, batch * 200..(batch + 1) * 200, end.net.now()));
    assert!(end.host.counters().rcvd_pkts > 15_000);
    end.host.adapter.progress_for(own, end.net.now());
    let counters = end.host.counters();
    assert_eq!((counters.rcvd_pkts, counters.out_of_seq_request), (20_000, 0));
    assert_eq!(end.qp.query().unwrap().rq_psn, end.psn(20_000));
}
