//! The comparisons that are made for each row on urxe, and the target for each ratio.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::case::{Case, Subject};
use super::link::Link;
use super::row::{Application, Fault, KIB, LARGE_CQ, MIB, Operation, Row, Traffic, Transport};
use super::sample::Sample;

/// The sizes at which bandwidth is compared with a stream's.
const LARGE_SIZES: [u32; 2] = [64 * KIB, MIB];
/// The 10 ms target for a small write's p99 applies only if the round trip with a full queue is below this.
const SHORT_PATH: Duration = Duration::from_millis(5);
/// From this round trip on, kernel rxe's window of 128 packets leaves most of a link idle.
const LONG_PATH: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    /// Bytes a second, divided by those of the other case.
    Throughput,
    /// The median latency, or the mean where the program gives no median.
    Latency,
    /// The 99th percentile of latency, divided by the median.
    Tail,
    /// The memory of an idle QP, in KiB. Not a ratio.
    KibPerQp,
    /// The 99th percentile of latency, divided by that of the other case.
    P99,
    /// The 99th percentile of latency, in milliseconds. Not a ratio.
    P99Ms,
    /// The row's share of the bytes that it and its rival TCP flow carried together.
    Share,
    /// The data packets that were sent again, for each one that the link dropped.
    ResentPerLost,
}

/// The connection between the two ends, which decides the targets.
#[derive(Clone, Copy)]
pub enum Path<'a> {
    OneHost,
    /// A real network to a `--peer`, with unknown rate and delay.
    Peer,
    Emulated(&'a Link),
    /// An emulated link between two guests, whose CPUs may be slower than the link.
    Guests(&'a Link),
}

impl<'a> Path<'a> {
    pub fn link(self) -> Option<&'a Link> {
        match self {
            Self::OneHost | Self::Peer => None,
            Self::Emulated(link) | Self::Guests(link) => Some(link),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    Between(f64, f64),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Ratio {
    pub row: Row,
    pub measure: Measure,
    pub against: Case,
    pub target: Option<Target>,
    /// Absent unless both sides were measured.
    pub value: Option<f64>,
    pub holds: Option<bool>,
}

impl Ratio {
    /// Fills in the value from the medians of one run.
    pub fn evaluate(self, median: impl Fn(Case) -> Option<Sample>) -> Self {
        let samples = median(Case { row: self.row, on: Subject::Urxe }).zip(median(self.against));
        let value = samples.and_then(|(ours, theirs)| match self.measure {
            Measure::Throughput => {
                Some(ours.gigabytes_per_s(self.row.size()) / theirs.gigabytes_per_s(self.against.row.size()))
            }
            Measure::Latency => Some(ours.latency_us()? / theirs.latency_us()?),
            Measure::Tail => Some(ours.p99_us? / theirs.p50_us?),
            Measure::KibPerQp => Some(ours.bytes_per_qp? / f64::from(KIB)),
            Measure::P99 => Some(ours.p99_us? / theirs.p99_us?),
            Measure::P99Ms => Some(ours.p99_us? / 1e3),
            Measure::Share => {
                let own = ours.gigabytes_per_s(self.row.size());
                Some(own / (own + ours.rival_gb_per_s?))
            }
            Measure::ResentPerLost => ours.resent_per_lost,
        });
        let holds = value.zip(self.target).map(|(value, target)| match target {
            Target::AtLeast(least) => value >= least,
            Target::AtMost(most) => value <= most,
            Target::Between(least, most) => (least..=most).contains(&value),
        });
        Self { value, holds, ..self }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtLeast(least) => write!(f, "≥ {least}"),
            Self::AtMost(most) => write!(f, "≤ {most}"),
            Self::Between(least, most) => write!(f, "{least} to {most}"),
        }
    }
}

/// The ratios of a row, not yet evaluated.
pub fn of(row: Row, path: Path<'_>) -> Vec<Ratio> {
    match path {
        _ if row == Row::Stream => Vec::new(),
        Path::OneHost => at_full_speed(row, false),
        Path::Peer => at_full_speed(row, true),
        Path::Emulated(link) => on_link(row, link, false),
        Path::Guests(link) => on_link(row, link, true),
    }
}

/// The ratios on an emulated link. The link is the bottleneck, so these judge the protocol, not its CPU cost.
fn on_link(row: Row, link: &Link, in_guests: bool) -> Vec<Ratio> {
    use {Measure::*, Subject::*, Target::*};

    let mut ratios = Ratios { row, list: Vec::new() };
    let is_bulk = row.size() >= 64 * KIB && !row.is_latency();
    // TCP in an emulated guest needs far less CPU time than either RDMA device.
    let over_tcp = |target| Some(target).filter(|_| !in_guests);
    match row {
        Row::Bandwidth(traffic) if traffic.has_rival => {
            ratios.add(Share, row, Urxe, over_tcp(Between(0.3, 0.7)).filter(|_| !link.is_lossy()));
        }
        Row::Bandwidth(_) => {
            let least = if link.is_lossy() { 1.2 } else { 0.9 };
            ratios.add(Throughput, Row::Stream, Tcp, over_tcp(AtLeast(least)).filter(|_| is_bulk));
            if link.is_lossy() && !link.offload && !in_guests {
                ratios.add(ResentPerLost, row, Urxe, Some(AtMost(3.0)));
            }
        }
        Row::Incast(_) => ratios.add_same_row(Tcp, over_tcp(AtLeast(0.8))),
        Row::Loaded(_) => {
            ratios.add_same_row(Tcp, None);
            ratios.add(
                P99Ms,
                row,
                Urxe,
                over_tcp(AtMost(10.0)).filter(|_| link.loaded_round_trip() < SHORT_PATH),
            );
        }
        _ => ratios.add_same_row(Tcp, over_tcp(AtLeast(0.9)).filter(|_| is_bulk)),
    }
    let over_kernel =
        if is_bulk && link.round_trip() >= LONG_PATH { AtLeast(2.0) } else { ratios.within(0.0) };
    ratios.add_same_row(Kernel, Some(over_kernel).filter(|_| !row.has_rival()));
    ratios.add_same_row(Sockets, None);
    ratios.add_same_row(Baseline, None);
    ratios.list
}

/// The ratios where the CPUs are the bottleneck. `over_link` selects the targets for two hosts.
fn at_full_speed(row: Row, over_link: bool) -> Vec<Ratio> {
    use {Measure::*, Subject::*, Target::*};

    let mut ratios = Ratios { row, list: Vec::new() };
    match row {
        Row::Bandwidth(traffic) if traffic.has_rival => ratios.add(Share, row, Urxe, None),
        Row::Bandwidth(traffic) if traffic.is_plain() => ratios.add_bandwidth(traffic, over_link),
        Row::Bandwidth(traffic) => ratios.add_variant(traffic),
        Row::Latency(traffic) if traffic.is_plain() => ratios.add_latency(traffic),
        Row::Latency(traffic) => {
            let plain = Row::Latency(Traffic::plain(traffic.operation, traffic.size));
            ratios.add(Throughput, plain, Urxe, None);
        }
        Row::Stream | Row::Idle(0) | Row::Cq(LARGE_CQ) | Row::Threads(1) | Row::Checked(_) => {}
        Row::Idle(_) => {
            ratios.add(Throughput, Row::Idle(0), Urxe, Some(AtLeast(0.95)));
            ratios.add(KibPerQp, row, Urxe, Some(AtMost(4.0)));
        }
        Row::Cq(entries) => {
            ratios.add(Throughput, Row::Cq(LARGE_CQ), Urxe, (entries >= 16).then_some(AtLeast(0.7)));
        }
        Row::Threads(_) => ratios.add(Throughput, Row::Threads(1), Urxe, None),
        Row::Application(..) | Row::Epoll(..) | Row::Valkey(_) | Row::Incast(_) | Row::Loaded(_) => {
            ratios.add_same_row(Tcp, over_tcp(row).filter(|_| over_link))
        }
    }
    ratios.add_same_row(Kernel, if over_link { Some(ratios.within(0.0)) } else { over_local_kernel(row) });
    ratios.add_same_row(Sockets, Some(ratios.within(0.05)));
    ratios.add_same_row(Baseline, Some(ratios.within(0.05)));
    ratios.list
}

/// The target for a program's result on urxe, divided by the same program's result on TCP.
fn over_tcp(row: Row) -> Option<Target> {
    use {Application::*, Target::*};

    match row {
        Row::Application(UcxLatency, _) => Some(AtMost(1.0)),
        // libfabric signals every send, and so sends twice where TCP sends once.
        Row::Application(Fabric | Qperf, _) => Some(AtMost(1.5)),
        Row::Application(UcxBandwidth, _) | Row::Valkey(1) => Some(AtLeast(0.9)),
        Row::Application(MooncakeWrite | MooncakeRead, _) => Some(AtLeast(0.7)),
        Row::Valkey(50) => Some(AtLeast(1.1)),
        Row::Valkey(500) => Some(AtLeast(1.0)),
        Row::Application(Iscsi, _) => Some(AtLeast(1.3)),
        Row::Epoll(_, 1) => Some(AtLeast(0.7)),
        Row::Epoll(_, 50) => Some(AtLeast(1.0)),
        _ => None,
    }
}

/// The target relative to kernel rxe on one host, where the kernel skips the network stack.
fn over_local_kernel(row: Row) -> Option<Target> {
    let traffic = row.traffic().filter(|traffic| traffic.is_plain())?;
    match (row.is_latency(), traffic.operation, traffic.size) {
        (true, Operation::Write, _) => Some(Target::AtMost(2.0)),
        (true, ..) => Some(Target::AtMost(1.0)),
        (_, Operation::Write, 64) => Some(Target::AtLeast(5.0)),
        (.., size) => LARGE_SIZES.contains(&size).then_some(Target::AtLeast(1.2)),
    }
}

struct Ratios {
    row: Row,
    list: Vec<Ratio>,
}

impl Ratios {
    fn add(&mut self, measure: Measure, other: Row, on: Subject, target: Option<Target>) {
        if on.can_run(other) {
            let against = Case { row: other, on };
            self.list.push(Ratio { row: self.row, measure, against, target, value: None, holds: None });
        }
    }

    fn add_same_row(&mut self, on: Subject, target: Option<Target>) {
        self.add(self.usual_measure(), self.row, on, target);
    }

    /// The measure for comparing this row across subjects. Several pairs of processes share cores, so they
    /// are judged by their total rate even in a latency row.
    fn usual_measure(&self) -> Measure {
        let is_shared = self.row.traffic().is_some_and(|traffic| traffic.pairs > 1);
        match self.row {
            Row::Loaded(_) => Measure::P99,
            row if row.is_latency() && !is_shared => Measure::Latency,
            _ => Measure::Throughput,
        }
    }

    /// A target of being worse than the other case by at most `share`.
    fn within(&self, share: f64) -> Target {
        match self.usual_measure() {
            Measure::Latency | Measure::P99 => Target::AtMost(1.0 + share),
            _ => Target::AtLeast(1.0 - share),
        }
    }

    fn add_bandwidth(&mut self, Traffic { operation, size, .. }: Traffic, over_link: bool) {
        use {Measure::*, Operation::*, Subject::*, Target::*};

        let [write, send] = [Write, Send].map(|operation| Row::Bandwidth(Traffic::plain(operation, size)));
        if LARGE_SIZES.contains(&size) {
            let over_tcp = match operation {
                Send if over_link => 0.6,
                Send => 0.8,
                _ => 1.0,
            };
            self.add(Throughput, Row::Stream, Bare, (!over_link).then_some(AtLeast(0.9)));
            self.add(Throughput, Row::Stream, Tcp, Some(AtLeast(over_tcp)));
            self.add(Throughput, write, Ucx, (!over_link).then_some(AtLeast(1.0)));
        } else if (operation, size) == (Write, 64) {
            self.add(Throughput, write, Ucx, Some(AtLeast(5.0)));
        }
        if operation != Send && (2 * KIB..=MIB).contains(&size) {
            self.add(Throughput, send, Urxe, Some(AtLeast(if operation == Write { 0.8 } else { 0.6 })));
        }
    }

    /// Compares a variant, such as one with faults, UD or many QPs, with the same traffic without that
    /// feature.
    fn add_variant(&mut self, traffic: Traffic) {
        let (other, least) = match (traffic.fault, traffic.transport) {
            (Some(Fault::Jitter), _) => (Traffic { fault: Some(Fault::Delay), ..traffic }, Some(0.5)),
            (Some(Fault::Reorder), _) => (Traffic { fault: None, ..traffic }, Some(0.8)),
            (Some(Fault::Delay), _) => return,
            (None, Transport::Uc | Transport::Ud) => {
                (Traffic { transport: Transport::Rc, ..traffic }, Some(0.7))
            }
            (None, Transport::Rc) => {
                (Traffic::plain(traffic.operation, traffic.size), (traffic.qps == 1024).then_some(0.8))
            }
        };
        self.add(Measure::Throughput, Row::Bandwidth(other), Subject::Urxe, least.map(Target::AtLeast));
    }

    fn add_latency(&mut self, traffic: Traffic) {
        use {Measure::*, Subject::*, Target::*};

        let send = Row::Latency(Traffic::plain(Operation::Send, 2));
        if self.row == send {
            self.add(Latency, send, Bare, Some(AtMost(1.25)));
            self.add(Latency, send, Ucx, None);
            self.add(Tail, send, Urxe, Some(AtMost(3.0)));
        } else if traffic == Traffic::plain(Operation::Write, 2) {
            self.add(Latency, send, Ucx, Some(AtMost(2.0)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each target of a row over a link, against urxe itself, TCP or the bare loop.
    fn targets(row: &str) -> Vec<String> {
        let ratios = of(row.parse().unwrap(), Path::Peer).into_iter();
        let ratios =
            ratios.filter(|ratio| matches!(ratio.against.on, Subject::Urxe | Subject::Tcp | Subject::Bare));
        ratios.filter_map(|ratio| Some(format!("{} {}", ratio.against, ratio.target?))).collect()
    }

    #[test]
    fn a_row_is_compared_with_the_one_that_differs_in_one_thing() {
        assert_eq!(targets("qperf-lat-2"), ["qperf-lat-2 on tcp ≤ 1.5"]);
        assert_eq!(targets("read-bw-8K"), ["send-bw-8K on urxe ≥ 0.6"]);
        assert_eq!(targets("send-bw-64-ud"), ["send-bw-64 on urxe ≥ 0.7"]);
        assert_eq!(targets("read-bw-64K-jitter"), ["read-bw-64K-delay on urxe ≥ 0.5"]);
        assert_eq!(targets("write-bw-64K-reorder"), ["write-bw-64K on urxe ≥ 0.8"]);
    }

    #[test]
    fn a_share_must_be_neither_small_nor_large() {
        let (row, link) = ("write-bw-1M-rival".parse().unwrap(), &crate::link::parse("office").unwrap()[0]);
        let verdicts = [4.0, 1.0, 0.25].map(|rival| {
            let sample = Sample::of_rate(100.0);
            let sample = Sample { rival_gb_per_s: Some(rival * sample.gigabytes_per_s(MIB)), ..sample };
            let share = of(row, Path::Emulated(link))[0].evaluate(|_| Some(sample));
            format!("{:.1} {}", share.value.unwrap(), share.holds.unwrap())
        });
        assert_eq!(verdicts, ["0.2 false", "0.5 true", "0.8 false"]);
    }

    #[test]
    fn throughput_compares_bytes_and_an_unmeasured_peer_gives_no_verdict() {
        let median = |case: Case| match case.on {
            Subject::Urxe => Some(Sample::of_rate(7.0)),
            Subject::Tcp => Some(Sample::of_rate(160.0)),
            _ => None,
        };
        for (path, holds) in [(Path::OneHost, false), (Path::Peer, true)] {
            for ratio in of("send-bw-1M".parse().unwrap(), path) {
                let ratio = ratio.evaluate(median);
                let is_tcp = ratio.against.on == Subject::Tcp;
                assert_eq!(
                    ratio.value.map(|value| format!("{value:.3}")),
                    is_tcp.then(|| "0.700".to_owned())
                );
                assert_eq!(ratio.holds, is_tcp.then_some(holds));
            }
        }
    }
}
