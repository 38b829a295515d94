//! Shared receive queues, and XRC.

use std::time::Duration;

use rxe_core::wire::{Body, Position};
use rxe_core::{Limits, Target};

use crate::shared::fixture::*;

fn fill(srq: &Srq, region: &Region, wr_ids: std::ops::Range<u64>) {
    wr_ids.for_each(|wr_id| srq.post(RecvWr { wr_id, sges: &[region.sge(0, 4000)] }).unwrap());
}

fn connect(net: &Net, srq: &Srq) -> (End, End) {
    let cq = net.host(1).cq(1);
    join(End::new(net, 0, RC), End::with(net, 1, RC, [&cq, &cq], Some(srq)))
}

/// An SRQ that holds its four receives, and a connection to it.
fn shared() -> (Net, Srq, End, End) {
    let net = Net::new();
    let srq = net.host(1).srq(4, 7);
    let (a, b) = connect(&net, &srq);
    fill(&srq, &b.memory, 0..4);
    (net, srq, a, b)
}

#[test]
fn qps_take_an_srqs_receives_in_order_and_have_none_of_their_own() {
    let (net, srq, a, b) = shared();
    let (c, d) = connect(&net, &srq);
    assert_eq!([&a, &c, &a].map(|end| end.perform(SEND, 3000)), [Success; 3]);
    assert_eq!(
        [drain(&b.recv_cq), drain(&d.recv_cq)],
        [vec![(0, Success), (2, Success)], vec![(1, Success)]]
    );
    assert_eq!(errno(b.try_receive(9)), libc::EINVAL);
}

#[test]
fn the_limit_event_comes_once_when_fewer_are_left() {
    let (_, srq, a, b) = shared();
    srq.modify(None, Some(3), &Limits::default()).unwrap();
    let events = [(); 3].map(|()| (a.perform(SEND, 8), b.host.events()).1);
    assert_eq!((events, srq.attr().limit), ([vec![], vec![(7, EventKind::SrqLimitReached)], vec![]], 0));
}

#[test]
fn resizing_an_srq_keeps_its_receives() {
    let (_, srq, a, b) = shared();
    let modify = |max_wr, limit| srq.modify(max_wr, limit, &Limits::default());
    assert_eq!(errno(srq.post(RecvWr { wr_id: 4, sges: &[] })), libc::ENOMEM);
    assert_eq!([errno(modify(Some(3), None)), errno(modify(Some(6), Some(7)))], [libc::EINVAL; 2]);
    modify(Some(6), None).unwrap();
    fill(&srq, &b.memory, 4..6);
    (0..6).for_each(|wr_id| a.send(wr_id, 8));
    assert_eq!(b.received(6), all(0..6, Success));
}

#[test]
fn a_failed_qp_flushes_only_the_receive_that_it_had_taken() {
    let (_, srq, _a, b) = shared();
    b.hear(0, Body::Send(Position::First, Extra::None), &[0; 1024]);
    (0..2).for_each(|_| b.move_to(QpState::Error));
    assert_eq!((drain(&b.recv_cq), srq.available()), (vec![(0, Flushed)], 3));
    assert_eq!(b.events(), [EventKind::LastWqeReached]);
}

#[test]
fn every_receive_taken_from_an_srq_completes_whatever_becomes_of_its_qp() {
    let endings: [fn(End); 3] = [
        drop,
        |b| b.move_to(QpState::Reset),
        |mut b| {
            b.move_to(QpState::Error);
            b.move_to(QpState::Reset);
            b.connect(b.net.host(0).ip, b.qp.qpn());
        },
    ];
    for (end, polled_early) in endings.into_iter().flat_map(|end| [(end, 0), (end, 3)]) {
        let (net, srq, a, b) = shared();
        let cq = b.recv_cq.clone();
        (0..3).for_each(|_| _ = a.perform(SEND, 8));
        b.hear(3, Body::Send(Position::First, Extra::None), &[0; 1024]);
        let early = outcomes(&poll(&cq, polled_early));
        end(b);
        assert_eq!([early, drain(&cq)].concat(), [all(0..3, Success), all(3..4, Flushed)].concat());
        fill(&srq, &net.host(1).region(4000, ALL_RIGHTS), 4..8);
        assert_eq!(net.host(1).counters().discarded_wrs, 0);
    }
}

#[test]
fn one_users_full_cq_makes_an_srqs_other_users_wait() {
    let (net, srq, a, b) = shared();
    let (c, _d) = connect(&net, &srq);
    (0..4).for_each(|_| _ = a.perform(SEND, 8));
    c.send(1, 8);
    net.run(Duration::from_secs(5));
    assert_eq!((drain(&c.send_cq), drain(&b.recv_cq)), (vec![], all(0..4, Success)));
    fill(&srq, &b.memory, 4..8);
    assert_eq!(c.sent(1), [(1, Success)]);
}

fn xrc(net: &Net) -> (End, End) {
    let end = |host, kind| End::new(net, host, Setup { kind, ..RC });
    join(end(0, QpType::XrcSend), end(1, QpType::XrcRecv))
}

#[test]
fn one_xrc_connection_reaches_each_srq_of_the_domain() {
    let net = Net::new();
    let (mut a, b) = xrc(&net);
    for wr_id in 0..2 {
        let cq = b.host.cq(4);
        let (srq, number) = b.host.xrc_srq(4, &cq);
        fill(&srq, &b.memory, wr_id..wr_id + 1);
        a.target = Target::Srq(number);
        assert_eq!(
            [SEND, b.write_at(0), b.read_at(0)].map(|operation| a.perform(operation, 3000)),
            [Success; 3]
        );
        assert_eq!(drain(&cq), [(wr_id, Success)]);
    }
}

#[test]
fn an_srq_outside_the_domain_cannot_be_reached() {
    let net = Net::new();
    let (mut a, b) = xrc(&net);
    let (srq, number) = b.host.xrc_srq(4, &b.recv_cq);
    fill(&srq, &b.memory, 0..1);
    b.host.xrcd.remove(number);
    assert_eq!(errno(a.try_send(1, 8)), libc::EINVAL);
    a.target = Target::Srq(number);
    assert_eq!((a.perform(SEND, 8), srq.available()), (RemoteInvalidRequest, 1));
}

#[test]
fn destroying_an_xrc_srq_discards_its_completions_that_wait_and_so_lets_last_wqe_come() {
    let net = Net::new();
    let ((mut a, b), cq) = (xrc(&net), net.host(1).cq(1));
    let (srq, number) = b.host.xrc_srq(4, &cq);
    fill(&srq, &b.memory, 0..4);
    a.target = Target::Srq(number);
    (0..3).for_each(|_| _ = a.perform(SEND, 8));
    b.move_to(QpState::Error);
    assert_eq!(b.events(), []);
    b.host.adapter.destroy_srq(&srq);
    assert_eq!((b.events(), b.host.counters().discarded_wrs), (vec![EventKind::LastWqeReached], 2));
    assert_eq!(drain(&cq), [(0, Success)]);
}
