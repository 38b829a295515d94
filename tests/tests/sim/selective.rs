//! Between two urxe processes only what was lost is sent again.

use std::cell::Cell;
use std::time::Duration;

use rxe_core::inspect::{Limit, PeerSnapshot};
use rxe_core::wire::{Body, Header};
use rxe_core::{Instant, Qpn};

use crate::network::{Bottleneck, Faults};
use crate::packets::{agreed_pair, strange_pair};
use crate::shared::fixture::*;
use crate::socket::STOCK_BUFFER;

const BULK: Setup = Setup { memory: 1 << 20, depth: 128, cq_entries: 256, rd_atomic: 16, timeout: 14, ..RC };

fn peer(end: &End) -> PeerSnapshot {
    end.host.adapter.inspect(&Default::default(), end.net.now(), || false).peers.remove(0)
}

/// Moves a megabyte, checks it, and returns how many packets with data it took.
fn transfer(a: &End, b: &End, reads: bool) -> usize {
    let (source, target) = if reads { (b, a) } else { (a, b) };
    let (data, before) = (noise(a.net.now().as_nanos(), 1 << 20), source.packets().len());
    source.memory.write(0, &data);
    assert_eq!(a.perform(if reads { b.read_at(0) } else { b.write_at(0) }, 1 << 20), Success);
    assert!(target.memory.read(0, 1 << 20) == data);
    source.packets()[before..].iter().filter(|(_, body)| has_data(body)).count()
}

fn has_data(body: &Body) -> bool {
    matches!(body, Body::Write(..) | Body::ReadResponse(..))
}

/// Picks the packets with data whose PSNs have these numbers.
fn data_at(numbers: &'static [u32]) -> impl Fn(&Header) -> bool {
    move |header| {
        has_data(&header.body) && numbers.iter().any(|&number| header.psn == Psn::new(RC.psn) + number)
    }
}

#[test]
fn each_lost_packet_is_sent_once_more_and_no_other() {
    for reads in [false, true] {
        let (net, a, b) = agreed_pair(BULK);
        net.set_bottleneck(Bottleneck::SLOW);
        net.lose(4, data_at(&[100, 101, 110, 500]));
        assert_eq!(transfer(&a, &b, reads), 1024 + 4);
    }
}

#[test]
fn a_lost_resend_is_found_without_a_probe() {
    for reads in [false, true] {
        let (net, a, b) = agreed_pair(BULK);
        net.set_bottleneck(Bottleneck::SLOW);
        net.lose(2, data_at(&[100]));
        assert_eq!((transfer(&a, &b, reads), a.host.counters().loss_probes), (1024 + 2, 0));
    }
}

#[test]
fn a_peer_that_does_not_answer_hellos_gets_all_from_the_gap_on() {
    let (net, a, b) = pair(BULK);
    let (is_lost, first) = (data_at(&[100]), Cell::new(true));
    net.filter(move |frame| {
        frame.header().dest_qp != Qpn::GSI && !(is_lost(&frame.header()) && first.take())
    });
    assert!(transfer(&a, &b, false) > 1024 + 10 && !peer(&a).selective);
}

#[test]
fn a_hello_is_tried_six_times_and_a_late_one_still_counts() {
    let (net, a, b) = strange_pair(BULK);
    let exchange = || {
        assert_eq!(a.perform(b.write_at(0), 8), Success);
        net.run(Duration::from_millis(500));
    };
    (0..40).for_each(|_| exchange());
    assert_eq!(net.record().iter().filter(|sent| sent.sender == Qpn::GSI).count(), 6);
    // A responder says hello when it finds a gap.
    net.lose(1, data_at(&[100]));
    transfer(&a, &b, false);
    assert!(peer(&a).selective && peer(&b).selective);
}

#[test]
fn requests_that_the_responder_held_and_then_refused_are_sent_again() {
    let (net, a, b) = agreed_pair(BULK);
    net.lose(1, |header| matches!(header.body, Body::Send(..)));
    (0..8).for_each(|wr_id| a.send(wr_id, 8));
    (0..2).for_each(|wr_id| b.receive(wr_id));
    net.settle();
    (2..8).for_each(|wr_id| b.receive(wr_id));
    assert_eq!((a.sent(8), b.received(8)), (all(0..8, Success), all(0..8, Success)));
}

#[test]
fn requests_that_the_responder_has_held_for_too_long_are_sent_again() {
    let (net, a, b) = agreed_pair(Setup { timeout: 20, ..BULK });
    a.memory.write(0, &noise(1, 8000));
    net.lose(u32::MAX, data_at(&[0]));
    a.post(1, b.write_at(0), 8000);
    net.run(Duration::from_secs(5));
    net.mend();
    assert_eq!((a.sent(1), b.memory.read(0, 8000)), (vec![(1, Success)], noise(1, 8000)));
}

#[test]
fn a_packet_that_never_arrives_fails_its_request_however_many_others_do() {
    for reads in [false, true] {
        let (net, a, b) = agreed_pair(BULK);
        net.lose(u32::MAX, data_at(&[5]));
        assert_eq!(a.perform(if reads { b.read_at(0) } else { b.write_at(0) }, 1 << 20), RetryExceeded);
    }
}

#[test]
fn an_early_request_of_an_earlier_connection_is_never_executed() {
    let (net, mut a, mut b) = agreed_pair(BULK);
    let _keeps_the_agreement = pair_on(&net, BULK);
    let (stale, seen) = std::sync::mpsc::channel();
    net.filter(move |frame| stale.send(frame.clone()).is_err());
    a.memory.write(0, &[1; 8]);
    (0..2).for_each(|wr_id| a.post(wr_id, b.write_at(8 * wr_id), 8));
    net.mend();
    [&a, &b].iter().for_each(|end| end.move_to(QpState::Reset));
    a.connect(b.host.ip, b.qp.qpn());
    b.connect(a.host.ip, a.qp.qpn());
    net.inject(seen.try_iter().nth(1).unwrap());
    net.run(Duration::from_millis(100));
    assert_eq!((a.perform(b.write_at(100), 8), b.memory.read(8, 8)), (Success, vec![0; 8]));
}

/// How long a storage target takes for 500 READs of 64 KiB at 1% loss, with or without a SEND behind each.
fn reads_under_loss(sends: bool) -> Duration {
    let (net, a, b) = agreed_pair(Setup { depth: 1000, cq_entries: 1000, ..BULK });
    net.set_bottleneck(Bottleneck::SLOW);
    net.set_faults(Faults { loss: 0.01, ..Faults::default() });
    for wr_id in 0..500 {
        a.post(wr_id, b.read_at(0), 64 << 10);
        if sends {
            b.receive(wr_id);
            a.try_post(wr_id, SEND, 16, SendFlags::empty()).unwrap();
        }
    }
    assert_eq!(a.sent(500), all(0..500, Success));
    net.now() - Instant::default()
}

#[test]
fn sends_between_reads_do_not_slow_their_recovery() {
    let [alone, mixed] = [false, true].map(reads_under_loss);
    assert!(mixed < alone * 3 / 2, "{mixed:?} with SENDs, and {alone:?} without");
}

#[test]
fn a_round_trip_near_the_timeout_is_not_taken_for_loss() {
    for reads in [false, true] {
        let (net, a, b) = pair(BULK);
        net.set_latency(Duration::from_millis(25));
        (0..4).for_each(|_| _ = transfer(&a, &b, reads));
        let (PeerSnapshot { send, read, min_rtt_us, .. }, probes) = (peer(&a), a.host.counters().loss_probes);
        assert_eq!((send.congestion_events, read.congestion_events, min_rtt_us), (0, 0, Some(50_000)));
        assert!(probes <= 1, "{probes} probes");
    }
}

#[test]
fn a_receiver_that_stalls_on_a_long_path_costs_its_overflow_and_not_the_congestion_window() {
    let net = Net::with_buffers(0, 2, STOCK_BUFFER);
    let (a, b) = pair_on(&net, BULK);
    net.set_latency(Duration::from_millis(1));
    net.set_bottleneck(Bottleneck::SLOW);
    (0..100).for_each(|wr_id| a.post(wr_id, b.write_at(0), 1 << 20));
    net.run(Duration::from_millis(40));
    net.stall(1, Duration::from_millis(5));
    assert_eq!(a.sent(100), all(0..100, Success));
    let (send, dropped) = (peer(&a).send, net.dropped(1));
    assert_eq!((send.congestion_events, send.overflows), (0, 1));
    assert!(dropped > 0 && send.resent_pkts < dropped + 10, "{dropped} were dropped: {send:?}");
}

#[test]
fn a_snapshot_names_what_limits_a_peer() {
    let limit = |bottleneck: Option<Bottleneck>, stall: u64| {
        let net = Net::with_buffers(0, 2, STOCK_BUFFER);
        let (a, b) = pair_on(&net, BULK);
        bottleneck.inspect(|&bottleneck| net.set_bottleneck(bottleneck));
        transfer(&a, &b, false);
        net.stall(1, Duration::from_millis(stall));
        a.post(1, b.write_at(0), 1 << 20);
        net.run(Duration::from_millis(2));
        let busy = peer(&a).send.limit;
        net.run(Duration::from_secs(1));
        (busy, peer(&a).send.limit)
    };
    let narrow = Bottleneck { per_packet: Duration::from_micros(10), buffer: 20, ..Bottleneck::SLOW };
    assert_eq!(limit(Some(narrow), 0), (Limit::Congestion, Limit::Program));
    assert_eq!(limit(None, 10), (Limit::Receiver, Limit::Program));
}
