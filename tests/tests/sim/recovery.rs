//! Plain Ethernet drops, delays and congests. These bounds are loose, so that tuning need not touch them.

use std::time::Duration;

use rxe_core::Instant;
use rxe_core::wire::{Aeth, Body, Syndrome};

use crate::network::{Bottleneck, Faults};
use crate::shared::fixture::*;

const BULK: Setup = Setup { mtu: Mtu::Mtu4096, memory: 32 << 20, rd_atomic: 16, ..RC };
const PACKETS: u32 = 8192;
/// A port whose buffer holds a sixth of the largest window.
const NARROW: Bottleneck =
    Bottleneck { per_packet: Duration::from_micros(2), buffer: 40, ..Bottleneck::SLOW };

fn timed(a: &End, operation: Operation, len: u32) -> Duration {
    let start = a.net.now();
    assert_eq!(a.perform(operation, len), Success);
    a.net.now() - start
}

#[test]
fn a_lost_last_packet_or_answer_costs_no_timeout_and_no_retry() {
    for (reads, is_answer) in [(false, false), (false, true), (true, false), (true, true)] {
        // The ACK timeout is 4.3 s.
        let (net, a, b) = pair(Setup { timeout: 20, retry_count: 0, ..RC });
        net.lose(1, move |header| header.body.is_response() == is_answer);
        assert!(timed(&a, if reads { b.read_at(0) } else { b.write_at(0) }, 8) < Duration::from_millis(100));
    }
}

#[test]
fn on_a_link_that_has_lost_packets_probes_follow_the_round_trip() {
    let (net, a, b) = pair(Setup { timeout: 20, retry_count: 0, ..RC });
    let times = [(); 3].map(|()| {
        timed(&a, b.write_at(0), 8);
        net.lose(1, |_| true);
        timed(&a, b.write_at(0), 8)
    });
    assert!(times[2] < Duration::from_millis(2), "{times:?}");
}

#[test]
fn a_peer_that_is_only_slow_is_sent_nothing_twice_but_the_probes() {
    for len in [8, 3000] {
        let (net, a, b) = pair(Setup { timeout: 20, ..RC });
        net.set_bottleneck(Bottleneck { per_packet: Duration::from_millis(20), ..Bottleneck::SLOW });
        (0..8).for_each(|wr_id| a.post(wr_id, b.write_at(0), len));
        assert_eq!(a.sent(8), all(0..8, Success));
        let counters = a.host.counters();
        assert!(counters.loss_probes > 0 && counters.resent_pkts == counters.loss_probes, "{counters:?}");
    }
}

#[test]
fn a_lost_rnr_nak_costs_one_round_of_probes_and_leaves_the_round_trip_alone() {
    let (net, a, b) = pair(Setup { timeout: 15, mtu: Mtu::Mtu256, ..RC });
    let is_rnr_nak = |body| matches!(body, Body::Ack(Aeth { syndrome: Syndrome::Rnr(_), .. }));
    net.lose(1, move |header| is_rnr_nak(header.body));
    b.receive(0);
    (0..4).for_each(|wr_id| a.send(wr_id, 3000));
    net.run(Duration::from_millis(1));
    (1..4).for_each(|wr_id| b.receive(wr_id));
    assert_eq!(a.sent(4), all(0..4, Success));
    assert!(net.now() - Instant::default() < Duration::from_millis(100), "{:?}", net.now());
}

#[test]
fn a_late_nak_leaves_the_round_trip_alone() {
    let (net, a, b) = pair(RC);
    timed(&a, b.write_at(0), 8);
    // The second request, and the ACK of the first, which the NAK then stands for.
    net.lose(2, |header| match header.body {
        Body::Ack(aeth) => aeth.syndrome == Syndrome::Ack,
        _ => header.psn == Psn::new(RC.psn) + 2,
    });
    net.stall(1, Duration::from_millis(10));
    (0..3).for_each(|wr_id| a.post(wr_id, b.write_at(0), 8));
    assert_eq!((a.sent(3), a.host.counters().rcvd_seq_err), (all(0..3, Success), 1));
    net.lose(1, |_| true);
    assert!(timed(&a, b.write_at(0), 8) < Duration::from_millis(1));
}

#[test]
fn a_gap_is_mended_within_a_few_round_trips() {
    for reads in [false, true] {
        let (net, a, b) = pair(RC);
        net.lose(1, |header| header.psn == Psn::new(RC.psn) + 2);
        assert!(
            timed(&a, if reads { b.read_at(0) } else { b.write_at(0) }, 8000) < Duration::from_micros(200)
        );
    }
}

#[test]
fn the_window_adapts_to_a_small_buffer_for_writes_and_for_reads() {
    for reads in [false, true] {
        let (net, a, b) = pair(BULK);
        net.set_bottleneck(NARROW);
        let time = timed(&a, if reads { b.read_at(0) } else { b.write_at(0) }, 32 << 20);
        let sent = if reads { &b } else { &a }.host.counters().sent_pkts;
        assert!(
            sent < (PACKETS * 9 / 8).into() && time < NARROW.per_packet * PACKETS * 5 / 4,
            "{sent} in {time:?}"
        );
    }
}

#[test]
fn a_long_read_is_asked_for_piece_by_piece() {
    let (net, a, b) = pair(BULK);
    net.cut();
    a.post(1, b.read_at(0), 32 << 20);
    net.settle();
    let asked = a
        .packets()
        .into_iter()
        .map(|(_, body)| if let Body::ReadRequest(reth) = body { reth.length } else { 0 });
    assert!((1..=2 << 20).contains(&asked.sum::<u32>()));
}

#[test]
fn data_is_right_at_ten_percent_loss() {
    let (net, a, b) = pair(Setup { memory: 2 << 20, ..BULK });
    net.set_faults(Faults { loss: 0.1, ..Faults::default() });
    a.memory.write(0, &noise(1, 1 << 20));
    b.memory.write(1 << 20, &noise(2, 1 << 20));
    assert_eq!(
        [b.write_at(0), b.read_at(1 << 20)].map(|operation| a.perform(operation, 1 << 20)),
        [Success; 2]
    );
    assert!(b.memory.read(0, 1 << 20) == noise(1, 1 << 20) && a.memory.read(0, 1 << 20) == noise(2, 1 << 20));
}

#[test]
fn qps_share_a_link_fairly() {
    let net = Net::new();
    net.set_bottleneck(NARROW);
    let pairs = [(); 4].map(|()| pair_on(&net, Setup { memory: 8 << 20, ..BULK }));
    pairs.iter().for_each(|(a, b)| a.post(1, b.write_at(0), 8 << 20));
    let ends = pairs.each_ref().map(|(a, _)| a.wait(&a.send_cq, 1)[0].timestamp);
    assert!(ends.iter().all(|first| ends.iter().all(|last| 2 * last < 3 * first)), "{ends:?}");
}

#[test]
fn eight_senders_to_one_receiver_all_finish() {
    let net = Net::seeded(0, 9, false);
    net.set_bottleneck(NARROW);
    let setup = Setup { memory: 2 << 20, timeout: 14, ..BULK };
    let pairs: Vec<_> =
        (1..9).map(|host| join(End::new(&net, host, setup), End::new(&net, 0, setup))).collect();
    pairs.iter().for_each(|(a, b)| a.post(1, b.write_at(0), 2 << 20));
    pairs.iter().for_each(|(a, _)| assert_eq!(a.sent(1), [(1, Success)]));
}

#[test]
fn congestion_marks_give_cnps_that_slow_the_sender() {
    let [free, marked] = [0.0, 1.0].map(|marking| {
        let (net, a, b) = pair(BULK);
        net.set_faults(Faults { marking, ..Faults::default() });
        (timed(&a, b.write_at(0), 32 << 20), b.host.counters().cnp_sent, a.host.counters())
    });
    assert!(free.1 == 0 && marked.1 > 0 && marked.2.cnp_handled > 0 && marked.2.resent_pkts == 0);
    assert!(marked.0 > 2 * free.0, "{:?} and {:?}", marked.0, free.0);
}

#[test]
fn qps_whose_peers_are_dead_do_not_starve_a_live_one() {
    let (net, setup) = (Net::new(), Setup { memory: 1 << 20, timeout: 0, ..BULK });
    let stuck = [(); 100].map(|()| {
        let (a, b) = pair_on(&net, setup);
        b.move_to(QpState::Error);
        a.post(1, b.write_at(0), 1 << 20);
        a
    });
    let (a, b) = pair_on(&net, setup);
    let time = timed(&a, b.write_at(0), 1 << 20);
    assert!(time < Duration::from_secs(1) && stuck.iter().all(|end| end.state() == QpState::Rts), "{time:?}");
}

#[test]
fn more_small_messages_than_large_ones_may_be_in_flight() {
    let in_flight = |len| {
        let (net, a, b) = pair(Setup { depth: 1000, ..BULK });
        net.cut();
        (0..1000).for_each(|wr_id| a.post(wr_id, b.write_at(0), len));
        a.packets().len()
    };
    assert!(in_flight(64) >= 3 * in_flight(4096));
}

#[test]
fn a_turn_ends_with_a_write_that_is_near_its_end() {
    let (_, a, b) = pair(Setup { depth: 64, ..BULK });
    assert_eq!(a.perform(b.write_at(0), 4 << 20), Success);
    (0..64).for_each(|wr_id| a.post(wr_id, b.write_at(0), 64 << 10));
    assert_eq!(a.sent(64), all(0..64, Success));
    let mut asking = a.headers().into_iter().skip(1024).filter(|header| header.ack_request);
    assert!(asking.all(|header| matches!(header.body, Body::Write(position, ..) if position.ends())));
}

#[test]
fn the_responses_to_a_probe_do_not_time_the_read_that_it_repeats() {
    let (net, a, b) = crate::packets::strange_pair(RC);
    let round_trip =
        || a.host.adapter.inspect(&Default::default(), net.now(), || false).peers[0].rtt_us.unwrap();
    assert_eq!(a.perform(b.read_at(0), 2048), Success);
    let before = round_trip();
    net.lose(2, |header| header.body.is_response());
    assert_eq!(a.perform(b.read_at(0), 2048), Success);
    assert!(a.host.counters().loss_probes > 0 && round_trip() <= 2 * before, "{} µs", round_trip());
}
