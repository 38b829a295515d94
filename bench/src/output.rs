//! Reads a sample from what a program printed.

use anyhow::{Context, Result};

use super::case::{Case, Program, Subject};
use super::row::{MIB, Operation, Row, Traffic};
use super::sample::Sample;

pub fn parse(case: Case, output: &str) -> Result<Sample> {
    let sample = match case.program() {
        Program::Perftest(traffic) if case.row.is_latency() => perftest_latency(output, traffic),
        Program::Perftest(_) => perftest_bandwidth(output),
        Program::Iperf => iperf(output, case.row.size()),
        Program::Ucx => ucx(output, case.row.is_latency()),
        Program::Fabric => fabric(output),
        Program::Qperf => qperf(output),
        Program::Iscsi => number_after("iops average", output).map(Sample::of_rate),
        Program::Valkey => valkey(output).map(Sample::of_rate),
        Program::Mooncake(_) | Program::Worker => serde_json::from_str(output).ok(),
    };
    let last_line = output.trim().lines().last().unwrap_or_default();
    sample.with_context(|| format!("no result in the output, which ends {last_line:?}"))
}

/// The GB/s of the TCP flow that ran beside a case.
pub fn parse_rival(output: &str) -> Result<f64> {
    Ok(parse(Case { row: Row::Stream, on: Subject::Tcp }, output)?.gigabytes_per_s(Row::Stream.size()))
}

/// The number that follows the last `label`.
fn number_after(label: &str, output: &str) -> Option<f64> {
    output.rsplit_once(label)?.1.split_whitespace().next()?.parse().ok()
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
    // perftest rounds bandwidth to 0.01 MiB/s and rate to one message a second. Use the more precise.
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

fn fabric(output: &str) -> Option<Sample> {
    let (headings, figures) = output.split_once("usec/xfer")?;
    let column = headings.lines().last()?.split_whitespace().count();
    figures.lines().nth(1)?.split_whitespace().nth(column)?.parse().ok().map(of_half_round_trip)
}

fn qperf(output: &str) -> Option<Sample> {
    number_after("latency  =", output).map(|nanoseconds| of_half_round_trip(nanoseconds / 1e3))
}

fn valkey(output: &str) -> Option<f64> {
    output.split_once("\"SET\",\"")?.1.split('"').next()?.parse().ok()
}

fn of_half_round_trip(mean_us: f64) -> Sample {
    Sample { mean_us: Some(mean_us), ..Sample::of_rate(1e6 / (2.0 * mean_us)) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::case::Subject::{Kernel, Tcp, Ucx};

    fn parse(row: &str, on: Subject, output: &str) -> Result<Sample> {
        super::parse(Case { row: row.parse().unwrap(), on }, output)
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
    fn libfabric_and_qperf_give_the_mean_of_half_a_round_trip() {
        let sample = parse("fabric-lat-64", Tcp, include_str!("captured/fi_pingpong.txt")).unwrap();
        assert_eq!((sample.mean_us, sample.messages_per_s.round()), (Some(374.52), 1335.0));
        let sample = parse("qperf-lat-2", Kernel, include_str!("captured/qperf.txt")).unwrap();
        assert_eq!((sample.mean_us, sample.messages_per_s.round()), (Some(245.58), 2036.0));
    }

    #[test]
    fn valkey_gives_its_requests_a_second() {
        let output = "\"test\",\"rps\",\"avg_latency_ms\"\n\"SET\",\"81300.81\",\"0.412\"\n";
        assert_eq!(rate("valkey-set-50", Tcp, output), "81300.81");
    }

    #[test]
    fn the_last_average_of_iscsi_perf_counts() {
        let output = "\r00:00:01 - lba 8, iops current 9 (0 MB/s), iops average 9 (0 MB/s), in_flight 32, busy 0 \
                      \riops average 4775 (18 MB/s)\n\nfinished.\n";
        assert_eq!(parse("iscsi-read-4K", Kernel, output).unwrap(), Sample::of_rate(4775.0));
    }
}
