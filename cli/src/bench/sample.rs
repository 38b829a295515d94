//! The result of one run, read from what its program printed.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::job::{Case, Program};
use super::row::{MIB, Operation, Traffic};

/// Whatever a program does not report is left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// For a latency row, round trips.
    pub messages_per_s: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub p50_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub p99_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub p999_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_s_per_gb: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes_per_qp: Option<f64>,
}

impl Sample {
    pub fn of_rate(messages_per_s: f64) -> Self {
        Self { messages_per_s, ..Self::default() }
    }

    pub fn parse(case: Case, output: &str) -> Result<Self> {
        let sample = match case.program() {
            Program::Perftest(traffic) if case.is_latency() => perftest_latency(output, traffic),
            Program::Perftest(_) => perftest_bandwidth(output),
            Program::Iperf => iperf(output, case.row.size()),
            Program::Ucx => ucx(output, case.is_latency()),
            Program::Worker => serde_json::from_str(output).ok(),
        };
        let last_line = output.trim().lines().last().unwrap_or_default();
        sample.with_context(|| format!("no result in the output, which ends {last_line:?}"))
    }

    /// Of clients that ran at once, rates add up and the worst latency counts.
    pub fn beside(self, other: Self) -> Self {
        let worst = |a: Option<f64>, b| Some(a?.max(b?));
        Self {
            messages_per_s: self.messages_per_s + other.messages_per_s,
            p50_us: worst(self.p50_us, other.p50_us),
            p99_us: worst(self.p99_us, other.p99_us),
            p999_us: worst(self.p999_us, other.p999_us),
            ..self
        }
    }

    /// The median of each figure.
    pub fn median(samples: &[Self]) -> Option<Self> {
        let of = |figure: fn(&Self) -> Option<f64>| median(samples.iter().filter_map(figure).collect());
        Some(Self {
            messages_per_s: of(|sample| Some(sample.messages_per_s))?,
            p50_us: of(|sample| sample.p50_us),
            p99_us: of(|sample| sample.p99_us),
            p999_us: of(|sample| sample.p999_us),
            cpu_s_per_gb: of(|sample| sample.cpu_s_per_gb),
            bytes_per_qp: of(|sample| sample.bytes_per_qp),
        })
    }

    pub fn gigabytes_per_s(self, size: u32) -> f64 {
        self.messages_per_s * f64::from(size) / 1e9
    }
}

pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let last = values.len().checked_sub(1)?;
    Some(values[last / 2].midpoint(values[last.div_ceil(2)]))
}

/// The first line after `heading` that starts with `N` numbers.
fn numbers_under<const N: usize>(heading: &str, output: &str) -> Option<[f64; N]> {
    output.split_once(heading)?.1.lines().skip(1).find_map(|line| {
        let fields = line.split([' ', '\t', ',']).filter(|field| !field.is_empty());
        fields.take(N).map_while(|field| field.parse().ok()).collect::<Vec<_>>().try_into().ok()
    })
}

fn perftest_bandwidth(output: &str) -> Option<Sample> {
    let [size, _, _, mib_per_s, millions_per_s] = numbers_under("BW average", output)?;
    // Both are rounded, the one to 0.01 MiB/s and the other to a message a second.
    let finer =
        if size > 0.01 * f64::from(MIB) { mib_per_s * f64::from(MIB) / size } else { millions_per_s * 1e6 };
    Some(Sample::of_rate(finer))
}

fn perftest_latency(output: &str, traffic: Traffic) -> Option<Sample> {
    let [_, _, _, _, p50, mean, _, p99, p999] = numbers_under("t_typical", output)?;
    // Sends and writes are reported as half a round trip, reads and atomics as a whole one.
    let round_trip =
        if matches!(traffic.operation, Operation::Send | Operation::Write) { 2.0 * mean } else { mean };
    Some(Sample {
        p50_us: Some(p50),
        p99_us: Some(p99),
        p999_us: Some(p999),
        ..Sample::of_rate(1e6 / round_trip)
    })
}

fn iperf(output: &str, size: u32) -> Option<Sample> {
    let report: serde_json::Value = serde_json::from_str(output).ok()?;
    let bits_per_s = report["end"]["sum_received"]["bits_per_second"].as_f64()?;
    Some(Sample::of_rate(bits_per_s / 8.0 / f64::from(size)))
}

fn ucx(output: &str, is_latency: bool) -> Option<Sample> {
    let [_, p50, _, _, _, _, _, per_s] = numbers_under("overall_mr", output)?;
    Some(match is_latency {
        true => Sample { p50_us: Some(p50), ..Sample::of_rate(per_s / 2.0) },
        false => Sample::of_rate(per_s),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::job::Subject::{self, Kernel, Tcp, Ucx};

    fn parse(row: &str, on: Subject, output: &str) -> Result<Sample> {
        Sample::parse(Case { row: row.parse().unwrap(), on }, output)
    }

    fn rate(row: &str, on: Subject, output: &str) -> String {
        format!("{:.2}", parse(row, on, output).unwrap().messages_per_s)
    }

    #[test]
    fn a_perftest_rate_comes_from_the_finer_column() {
        assert_eq!(rate("write-bw-64K", Kernel, include_str!("captured/write_bw.txt")), "344.16");
        assert_eq!(rate("send-bw-8M", Kernel, include_str!("captured/send_bw.txt")), "3.98");
        assert_eq!(rate("atomic-bw-8", Kernel, include_str!("captured/atomic_bw.txt")), "10788.00");
    }

    #[test]
    fn perftest_latency_has_three_percentiles() {
        let sample = parse("send-lat-2", Kernel, include_str!("captured/send_lat.txt")).unwrap();
        assert_eq!([sample.p50_us, sample.p99_us, sample.p999_us], [905.81, 3652.14, 5238.26].map(Some));
        assert_eq!(sample.messages_per_s.round(), 429.0);
    }

    #[test]
    fn iperf_is_counted_at_the_receiver() {
        assert_eq!(rate("stream", Tcp, include_str!("captured/iperf3.json")), "28009.66");
    }

    #[test]
    fn ucx_has_a_median_and_no_other_percentile() {
        let sample = parse("send-lat-2", Ucx, include_str!("captured/ucx_tag_lat.txt")).unwrap();
        assert_eq!(sample, Sample { p50_us: Some(10.984), ..Sample::of_rate(3403.0) });
        let sample = parse("write-bw-64K", Ucx, include_str!("captured/ucx_ucp_put_bw.txt")).unwrap();
        assert_eq!(sample, Sample::of_rate(6858.0));
    }

    #[test]
    fn output_without_a_result_gives_no_figure() {
        let whole = include_str!("captured/write_bw.txt");
        parse("write-bw-64K", Kernel, &whole[..whole.find("21.51").unwrap()]).unwrap_err();
        parse("stream", Tcp, r#"{"end": {}, "error": "unable to connect to server"}"#).unwrap_err();
    }

    #[test]
    fn the_median_of_an_even_number_is_between_the_middle_two() {
        assert_eq!(median(vec![9.0, 1.0, 2.0]), Some(2.0));
        assert_eq!(median(vec![9.0, 1.0, 2.0, 4.0]), Some(3.0));
        assert_eq!(median(vec![]), None);
    }
}
