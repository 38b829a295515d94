//! A report as tables, for the terminal and for the page.

use super::ratio::{Measure, Ratio};
use super::report::{Measurement, Report};
use super::row::{KIB, Row};
use super::sample::Sample;
use crate::columns;

const ABSENT: &str = "-";
pub const HOLDS: &str = "holds";
pub const MISSED: &str = "MISSED";

pub struct Table {
    pub title: &'static str,
    pub headings: &'static [&'static str],
    /// The number of leading columns that hold labels. The rest hold figures.
    pub labels: usize,
    pub lines: Vec<Vec<String>>,
}

impl Table {
    fn text(&self) -> String {
        let headings = self.headings.iter().map(ToString::to_string).collect();
        let lines = columns::align([&headings].into_iter().chain(&self.lines), self.labels);
        format!("\n{}\n{}\n", self.title, lines.join("\n"))
    }
}

/// Returns the report's tables, omitting the empty ones.
pub fn tables(report: &Report) -> Vec<Table> {
    let results =
        |is_latency| report.results.iter().filter(move |result| result.case.row.is_latency() == is_latency);
    let tables = [
        Table {
            title: "Throughput",
            headings: &["row", "on", "Gb/s", "M messages/s", "spread", "CPU s/GB"],
            labels: 2,
            lines: results(false).map(throughput_line).collect(),
        },
        Table {
            title: "Latency",
            headings: &["row", "on", "p50 µs", "mean µs", "p99 µs", "p99.9 µs", "spread", "k round trips/s"],
            labels: 2,
            lines: results(true).map(latency_line).collect(),
        },
        Table {
            title: "Other traffic, and resends",
            headings: &["row", "on", "Gb/s beside it", "resent for each lost"],
            labels: 2,
            lines: report.results.iter().filter_map(contention_line).collect(),
        },
        Table {
            title: "Ratios of urxe",
            headings: &["row", "measure", "ratio", "target", ""],
            labels: 2,
            lines: report.ratios.iter().filter_map(ratio_line).collect(),
        },
    ];
    tables.into_iter().filter(|table| !table.lines.is_empty()).collect()
}

/// The verdict on the targets, then what was not measured and why.
pub fn remarks(report: &Report) -> Vec<String> {
    let targets = || report.ratios.iter().filter(|ratio| ratio.target.is_some());
    let [held, missed, open] =
        [Some(true), Some(false), None].map(|holds| targets().filter(|ratio| ratio.holds == holds).count());
    let verdict =
        targets().next().map(|_| format!("Targets: {held} held, {missed} missed, {open} not measured."));
    let failure = |result: &Measurement| Some(format!("Failed: {}: {}", result.case, result.error.as_ref()?));
    verdict.into_iter().chain(report.notes.clone()).chain(report.results.iter().filter_map(failure)).collect()
}

pub fn text(report: &Report) -> String {
    let details = report.details().into_iter().map(|(label, text)| format!("{label}: {text}\n"));
    let tables = tables(report).into_iter().map(|table| table.text());
    let remarks = remarks(report).into_iter().map(|remark| format!("\n{remark}"));
    details.chain(tables).chain(remarks).collect()
}

/// Formats a row's main figure: latency, message rate for small messages, or else bandwidth.
pub fn headline(row: Row, sample: Sample) -> String {
    match sample.latency_us() {
        Some(latency) => format!("{} µs", figure(latency)),
        None if row.size() < KIB => format!("{} M messages/s", figure(sample.messages_per_s / 1e6)),
        None => format!("{} Gb/s", figure(8.0 * sample.gigabytes_per_s(row.size()))),
    }
}

/// Formats a value with three significant digits, or more if its integer part is longer.
pub fn figure(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 9.0) as usize } else { 0 };
    format!("{value:.decimals$}")
}

fn throughput_line(result: &Measurement) -> Vec<String> {
    let median = result.median;
    let gigabits = median.map(|median| 8.0 * median.gigabytes_per_s(result.message_bytes));
    let messages =
        median.filter(|_| result.case.row != Row::Stream).map(|median| median.messages_per_s / 1e6);
    let cpu = median.and_then(|median| median.cpu_s_per_gb);
    line(result, &[gigabits, messages], cpu)
}

fn latency_line(result: &Measurement) -> Vec<String> {
    let median = result.median.unwrap_or_default();
    let rate = result.median.map(|median| median.messages_per_s / 1e3);
    line(result, &[median.p50_us, median.mean_us, median.p99_us, median.p999_us], rate)
}

fn contention_line(result: &Measurement) -> Option<Vec<String>> {
    let median = result.median?;
    let figures = [median.rival_gb_per_s.map(|gigabytes| 8.0 * gigabytes), median.resent_per_lost];
    let labels = [result.case.row.to_string(), result.case.on.to_string()];
    figures.iter().any(Option::is_some).then(|| labels.into_iter().chain(figures.iter().map(cell)).collect())
}

fn cell(value: &Option<f64>) -> String {
    value.map_or(ABSENT.to_owned(), figure)
}

fn line(result: &Measurement, figures: &[Option<f64>], last: Option<f64>) -> Vec<String> {
    let spread = match result.spread() {
        _ if result.error.is_some() => "failed".to_owned(),
        Some(spread) => format!("{:.0}%", 100.0 * spread),
        None => ABSENT.to_owned(),
    };
    let labels = [result.case.row.to_string(), result.case.on.to_string()];
    labels.into_iter().chain(figures.iter().map(cell)).chain([spread, cell(&last)]).collect()
}

fn ratio_line(ratio: &Ratio) -> Option<Vec<String>> {
    let against =
        if ratio.against.row == ratio.row { ratio.against.on.to_string() } else { ratio.against.to_string() };
    let measure = match ratio.measure {
        Measure::Throughput => format!("throughput / {against}"),
        Measure::Latency => format!("latency / {against}"),
        Measure::Tail => "p99 / p50".to_owned(),
        Measure::KibPerQp => "KiB for each idle QP".to_owned(),
        Measure::P99 => format!("p99 / {against}"),
        Measure::P99Ms => "p99 in ms".to_owned(),
        Measure::Share => "share beside tcp".to_owned(),
        Measure::ResentPerLost => "resent for each lost".to_owned(),
    };
    let target = ratio.target.map(|target| target.to_string()).unwrap_or_default();
    let verdict = ratio.holds.map_or("", |holds| if holds { HOLDS } else { MISSED });
    Some(vec![ratio.row.to_string(), measure, figure(ratio.value?), target, verdict.to_owned()])
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;
    use crate::case::{Case, Subject};

    #[test]
    fn figures_keep_three_digits() {
        assert_eq!(
            [0.0, 0.012345, 1.0, 98.76, 12345.6].map(figure),
            ["0", "0.0123", "1.00", "98.8", "12346"]
        );
    }

    #[test]
    fn a_case_that_fails_in_any_round_has_no_figures() {
        let mut result = Measurement::new(Case { row: "write-bw-1K".parse().unwrap(), on: Subject::Urxe });
        for rate in [1.1e6, 0.9e6, 1e6] {
            result.add(Ok(Sample::of_rate(rate)));
        }
        assert_eq!(throughput_line(&result), ["write-bw-1K", "urxe", "8.19", "1.00", "20%", "-"]);
        result.add(Err(anyhow!("hung")));
        assert_eq!(throughput_line(&result), ["write-bw-1K", "urxe", "-", "-", "failed", "-"]);
    }
}
