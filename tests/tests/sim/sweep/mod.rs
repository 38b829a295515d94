//! Goodput and fairness over links of every rate, delay, queue and loss, beside a model of TCP.
//!
//! The results are kept in `table.txt`, so that a change to the transport shows what it does to each
//! link. `SIM_UPDATE=1` writes that file anew.

mod dumbbell;
mod stream;
mod tcp;

use std::time::Duration;

use dumbbell::{Dumbbell, Link};
use rxe_core::Instant;
use stream::Stream;

use crate::shared::fixture::*;

const TABLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/sim/sweep/table.txt");
const LEGEND: &str = "\
# Written by the simulator: SIM_UPDATE=1 cargo test -p urxe-tests --test sim sweep
#
# Each row runs for `ms`, and its first quarter is not counted. All hosts have 425,984-byte socket buffers.
# tcp, write, read: the payload that arrives, as a share of the link's rate, with `senders` such flows.
# fair: Jain's index of those WRITE and READ flows, the lower of the two.
# share: what one WRITE flow and one READ flow each get of what they and one TCP flow get together.
# resent: the WRITE packets that are sent again, for each one that is lost.
";
const HEADING: &str = "   Mb/s  rtt_us  queue_KiB  loss_%   mtu  senders     ms  |   tcp  write   read   fair  share  share  resent";
/// The results are exact, but for the last bit of a cube root, which differs between C libraries.
const TOLERANCE: f64 = 0.03;

/// Mb/s, round trip in µs, queue in KiB, loss in %, link MTU, senders, and the length of a run in ms.
type Row = (u64, u64, u64, f64, u32, usize, u64);

const ROWS: &[Row] = &[
    (10, 1000, 32, 0.0, 1500, 1, 20_000),
    (100, 1000, 64, 0.0, 1500, 1, 4000),
    (100, 100_000, 1280, 0.0, 1500, 1, 12_000),
    (500, 2000, 256, 0.1, 1500, 1, 2000),
    (500, 2000, 256, 1.0, 1500, 1, 2000),
    (500, 20_000, 1280, 0.0, 1500, 1, 4000),
    (1000, 200, 256, 0.0, 1500, 1, 1000),
    (1000, 5000, 64, 0.0, 1500, 1, 1500),
    (5000, 500, 2048, 0.0, 9000, 1, 600),
    (5000, 2000, 2048, 0.0, 9000, 1, 600),
    (25_000, 50, 256, 0.0, 9000, 1, 60),
    (100_000, 20, 512, 0.0, 9000, 1, 15),
    (100_000, 500, 8192, 0.0, 9000, 1, 30),
    (10, 100, 32, 0.0, 1500, 8, 20_000),
    (100, 100, 32, 0.0, 1500, 8, 3000),
    (100, 100, 32, 0.0, 1500, 32, 3000),
    (100, 100, 64, 0.0, 9000, 32, 6000),
    (1000, 2000, 256, 0.0, 1500, 100, 1000),
    (10_000, 100, 1024, 0.0, 9000, 1000, 400),
];

fn at(millis: u64) -> Instant {
    Instant::default() + Duration::from_millis(millis)
}

/// Streams to the receiver. Each completion of one brings its next post.
struct Traffic {
    streams: Vec<Stream>,
    cqs: Vec<Cq>,
    net: Dumbbell,
}

impl Traffic {
    fn new(link: Link, senders: usize) -> Self {
        let net = Dumbbell::new(link, senders);
        Self {
            streams: Vec::new(),
            cqs: (0..=senders).map(|index| net.host(index).cq(1 << 16)).collect(),
            net,
        }
    }

    fn add(&mut self, sender: usize, reads: bool, mtu: Mtu, length: u32, depth: u32) {
        let (hosts, cq) =
            ([sender, 0].map(|index| self.net.host(index)), &self.cqs[if reads { 0 } else { sender }]);
        let stream = Stream::new(hosts, cq, reads, mtu, length);
        (0..depth).for_each(|_| stream.post(self.streams.len() as u64));
        self.streams.push(stream);
    }

    /// Runs until `end`. `note` gets the stream and the time of each completion.
    fn run(&mut self, end: Instant, mut note: impl FnMut(usize, Instant)) {
        self.net.run(end, |host, now| {
            for Completion { wr_id, status, .. } in poll(&self.cqs[host], usize::MAX) {
                assert_eq!(status, Success, "a QP fails, though its peer lives");
                self.streams[wr_id as usize].post(wr_id);
                note(wr_id as usize, now);
            }
        });
    }

    /// The bytes of each stream and then of each TCP flow, in the last three quarters of a run.
    fn measure(&mut self, millis: u64) -> Vec<f64> {
        let [before, after] = [millis / 4, millis].map(|end| {
            self.run(at(end), |_, _| ());
            Vec::from_iter(
                self.streams.iter().map(Stream::bytes).chain(self.net.flows.iter().map(|flow| flow.bytes)),
            )
        });
        after.iter().zip(before).map(|(after, before)| (after - before) as f64).collect()
    }
}

fn line(&(megabits, round_trip, queue_kib, loss, link_mtu, senders, millis): &Row) -> String {
    let link = Link {
        megabits,
        round_trip: Duration::from_micros(round_trip),
        queue_kib,
        loss: loss / 100.0,
        is_jumbo: link_mtu > 1500,
    };
    let run = |streams: usize, reads: bool, flows: usize| {
        let mut traffic = Traffic::new(link, streams);
        (1..=streams).for_each(|sender| traffic.add(sender, reads, link.mtu(), 1 << 20, 32));
        (0..flows).for_each(|_| traffic.net.add_tcp());
        (traffic.measure(millis), traffic)
    };
    let goodput = |bytes: &[f64]| bytes.iter().sum::<f64>() / (megabits * 125 * (millis - millis / 4)) as f64;
    let jain = |bytes: &[f64]| {
        bytes.iter().sum::<f64>().powi(2)
            / (bytes.len() as f64 * bytes.iter().map(|each| each * each).sum::<f64>())
    };
    let (tcp, (write, writers), read) =
        (run(0, false, senders).0, run(senders, false, 0), run(senders, true, 0).0);
    let shares = [false, true].map(|reads| {
        (senders == 1).then(|| run(1, reads, 1).0).map(|bytes| bytes[0] / (bytes[0] + bytes[1]))
    });
    let resent: u64 = (1..=senders).map(|sender| writers.net.host(sender).counters().resent_pkts).sum();
    let resent = (writers.net.dropped > 0).then(|| resent as f64 / writers.net.dropped as f64);
    let fair = (senders > 1).then(|| jain(&write).min(jain(&read)));
    let results = [
        Some(goodput(&tcp)),
        Some(goodput(&write)),
        Some(goodput(&read)),
        fair,
        shares[0],
        shares[1],
        resent,
    ];
    let results = results.map(|result| result.map_or("-".into(), |value| format!("{value:.2}")));
    let inputs =
        format!("{megabits:7} {round_trip:7} {queue_kib:10} {loss:7} {link_mtu:5} {senders:8} {millis:6}  |");
    results.iter().fold(inputs, |line, result| format!("{line} {result:>6}"))
}

#[test]
fn goodput_and_fairness_are_as_in_the_table() {
    let halves = std::thread::scope(|scope| {
        let half = |first| scope.spawn(move || Vec::from_iter(ROWS.iter().skip(first).step_by(2).map(line)));
        [half(0), half(1)].map(|half| half.join().unwrap())
    });
    let lines = Vec::from_iter((0..ROWS.len()).map(|row| halves[row % 2][row / 2].as_str()));
    let table = format!("{LEGEND}\n{HEADING}\n{}\n", lines.join("\n"));
    if std::env::var_os("SIM_UPDATE").is_some() {
        std::fs::write(TABLE, &table).unwrap();
    }
    let kept = std::fs::read_to_string(TABLE).unwrap();
    let agree = |(new, old): (&str, &str)| match (new.parse::<f64>(), old.parse::<f64>()) {
        (Ok(new), Ok(old)) => (new - old).abs() <= TOLERANCE,
        _ => new == old,
    };
    let [new, old] = [&table, &kept].map(|text| Vec::from_iter(text.split_whitespace()));
    assert!(new.len() == old.len() && new.into_iter().zip(old).all(agree), "the table is now:\n{table}");
}

#[test]
fn a_small_message_waits_for_the_links_queue_and_not_for_bulk_on_other_qps() {
    let link = Link {
        megabits: 1000,
        round_trip: Duration::from_micros(200),
        queue_kib: 256,
        loss: 0.0,
        is_jumbo: false,
    };
    for reads in [false, true] {
        let (mut traffic, mut times) = (Traffic::new(link, 1), vec![Instant::default()]);
        traffic.add(1, reads, link.mtu(), 8, 1);
        (0..256).for_each(|_| traffic.add(1, reads, link.mtu(), 1 << 20, 2));
        traffic.run(at(1000), |stream, now| times.extend((stream == 0).then_some(now)));
        let mut waits = Vec::from_iter(times.windows(2).map(|pair| pair[1] - pair[0]));
        waits.sort();
        let (p99, bulk) =
            (waits[waits.len() * 99 / 100], traffic.streams.iter().map(Stream::bytes).sum::<u64>());
        assert!(p99 < Duration::from_millis(10) && bulk > 100_000_000, "{p99:?} beside {bulk} bytes");
    }
}
