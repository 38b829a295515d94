//! Reordering is not loss.

use std::time::Duration;

use rxe_core::wire::{Body, Header, Nak, Position, Service, Syndrome};

use crate::network::{Bottleneck, Faults, Frame};
use crate::packets::{agreed_pair, strange_pair, syndromes};
use crate::shared::fixture::*;
use crate::shared::forge::packet;

const BULK: Setup = Setup { mtu: Mtu::Mtu4096, memory: 8 << 20, rd_atomic: 16, ..RC };

/// Injects into `b` a write of `len` bytes at offset `number`. Each byte is `number` + 1.
fn inject(b: &End, number: u32, len: usize) {
    let body = Body::Write(Position::Only, Some(b.reth(number.into(), len as u32)), None);
    let header = Header { ack_request: true, ..Header::new(Service::Rc, b.qp.qpn(), b.psn(number), body) };
    b.net.inject(Frame::sealed(b.route_from_peer(), packet(&header, &vec![(number + 1) as u8; len])));
}

/// How many packets with data it takes to move 8 MiB.
fn packets_for((net, a, b): (Net, End, End), reads: bool, faults: Faults) -> usize {
    net.set_bottleneck(Bottleneck::SLOW);
    net.set_faults(faults);
    let (source, target) = if reads { (&b, &a) } else { (&a, &b) };
    source.memory.write(0, &noise(1, 8 << 20));
    let before = source.packets().len();
    assert_eq!(a.perform(if reads { b.read_at(0) } else { b.write_at(0) }, 8 << 20), Success);
    assert!(target.memory.read(0, 8 << 20) == noise(1, 8 << 20));
    source.packets()[before..].iter().filter(|(_, body)| !matches!(body, Body::Ack(_))).count()
}

#[test]
fn requests_and_responses_that_overtake_each_other_are_not_sent_again() {
    for reads in [false, true] {
        for pair in [strange_pair, agreed_pair] {
            assert_eq!(packets_for(pair(BULK), reads, Faults { reordering: 0.5, ..Faults::default() }), 2048);
        }
    }
}

#[test]
fn early_requests_are_executed_in_order_and_not_before_their_turn() {
    let (net, _a, b) = strange_pair(RC);
    [2, 1].into_iter().for_each(|number| inject(&b, number, 2));
    net.run(Duration::from_micros(50));
    assert_eq!((b.memory.read(0, 4), b.packets()), (vec![0; 4], vec![]));
    inject(&b, 0, 2);
    net.settle();
    assert_eq!((b.memory.read(0, 4), syndromes(&b.packets())), (vec![1, 2, 3, 3], vec![(2, Syndrome::Ack)]));
}

#[test]
fn a_nak_that_proves_needless_makes_the_responder_wait_longer() {
    let (net, _a, b) = strange_pair(RC);
    for late in [0, 2, 4] {
        inject(&b, late + 1, 1);
        net.run(Duration::from_millis(1));
        // The late packet, and then the copy that a NAK would have asked for.
        (0..2).for_each(|_| inject(&b, late, 1));
        net.settle();
    }
    let naks = syndromes(&b.packets()).into_iter().filter(|(_, syndrome)| *syndrome != Syndrome::Ack);
    assert_eq!(Vec::from_iter(naks), [(0, Syndrome::Nak(Nak::Sequence))]);
}

#[test]
fn a_gap_that_the_senders_probes_fill_does_not_make_the_responder_wait_longer() {
    // Before the gap is reported, and after.
    for (micros, naks) in [(90, &[3][..]), (1000, &[0, 3])] {
        let (net, _a, b) = strange_pair(RC);
        [1, 2].into_iter().for_each(|number| inject(&b, number, 1));
        net.run(Duration::from_micros(micros));
        [2, 0, 0].into_iter().for_each(|number| inject(&b, number, 1));
        net.run(Duration::from_micros(20));
        inject(&b, 4, 1);
        net.run(Duration::from_micros(150));
        let seen = syndromes(&b.packets()).into_iter().filter(|(_, syndrome)| *syndrome != Syndrome::Ack);
        assert_eq!(Vec::from_iter(seen.map(|(psn, _)| psn)), naks);
    }
}

#[test]
fn an_early_request_is_forgotten_after_a_moment() {
    let (net, _a, b) = strange_pair(RC);
    inject(&b, 1, 1);
    net.run(Duration::from_millis(20));
    inject(&b, 0, 1);
    net.settle();
    assert_eq!((b.memory.read(0, 2), b.host.adapter.deadline()), (vec![1, 0], rxe_core::Instant::NEVER));
}

#[test]
fn early_requests_take_bounded_memory_and_give_it_back() {
    let (net, _a, b) = strange_pair(BULK);
    let mut next = 0;
    for _ in 0..2 {
        (next + 1..next + 1000).chain([next]).for_each(|number| inject(&b, number, 4096));
        net.settle();
        let kept = b.qp.query().unwrap().rq_psn.since(b.psn(next)) as u32;
        assert!((400..=512).contains(&kept), "{kept} were kept");
        next += kept;
    }
}

#[test]
fn a_urxe_has_more_of_its_early_requests_held_and_still_a_bounded_amount() {
    let (net, _a, b) = agreed_pair(BULK);
    for number in (1..20_000).chain([0]) {
        let body = Body::Write(Position::Only, Some(b.reth(0, 4096)), None);
        let header = Header::new(Service::Rc, b.qp.qpn(), b.psn(number), body);
        net.inject(Frame::sealed(b.route_from_peer(), packet(&header, &[1; 4096])));
        net.run(Duration::from_micros(1));
    }
    net.settle();
    let kept = b.qp.query().unwrap().rq_psn.since(b.psn(0));
    assert!((15_000..=16_384).contains(&kept), "{kept} were kept");
}

#[test]
fn a_report_that_proves_needless_makes_a_urxe_wait_longer() {
    let (net, _a, b) = agreed_pair(RC);
    for late in (0..20).step_by(2) {
        inject(&b, late + 1, 1);
        net.run(Duration::from_millis(1));
        (0..2).for_each(|_| inject(&b, late, 1));
        net.settle();
    }
    let naks = syndromes(&b.packets()).into_iter().filter(|(_, syndrome)| *syndrome != Syndrome::Ack);
    assert_eq!(Vec::from_iter(naks.map(|(psn, _)| psn)), [0, 2, 4, 6]);
}

#[test]
fn a_gap_with_only_an_ack_behind_it_does_not_hide_the_next_gap() {
    let (net, a, b) = strange_pair(Setup { rd_atomic: 16, ..RC });
    for behind in [b.write_at(0), b.read_at(0)] {
        net.lose(1, |header| matches!(header.body, Body::ReadResponse(..)));
        a.post(0, b.read_at(0), 100);
        a.post(1, behind, 100);
        assert_eq!(a.sent(2), all(0..2, Success));
        net.settle();
    }
    let counters = a.host.counters();
    assert_eq!((counters.completer_retry_err, counters.loss_probes), (2, 0));
}
