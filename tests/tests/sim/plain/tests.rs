//! urxe against the plain host, one rule at a time, and the habits for which that host is here.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use rxe_core::wire::{Aeth, Body, Nak, Position, Reth, Syndrome};
use rxe_core::{Instant, Qpn, Route};

use super::packet::{Number, Packet};
use super::referee::Referee;
use super::requester::Requester;
use super::responder::{MEMORY, Responder};
use super::{Habits, PlainHost, PlainQp, Request};
use crate::network::Bottleneck;
use crate::shared::fixture::*;

const MTU: usize = 1024;
const ACK: Body = Body::Ack(Aeth::new(Syndrome::Ack, 0));

/// An end with the smallest window and a plain QP, each with the same noise in its memory.
fn mixed_pair(setup: Setup, read_slots: usize) -> (Net, End, PlainQp) {
    let net = Net::seeded(1, 1, false);
    let mut end = End::new(&net, 0, setup);
    end.memory.write(0, &noise(1, setup.memory));
    let plain = PlainHost::join(&net, Habits::KERNEL).connect(&mut end, read_slots);
    (net, end, plain)
}

fn request(operation: Operation, len: usize) -> Request {
    Request { operation, data: vec![0; len], is_fenced: false }
}

/// Reads the start of the plain QP's memory, and checks what comes.
#[track_caller]
fn read_from(plain: &PlainQp, end: &End, len: usize) {
    let read = Operation::Read(plain.remote(0));
    end.memory.write(0, &vec![0; len]);
    plain.expect(&request(read.clone(), len));
    assert_eq!(end.perform(read, len as u32), Success);
    assert!(end.memory.read(0, len) == plain.read(0, len), "the READ brings back the wrong bytes");
}

#[test]
fn the_ack_of_a_duplicate_write_does_not_complete_the_read_behind_it() {
    let (net, end, plain) = mixed_pair(RC, 1);
    net.lose(2, |header| header.body.is_response());
    plain.post_send(request(end.write_at(0), 100));
    plain.post_send(request(end.read_at(200), 100));
    net.until(|| plain.poll_send().is_some());
    net.settle();
    assert_eq!(plain.poll_send(), Some(end.memory.read(200, 100)));
    assert_eq!(plain.timeouts(), 1);
}

#[test]
fn a_duplicate_write_gets_no_ack_between_the_responses_of_a_read() {
    let (net, end, plain) = mixed_pair(RC, 1);
    let frames = Rc::new(RefCell::new(Vec::new()));
    let late = frames.clone();
    // A copy of the WRITE comes late, and all responses but the first come later still.
    net.filter(move |frame| {
        let body = frame.header().body;
        let is_held_back = matches!(body, Body::ReadResponse(Position::Middle | Position::Last, _));
        if is_held_back || matches!(body, Body::Write(..)) {
            late.borrow_mut().push(frame.clone());
        }
        !is_held_back
    });
    plain.post_send(request(end.write_at(0), 100));
    plain.post_send(request(end.read_at(200), 3 * MTU));
    net.settle();
    assert_eq!((frames.borrow().len(), plain.poll_send().is_some()), (3, true));
    for frame in frames.take() {
        net.inject(frame);
        net.settle();
    }
    assert!(plain.poll_send() == Some(end.memory.read(200, 3 * MTU)), "the READ lacks some of its data");
}

#[test]
fn a_probe_for_a_read_does_not_make_the_peer_forget_the_missing_responses() {
    let (net, end, plain) = mixed_pair(RC, 4);
    let responses = Cell::new(0);
    net.lose(3, move |header| header.body.is_response() && responses.replace(responses.get() + 1) > 0);
    read_from(&plain, &end, 4 * MTU);
    assert!(plain.repeats() > 0);
}

#[test]
fn one_long_read_takes_one_of_the_peers_read_slots() {
    let (net, end, plain) = mixed_pair(Setup { memory: 1 << 20, rd_atomic: 16, ..RC }, 1);
    // The window grows, until it has room for several parts of a READ.
    read_from(&plain, &end, 1 << 20);
    net.lose(1, |header| header.body.is_response());
    read_from(&plain, &end, 1 << 20);
    assert!(plain.repeats() > 0);
}

#[test]
fn responses_to_another_stack_slow_down_to_what_a_narrow_link_carries() {
    let (net, end, plain) = mixed_pair(Setup { memory: 1 << 20, rd_atomic: 16, ..RC }, 4);
    let per_packet = Duration::from_micros(80);
    net.set_latency(Duration::from_micros(500));
    net.set_bottleneck(Bottleneck { per_packet, buffer: 60, ..Bottleneck::SLOW });
    (0..32).for_each(|_| plain.post_send(request(end.read_at(0), 1 << 20)));
    (0..32).for_each(|_| net.until(|| plain.poll_send().is_some()));
    let (needed, sent, time) = (32 * 1024, end.packets().len() as u32, net.now() - Instant::default());
    assert!(sent < needed * 3 / 2 && time < per_packet * needed * 3 / 2, "{sent} packets in {time:?}");
}

#[test]
fn the_plain_host_answers_a_disconnect_request_and_drops_a_mad_of_an_unknown_class() {
    let net = Net::new();
    let (host, plain) = (net.host(0), PlainHost::join(&net, Habits::KERNEL));
    for (class, answers) in [(0x07, 1), (0x30, 0)] {
        let mut mad = [0; 256];
        mad[..4].copy_from_slice(&[1, class, 2, 3]);
        mad[17] = 0x15;
        let before = net.record().len();
        host.adapter.send_mad(&Route::new(host.ip, plain.ip), &mad);
        net.settle();
        assert!(net.record().iter().all(|sent| sent.header.dest_qp == Qpn::GSI));
        assert_eq!((net.record().len() - before, host.mads.take().len()), (1 + answers, answers));
    }
}

/// A request for the packets `numbers` of a READ that begins at the PSN `first`.
fn read_request(first: Number, numbers: std::ops::Range<Number>) -> Packet {
    let remote = MEMORY.offset((numbers.start - first) as u64 * MTU as u64);
    let reth = Reth { remote, length: (numbers.len() * MTU) as u32 };
    Packet::new(numbers.start, Body::ReadRequest(reth), &[])
}

fn responder(read_slots: usize) -> Responder {
    Responder::new(Habits::KERNEL, MTU, read_slots, vec![0; 4 * MTU])
}

#[test]
fn the_plain_responder_acknowledges_only_when_asked_and_drops_early_packets() {
    let mut responder = responder(1);
    let mut write = |number, ack_request| {
        let body = Body::Write(Position::Only, Some(Reth::default()), None);
        let answers = responder.receive(&Packet { ack_request, ..Packet::new(number, body, &[]) });
        answers.iter().map(|answer| (answer.number, answer.body)).collect::<Vec<_>>()
    };
    assert_eq!(write(0, false), []);
    assert_eq!(write(2, true), [(1, Body::Ack(Aeth::new(Syndrome::Nak(Nak::Sequence), 1)))]);
    assert_eq!(write(3, true), []);
    assert_eq!(write(1, true), [(1, Body::Ack(Aeth::new(Syndrome::Ack, 2)))]);
}

#[test]
fn the_plain_responder_drops_a_read_from_before_a_repeat_or_from_a_reused_slot() {
    let mut responder = responder(1);
    let requests = [(0, 0..4), (0, 1..4), (0, 3..4), (0, 2..4), (0, 3..4), (4, 4..5), (0, 3..4)];
    let responses = requests.map(|(first, numbers)| responder.receive(&read_request(first, numbers)).len());
    assert_eq!(responses, [4, 3, 1, 0, 1, 1, 0]);
}

#[test]
fn the_plain_requester_completes_a_read_whose_last_psn_an_ack_carries() {
    let (mut requester, now) = (Requester::new(Habits::KERNEL, MTU, 1), Instant::default());
    requester.post(request(Operation::Read(MEMORY), 3 * MTU));
    assert_eq!(requester.transmit(now).len(), 1);
    requester.receive(&Packet::new(2, ACK, &[]), now);
    assert_eq!(requester.completed, [vec![0; 3 * MTU]]);
}

#[test]
fn the_plain_requester_cuts_a_read_short_after_an_old_ack() {
    let (mut requester, now) = (Requester::new(Habits::KERNEL, MTU, 1), Instant::default());
    requester.post(request(Operation::Read(MEMORY), 3 * MTU));
    requester.transmit(now);
    let response = |number, position| Packet::new(number, Body::ReadResponse(position, None), &[1; MTU]);
    for answer in [response(0, Position::First), Packet::new(-1, ACK, &[]), response(1, Position::Middle)] {
        requester.receive(&answer, now);
    }
    assert_eq!(requester.completed, [[[1; MTU], [0; MTU], [0; MTU]].concat()]);
}

#[test]
#[should_panic(expected = "has a payload of 4 bytes")]
fn the_referee_allows_no_payload_after_an_ack() {
    Referee::new(MTU, 1).urxe_sends(&Packet::new(0, ACK, &[0; 4]));
}

#[test]
#[should_panic(expected = "covers a packet that has not arrived")]
fn the_referee_allows_no_ack_beyond_a_gap() {
    let mut referee = Referee::new(MTU, 1);
    referee.peer_posts(&request(SEND, 2 * MTU));
    referee.reaches_urxe(&Packet::new(1, Body::Send(Position::Last, Extra::None), &[0; MTU]));
    referee.urxe_sends(&Packet::new(1, ACK, &[]));
}
