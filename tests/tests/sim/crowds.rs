//! Thousands of QPs to one process with an ordinary socket buffer. No load may fail a healthy connection.

use std::collections::HashMap;
use std::time::Duration;

use fastrand::Rng;
use rxe_core::Instant;

use crate::network::{Bottleneck, Faults};
use crate::random::{for_seeds, pick};
use crate::shared::fixture::*;
use crate::socket::STOCK_BUFFER;

const USUAL: Setup = Setup { mtu: Mtu::Mtu4096, memory: 4096, depth: 1, timeout: 14, rd_atomic: 16, ..RC };
/// The one packet by which a peer is found to be a urxe.
const HELLO: u64 = 1;
/// A switch whose ECN marks keep its queue short. A long queue would empty into a stalled peer and flood it.
const SWITCH: Bottleneck = Bottleneck { mark_from: 16, ..Bottleneck::SLOW };
const TIMEOUT: Duration = Duration::from_nanos(4096 << 14);
/// The most packets per second that go to one peer for QPs that keep retrying: the paced retries, and a ping
/// for every eight.
const PACED_RATE: f64 = 11_250.0;
/// The most transmissions per refused packet: the first, two unpaced retries, the one that succeeds, and two
/// retries of other QPs that this success pays for.
const MOST_COPIES: f64 = 6.0;

/// Connections from the first host to the second. They complete on a few CQs, and so are in several lanes.
struct Crowd {
    net: Net,
    cqs: [Cq; 3],
    far_cq: Cq,
    pairs: Vec<(End, End)>,
    ended: HashMap<usize, Completion>,
}

impl Crowd {
    fn new(net: &Net) -> Self {
        net.set_bottleneck(SWITCH);
        let (cqs, far_cq) = ([(); 3].map(|()| net.host(0).cq(1 << 20)), net.host(1).cq(1 << 20));
        Self { net: net.clone(), cqs, far_cq, pairs: Vec::new(), ended: HashMap::new() }
    }

    fn usual() -> Self {
        Self::new(&Net::with_buffers(2, 2, STOCK_BUFFER))
    }

    fn add(&mut self, count: usize, setup: Setup) -> &[(End, End)] {
        let first = self.pairs.len();
        for index in first..first + count {
            let near = End::with(&self.net, 0, setup, [&self.cqs[index % 3]; 2], None);
            self.pairs.push(join(near, End::with(&self.net, 1, setup, [&self.far_cq; 2], None)));
        }
        &self.pairs[first..]
    }

    /// Adds connections that have each posted one request, whose `wr_id` is the connection's index.
    fn start(&mut self, count: usize, setup: Setup, request: impl Fn(&End) -> Operation) {
        let first = self.pairs.len() as u64;
        (first..)
            .zip(self.add(count, setup))
            .for_each(|(wr_id, (a, b))| a.post(wr_id, request(b), setup.memory as u32));
    }

    /// Waits for the request of each of the first `count` connections.
    fn finish(&mut self, count: usize) -> Vec<Completion> {
        let mut known = 0;
        self.net.until(|| {
            let polled = self.cqs.iter().flat_map(|cq| poll(cq, usize::MAX));
            self.ended.extend(polled.map(|completion| (completion.wr_id as usize, completion)));
            known += (known..count).take_while(|index| self.ended.contains_key(index)).count();
            known == count
        });
        (0..count).map(|index| self.ended[&index]).collect()
    }

    fn statuses(&mut self) -> Vec<(Status, usize)> {
        let completions = self.finish(self.pairs.len());
        completions.chunk_by(|a, b| a.status == b.status).map(|run| (run[0].status, run.len())).collect()
    }

    fn sent(&self) -> u64 {
        self.net.host(0).counters().sent_pkts
    }

    fn dropped(&self) -> u64 {
        self.net.dropped(0) + self.net.dropped(1)
    }
}

fn write(to: &End) -> Operation {
    to.write_at(0)
}

fn write_to_a_failed_qp(to: &End) -> Operation {
    to.move_to(QpState::Error);
    to.write_at(0)
}

/// How long a new connection takes for 200 round trips.
fn ping_pong(net: &Net) -> Duration {
    let ((a, b), start) = (pair_on(net, USUAL), net.now());
    (0..200).for_each(|_| assert_eq!(a.perform(b.write_at(0), 64), Success));
    net.now() - start
}

#[test]
fn a_stalled_peer_is_not_flooded_however_many_qps_lanes_and_qp_ranges_there_are() {
    let mut crowd = Crowd::usual();
    crowd.net.stall(1, Duration::from_millis(300));
    crowd.start(40_000, Setup { memory: 1000, ..USUAL }, write);
    assert_eq!((crowd.statuses(), crowd.dropped()), (vec![(Success, 40_000)], 0));
    assert!(crowd.sent() < 40_200, "{} packets", crowd.sent());
}

#[test]
fn responses_from_many_peers_do_not_flood_a_stalled_reader() {
    let (net, setup) = (Net::with_buffers(0, 9, STOCK_BUFFER), Setup { memory: 2 << 20, ..USUAL });
    net.set_bottleneck(SWITCH);
    let pairs: Vec<_> =
        (1..9).map(|host| join(End::new(&net, 0, setup), End::new(&net, host, setup))).collect();
    pairs.iter().for_each(|(a, b)| a.post(1, b.read_at(0), 2 << 20));
    net.run(Duration::from_millis(1));
    net.stall(0, Duration::from_millis(300));
    pairs.iter().for_each(|(a, _)| assert_eq!(a.sent(1), [(1, Success)]));
    assert_eq!(net.dropped(0), 0);
}

#[test]
fn waiting_for_the_window_of_a_peer_that_answers_costs_no_retry() {
    let mut crowd = Crowd::usual();
    crowd.net.set_bottleneck(Bottleneck { per_packet: Duration::from_micros(50), ..Bottleneck::SLOW });
    crowd.start(3000, Setup { timeout: 12, retry_count: 0, ..USUAL }, write);
    assert_eq!((crowd.statuses(), crowd.sent()), (vec![(Success, 3000)], 3000 + HELLO));
    assert!(crowd.net.now() > Instant::default() + 2 * TIMEOUT);
}

#[test]
fn answers_that_lie_unread_cost_no_retry() {
    let mut crowd = Crowd::usual();
    crowd.start(3000, Setup { retry_count: 0, memory: 8, ..USUAL }, write);
    crowd.net.stall(0, Duration::from_secs(5));
    assert_eq!((crowd.statuses(), crowd.net.host(0).counters().resent_pkts), (vec![(Success, 3000)], 0));
}

#[test]
fn a_peer_is_not_blamed_for_the_time_that_the_sender_was_stopped() {
    let mut crowd = Crowd::usual();
    crowd.net.cut();
    crowd.start(3000, USUAL, write);
    crowd.net.stall(0, Duration::from_secs(5));
    crowd.net.mend();
    assert_eq!(crowd.statuses(), [(Success, 3000)]);
}

#[test]
fn a_peer_that_is_gone_fails_all_its_qps_together_and_is_sent_little() {
    let mut crowd = Crowd::usual();
    crowd.net.cut();
    crowd.start(3000, USUAL, write);
    for Completion { status, timestamp, .. } in crowd.finish(3000) {
        assert_eq!(
            (status, Duration::from_nanos(timestamp).div_duration_f32(TIMEOUT).round()),
            (RetryExceeded, 8.0)
        );
    }
    assert!(crowd.sent() < 100, "{} packets", crowd.sent());
    // The peer's earlier silence must not count against a QP that comes later.
    crowd.net.run(Duration::from_secs(10));
    crowd.start(1, USUAL, write);
    crowd.net.run(6 * TIMEOUT);
    crowd.net.mend();
    assert_eq!(crowd.statuses(), [(RetryExceeded, 3000), (Success, 1)]);
}

#[test]
fn qps_whose_far_ends_are_gone_neither_fail_nor_hold_up_the_rest() {
    let mut crowd = Crowd::usual();
    let alone = ping_pong(&crowd.net);
    crowd.start(3000, USUAL, write_to_a_failed_qp);
    crowd.start(1, Setup { retry_count: 0, ..USUAL }, write);
    crowd.start(3000, USUAL, write_to_a_failed_qp);
    crowd.net.run(3 * TIMEOUT);
    let beside = ping_pong(&crowd.net);
    assert!(beside < 2 * alone, "{beside:?} beside them, and {alone:?} alone");
    assert_eq!(crowd.statuses(), [(RetryExceeded, 3000), (Success, 1), (RetryExceeded, 3000)]);
    assert!(Duration::from_nanos(crowd.ended[&3000].timestamp) < 2 * TIMEOUT);
}

#[test]
fn rnr_retries_take_turns_leave_room_for_a_healthy_qp_and_end_soon_after_the_receives_come() {
    let mut crowd = Crowd::usual();
    let alone = ping_pong(&crowd.net);
    crowd.start(3000, USUAL, |_| SEND);
    crowd.net.run(Duration::from_secs(3));
    let beside = ping_pong(&crowd.net);
    assert!(beside < 2 * alone, "{beside:?} beside them, and {alone:?} alone");

    let mut tries = HashMap::new();
    crowd.net.record().iter().for_each(|sent| *tries.entry(sent.sender).or_insert(0) += 1);
    assert!(crowd.pairs.iter().all(|(a, _)| (10..=16).contains(&tries[&a.qp.qpn()])));

    let ready = crowd.net.now();
    crowd.pairs.iter().for_each(|(_, b)| b.receive(0));
    assert_eq!((crowd.statuses(), crowd.dropped()), (vec![(Success, 3000)], 0));
    assert!(crowd.net.now() - ready < Duration::from_millis(20), "{:?}", crowd.net.now() - ready);
}

#[test]
fn rnr_retries_back_off() {
    let (net, a, _b) = pair(Setup { min_rnr_timer: 1, ..RC });
    a.send(1, 8);
    net.run(Duration::from_secs(1));
    assert!((100..120).contains(&a.packets().len()), "{} tries", a.packets().len());
}

#[test]
fn random_crowds_fail_no_healthy_qp_and_flood_nobody() {
    for_seeds(0..40, |seed| {
        let rng = &mut Rng::with_seed(seed);
        let buffer = pick(rng, &[STOCK_BUFFER / 2, STOCK_BUFFER, 8 << 20]);
        let mut crowd = Crowd::new(&Net::with_buffers(seed, 2, buffer));
        let [loss, reordering] = [(); 2].map(|()| pick(rng, &[0.0, 0.0001, 0.01]));
        crowd.net.set_faults(Faults { loss, reordering, ..Faults::default() });
        let (mut expected, mut late, mut needed) = (Vec::new(), Vec::new(), 0);
        for _ in 0..rng.u8(1..5) {
            let (count, memory) = pick(rng, &[(3000, 8), (2000, 4096), (300, 20_000), (10, 300_000)]);
            let (setup, kind) = (Setup { memory, min_rnr_timer: rng.u8(1..16), ..USUAL }, rng.u8(..5));
            late.extend((crowd.pairs.len()..).take(if kind == 0 { count } else { 0 }));
            crowd.start(
                count,
                setup,
                [|_: &End| SEND, write_to_a_failed_qp, write, write, |b: &End| b.read_at(0)]
                    [usize::from(kind)],
            );
            expected.extend([if kind == 1 { RetryExceeded } else { Success }].repeat(count));
            needed += count * memory.div_ceil(4096);
        }
        // Between stalls the peer has time to answer, and each is shorter than eight timeouts.
        for _ in 0..rng.u8(..4) {
            let stall = Duration::from_millis(rng.u64(..300));
            crowd.net.run(Duration::from_micros(rng.u64(..3000)));
            crowd.net.stall(rng.usize(..2), stall);
            crowd.net.run(stall + TIMEOUT);
        }
        late.into_iter().for_each(|index| crowd.pairs[index].1.receive(0));

        for (index, (completion, expected)) in crowd.finish(expected.len()).iter().zip(expected).enumerate() {
            assert_eq!(completion.status, expected, "QP {index} ends wrongly, though its peer lives");
        }
        let paced = PACED_RATE * (crowd.net.now() - Instant::default()).as_secs_f64();
        let (sent, dropped) = (crowd.sent(), crowd.dropped());
        assert!(
            sent as f64 <= MOST_COPIES * needed as f64 + paced,
            "a flood: {sent} packets where {needed} are needed"
        );
        assert!(dropped <= 50, "a flood: {dropped} packets find a socket full");
    });
}
