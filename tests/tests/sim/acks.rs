//! An ACK is asked for only when one is needed.

use std::time::Duration;

use rxe_core::wire::{Body, Syndrome};

use crate::network::LATENCY;
use crate::packets::syndromes;
use crate::shared::fixture::*;

const DEEP: Setup = Setup { depth: 256, timeout: 12, ..RC };
const UNSIGNALED: SendFlags = SendFlags::empty();

/// How many requests and replies it takes until both ends delay their ACKs.
const EXCHANGES: u32 = 17;

/// Returns a pair in which both ends know that the other may delay its ACKs.
fn delaying(setup: Setup) -> (Net, End, End) {
    let (net, a, b) = pair(setup);
    [&a, &b].iter().for_each(|end| end.host.adapter.allow_delayed_acks());
    play_ping_pong(&a, &b);
    (net, a, b)
}

fn play_ping_pong(a: &End, b: &End) {
    for (from, to) in [(a, b), (b, a)].repeat(EXCHANGES as usize) {
        deliver(from, to, SendFlags::SIGNALED);
        assert_eq!(from.sent(1), [(0, Success)]);
    }
}

fn deliver(from: &End, to: &End, flags: SendFlags) {
    to.receive(0);
    from.try_post(0, SEND, 8, flags).unwrap();
    assert_eq!(to.received(1), [(0, Success)]);
}

fn acks(end: &End) -> usize {
    syndromes(&end.packets()).len()
}

fn resends(end: &End) -> u64 {
    end.host.counters().resent_pkts
}

#[test]
fn unsignaled_requests_and_replies_take_one_packet_each_and_never_wait_for_company() {
    let (net, a, b) = delaying(DEEP);
    for _ in 0..1000 {
        b.receive(0);
        let before = net.record().len();
        a.qp.post_or_gather(SendWr { flags: UNSIGNALED, ..SendWr::new(0, SEND, &[]) }).unwrap();
        assert_eq!(net.record().len(), before + 1);
        assert_eq!(b.received(1), [(0, Success)]);
        deliver(&b, &a, UNSIGNALED);
    }
    net.run(Duration::from_secs(1));
    assert!(acks(&a) + acks(&b) < 140 && resends(&a) + resends(&b) == 0, "{} ACKs", acks(&b));
}

#[test]
fn a_program_that_does_not_reply_has_each_ack_sent_before_its_receive_completes() {
    let (net, ..) = delaying(DEEP);
    let (a, b) = pair_on(&net, DEEP);
    for count in 1..=40 {
        deliver(&a, &b, UNSIGNALED);
        assert_eq!(acks(&b), count);
    }
}

#[test]
fn a_signaled_request_has_its_ack_before_its_receive_completes() {
    let (_, a, b) = delaying(DEEP);
    deliver(&a, &b, SendFlags::SIGNALED);
    assert_eq!(syndromes(&b.packets()).last(), Some(&(EXCHANGES, Syndrome::Ack)));
}

#[test]
fn a_delayed_ack_leaves_by_itself_and_before_its_qp_or_its_process_ends() {
    let endings: [fn(End) -> Option<End>; 5] = [
        |b| (b.net.run(Duration::from_millis(2)), Some(b)).1,
        |_| None,
        |b| (b.move_to(QpState::Error), Some(b)).1,
        |b| (b.move_to(QpState::Reset), Some(b)).1,
        |b| b.host.adapter.send_owed_acks().then_some(b),
    ];
    for end in endings {
        let (net, a, b) = delaying(DEEP);
        deliver(&a, &b, UNSIGNALED);
        let (before, qpn) = (net.record().len(), b.qp.qpn());
        assert_eq!(acks(&b), EXCHANGES as usize);
        let _kept = end(b);
        let sent = &net.record()[before..];
        assert!(
            matches!(sent, [ack] if ack.sender == qpn && ack.header.psn == a.psn(EXCHANGES) && matches!(ack.header.body, Body::Ack(_)))
        );
    }
}

/// Twenty connections in one lane, whose far ends have come to owe an ACK one after the other.
fn owing_acks() -> (Net, Vec<(End, End)>) {
    let (net, ..) = delaying(DEEP);
    let cqs = [0, 1].map(|host| net.host(host).cq(256));
    let end = |host: usize| End::with(&net, host, DEEP, [&cqs[host]; 2], None);
    let pairs: Vec<_> = (0..20).map(|_| join(end(0), end(1))).collect();
    pairs.iter().for_each(|(a, b)| play_ping_pong(a, b));
    for (a, b) in &pairs {
        deliver(a, b, UNSIGNALED);
        net.run(Duration::from_micros(20));
    }
    (net, pairs)
}

#[test]
fn the_delayed_acks_of_many_qps_leave_together() {
    let (net, pairs) = owing_acks();
    let before = net.record().len();
    net.run(Duration::from_millis(2));
    let mut times: Vec<_> = net.record()[before..].iter().map(|ack| ack.at).collect();
    assert_eq!(times.len(), pairs.len());
    times.dedup();
    assert!(times.len() <= 2, "{times:?}");
}

#[test]
fn acks_do_not_come_between_the_requests_that_leave_with_them() {
    let (net, pairs) = owing_acks();
    net.stall(1, Duration::from_millis(2));
    for (a, b) in pairs.iter().rev() {
        a.receive(0);
        b.qp.gather(SendWr::new(0, SEND, &[])).unwrap();
    }
    let before = net.record().len();
    net.run(Duration::from_millis(2));
    let are_acks: Vec<_> =
        net.record()[before..].iter().map(|sent| matches!(sent.header.body, Body::Ack(_))).collect();
    assert_eq!(are_acks[..40], [[true; 20], [false; 20]].concat());
}

#[test]
fn a_program_that_never_signals_gets_its_slots_back_without_waiting_for_a_delayed_ack() {
    for depth in [1, 2, 5, 64] {
        let (net, a, b) = delaying(Setup { depth, ..DEEP });
        let start = net.now();
        (0..200).for_each(|_| {
            [(&a, &b), (&b, &a)].into_iter().for_each(|(from, to)| deliver(from, to, UNSIGNALED))
        });
        assert_eq!(net.now() - start, 400 * LATENCY);
    }
}

#[test]
fn a_peer_that_does_not_say_that_it_delays_acks_is_always_asked() {
    let (net, a, b) = pair(DEEP);
    a.host.adapter.allow_delayed_acks();
    (0..20)
        .for_each(|_| [(&a, &b), (&b, &a)].into_iter().for_each(|(from, to)| deliver(from, to, UNSIGNALED)));
    net.run(Duration::from_secs(1));
    let mut sends = a.headers().into_iter().filter(|header| matches!(header.body, Body::Send(..)));
    assert!(sends.all(|header| header.ack_request) && resends(&a) + resends(&b) == 0);
}

#[test]
fn a_lost_request_that_asked_for_no_ack_is_sent_again() {
    let (net, a, b) = delaying(DEEP);
    net.lose(1, |header| !header.ack_request);
    deliver(&a, &b, UNSIGNALED);
    assert_eq!(resends(&a), 1);
}
