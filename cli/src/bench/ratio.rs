//! What each row of urxe is compared with, and what the ratio should be.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::job::{Case, Subject};
use super::row::{KIB, LARGE_CQ, MIB, Operation, Row, Traffic};
use super::sample::Sample;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    /// Bytes a second, which for messages of one size is their rate.
    Throughput,
    /// The median latency.
    Latency,
    /// The 99th percentile of latency over the median.
    Tail,
    /// The memory of an idle QP, in KiB. Not a ratio.
    KibPerQp,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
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
            Measure::Latency => Some(ours.p50_us? / theirs.p50_us?),
            Measure::Tail => Some(ours.p99_us? / theirs.p50_us?),
            Measure::KibPerQp => Some(ours.bytes_per_qp? / f64::from(KIB)),
        });
        let holds = value.zip(self.target).map(|(value, target)| match target {
            Target::AtLeast(least) => value >= least,
            Target::AtMost(most) => value <= most,
        });
        Self { value, holds, ..self }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtLeast(least) => write!(f, "≥ {least}"),
            Self::AtMost(most) => write!(f, "≤ {most}"),
        }
    }
}

/// The ratios of a row, not yet evaluated. Over a link some have other targets than on one host.
pub fn of(row: Row, over_link: bool) -> Vec<Ratio> {
    use {Measure::*, Subject::*, Target::*};

    let mut ratios = Vec::new();
    let mut add = |measure, other, on, target| {
        ratios.push(Ratio {
            row,
            measure,
            against: Case { row: other, on },
            target,
            value: None,
            holds: None,
        });
    };
    match row {
        Row::Stream => return ratios,
        Row::Bandwidth(traffic) if traffic.is_plain() => {
            let put = Row::Bandwidth(Traffic::plain(Operation::Write, traffic.size));
            let mut over_kernel = None;
            if [64 * KIB, MIB].contains(&traffic.size) {
                add(Throughput, Row::Stream, Bare, (!over_link).then_some(AtLeast(0.9)));
                add(Throughput, Row::Stream, Tcp, Some(AtLeast(if over_link { 0.6 } else { 0.8 })));
                add(Throughput, put, Ucx, (!over_link).then_some(AtLeast(1.0)));
                over_kernel = Some(AtLeast(1.2));
            } else if row == put && traffic.size == 64 {
                add(Throughput, put, Ucx, Some(AtLeast(5.0)));
                over_kernel = Some(AtLeast(5.0));
            }
            add(Throughput, row, Kernel, over_kernel);
        }
        Row::Bandwidth(traffic) => {
            let one = Row::Bandwidth(Traffic::plain(traffic.operation, traffic.size));
            add(Throughput, one, Urxe, (traffic.qps == 1024).then_some(AtLeast(0.8)));
            add(Throughput, row, Kernel, None);
        }
        Row::Latency(traffic) if traffic.is_plain() => {
            let tag = Row::Latency(Traffic::plain(Operation::Send, 2));
            if row == tag {
                add(Latency, tag, Ucx, Some(AtMost(1.25)));
                add(Tail, row, Urxe, Some(AtMost(3.0)));
            } else if traffic == Traffic::plain(Operation::Write, 2) {
                add(Latency, tag, Ucx, Some(AtMost(2.0)));
            }
            add(Latency, row, Kernel, Some(AtMost(1.0)));
        }
        Row::Latency(traffic) => {
            add(Throughput, Row::Latency(Traffic::plain(traffic.operation, traffic.size)), Urxe, None);
            add(Throughput, row, Kernel, None);
        }
        Row::Idle(0) | Row::Cq(LARGE_CQ) | Row::Threads(1) | Row::Checked(_) => {}
        Row::Idle(_) => {
            add(Throughput, Row::Idle(0), Urxe, Some(AtLeast(0.95)));
            add(KibPerQp, row, Urxe, Some(AtMost(4.0)));
        }
        Row::Cq(entries) => add(Throughput, Row::Cq(LARGE_CQ), Urxe, (entries >= 16).then_some(AtLeast(0.7))),
        Row::Threads(_) => add(Throughput, Row::Threads(1), Urxe, None),
    }
    match row {
        Row::Latency(traffic) if traffic.is_plain() => add(Latency, row, Sockets, Some(AtMost(1.05))),
        _ => add(Throughput, row, Sockets, Some(AtLeast(0.95))),
    }
    ratios
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::row;

    #[test]
    fn every_ratio_is_against_something_that_can_run() {
        for ratio in row::select(&[], false).unwrap().into_iter().flat_map(|row| of(row, false)) {
            assert!(ratio.against.on.can_run(ratio.against.row), "{ratio:?}");
        }
    }

    #[test]
    fn throughput_compares_bytes_and_an_unmeasured_peer_gives_no_verdict() {
        let median = |case: Case| match case.on {
            Subject::Urxe => Some(Sample::of_rate(7.0)),
            Subject::Tcp => Some(Sample::of_rate(160.0)),
            _ => None,
        };
        for (over_link, holds) in [(false, false), (true, true)] {
            for ratio in of("read-bw-1M".parse().unwrap(), over_link) {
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
