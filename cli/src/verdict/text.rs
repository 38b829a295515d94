//! The text that `--summary` prints.

use std::collections::BTreeMap;

use super::quantity::bytes;
use super::summary::{Counts, Summary};
use crate::stat::printable;
use urxe_bench::columns;

pub fn lines(summary: &Summary) -> Vec<String> {
    let Summary { counts, command, seconds, .. } = summary;
    let end = match (summary.exit_code, summary.signal) {
        (Some(code), _) => format!("exited with {code}"),
        (_, Some(signal)) => format!("was killed by signal {signal}"),
        _ => "hung".into(),
    };
    let mut rows = Vec::new();
    let mut row = |name: &str, values: Vec<String>, otherwise: &str| {
        let values = if values.is_empty() { vec![otherwise.into()] } else { values };
        let names = [name].into_iter().chain(std::iter::repeat(""));
        rows.extend(names.zip(values).map(|(name, value)| [name.to_owned(), value]));
    };
    let some = |text: String| Vec::from_iter((!text.is_empty()).then_some(text));
    row("processes", some(processes(summary)), "none opened a device");
    row("QPs", vec![counts.qps.to_string()], "");
    row("connections", vec![counts.connections.to_string()], "");
    row("operations", operations(counts), "none");
    row("traffic", vec![bytes(counts.traffic_bytes)], "");
    row("error completions", some(errors(counts)), "none");
    row("flushes", vec![counts.work.flushes.to_string()], "");
    row("CQ stalls", vec![counts.cq_stalls.to_string()], "");
    row("faults injected", vec![counts.faults.to_string()], "");
    row(
        "misuse",
        misuse(counts).collect(),
        if summary.strict { "none" } else { "not looked for; add --strict" },
    );

    let title = format!("urxe: {} {end} after {seconds:.1} s", printable(&command[0]));
    [title].into_iter().chain(columns::align(rows, 2).iter().map(|line| format!("  {line}"))).collect()
}

fn list(counts: impl Iterator<Item = (u64, impl std::fmt::Display)>) -> String {
    counts.map(|(count, what)| format!("{count} {what}")).collect::<Vec<_>>().join(", ")
}

fn processes(summary: &Summary) -> String {
    let mut programs = BTreeMap::<_, u64>::new();
    summary
        .processes
        .iter()
        .for_each(|process| *programs.entry(printable(&process.program)).or_default() += 1);
    list(programs.into_iter().map(|(program, count)| (count, program)))
}

fn operations(counts: &Counts) -> Vec<String> {
    let own = counts
        .work
        .operations
        .iter()
        .map(|(kind, done)| format!("{} {kind}, {}", done.count, bytes(done.bytes)));
    own.chain(
        (counts.work.served_bytes > 0)
            .then(|| format!("{} accessed by peers", bytes(counts.work.served_bytes))),
    )
    .collect()
}

pub fn errors(counts: &Counts) -> String {
    list(counts.work.error_completions.iter().map(|(status, &count)| (count, format!("IBV_WC_{status}"))))
}

pub fn misuse(counts: &Counts) -> impl Iterator<Item = String> {
    counts.misuse.values().map(|reports| match reports.count {
        1 => printable(&reports.example),
        count => format!("{} (and {} more like it)", printable(&reports.example), count - 1),
    })
}
