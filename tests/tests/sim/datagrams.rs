//! UD and UC.

use rxe_core::wire::{Body, Position};

use crate::shared::fixture::*;

#[test]
fn an_ipv4_datagram_starts_with_twenty_zeros_and_its_ip_header() {
    let (_, a, b) = pair(UD);
    b.memory.write(0, &[0xff; 40]);
    b.receive(1);
    a.send(1, 100);
    let Completion { byte_len, source_qpn, .. } = b.wait(&b.recv_cq, 1)[0];
    assert_eq!((byte_len, source_qpn, b.memory.read(0, 20)), (140, Some(a.qp.qpn()), vec![0; 20]));
    let len = 20 + 8 + 12 + 8 + 100 + 4;
    assert_eq!(
        b.memory.read(20, 20),
        [0x45, 2, 0, len, 0, 0, 0x40, 0, 64, 17, 0xb6, 0x4f, 192, 0, 2, 1, 192, 0, 2, 2]
    );
}

#[test]
fn an_ipv6_datagram_starts_with_its_ip_header() {
    let (a, b) = pair_on(&Net::seeded(0, 2, true), UD);
    b.receive(1);
    a.send(1, 100);
    b.received(1);
    assert_eq!(b.memory.read(0, 12), [0x60, 0x20, 0, 0, 0, 8 + 12 + 8 + 100 + 4, 17, 64, 0x20, 1, 0xd, 0xb8]);
    assert_eq!([b.memory.read(23, 1), b.memory.read(39, 1)], [[1], [2]]);
}

#[test]
fn a_wrong_qkey_is_dropped_and_a_controlled_one_stands_for_the_senders_own() {
    let (net, mut a, b) = pair(UD);
    b.receive(1);
    let arrived = [QKEY + 1, 1 << 31].map(|qkey| {
        a.target = a.host.target(b.host.ip, b.qp.qpn(), qkey);
        a.send(1, 8);
        net.settle();
        drain(&b.recv_cq).len()
    });
    assert_eq!((arrived, b.host.counters().qkey_violations), ([0, 1], 1));
}

#[test]
fn a_datagrams_send_completes_before_the_post_returns() {
    let (_, a, _b) = pair(UD);
    a.send(1, 8);
    assert_eq!(drain(&a.send_cq), [(1, Success)]);
}

#[test]
fn a_datagram_longer_than_the_mtu_is_not_sent() {
    let (_, a, _b) = pair(UD);
    assert_eq!(
        [4097, 4096].map(|len| (a.perform(SEND, len), a.packets().len())),
        [(Success, 0), (Success, 1)]
    );
}

#[test]
fn a_message_too_long_for_its_receive_is_dropped_and_leaves_that_to_the_next() {
    for (setup, room) in [(UD, 139), (UC, 99)] {
        let (_, a, b) = pair(setup);
        b.qp.post_recv(RecvWr { wr_id: 1, sges: &[b.memory.sge(0, room)] }).unwrap();
        a.send(1, 100);
        a.send(2, 99);
        let received = b.wait(&b.recv_cq, 1)[0];
        assert_eq!((received.wr_id, received.status, received.byte_len), (1, Success, room));
    }
}

#[test]
fn with_no_receive_a_message_is_dropped_and_counted() {
    for setup in [UC, UD] {
        let (net, a, b) = pair(setup);
        a.send(1, 3000);
        net.settle();
        b.receive(1);
        a.send(2, 8);
        assert_eq!((b.wait(&b.recv_cq, 1)[0].byte_len % 40, b.host.counters().out_of_buffer), (8, 1));
        assert_eq!(b.packets(), []);
    }
}

#[test]
fn uc_drops_a_message_with_a_hole_and_uses_its_receive_for_the_next() {
    for lost in [Position::First, Position::Middle, Position::Last] {
        let (net, a, b) = pair(UC);
        net.lose(1, move |header| header.body == Body::Send(lost, Extra::None));
        (1..3).for_each(|wr_id| b.receive(wr_id));
        [3000, 2500].into_iter().for_each(|len| a.send(0, len));
        net.settle();
        assert!(matches!(
            poll(&b.recv_cq, 2)[..],
            [Completion { wr_id: 1, byte_len: 2500, status: Success, .. }]
        ));
    }
}

#[test]
fn uc_drops_a_write_that_breaks_an_access_rule_and_carries_on() {
    let (net, a, b) = pair(UC);
    a.memory.write(0, &[1; 8]);
    assert_eq!([1 << 16, 0].map(|offset| a.perform(b.write_at(offset), 8)), [Success; 2]);
    net.settle();
    assert_eq!((b.memory.read(0, 8), b.state()), (vec![1; 8], QpState::Rts));
}
