//! Checks the planted bugs of `clients/bugs.c` against their table in `docs/finding-bugs.md`.

use std::collections::BTreeSet;
use std::fs;
use std::ops::RangeInclusive;

use urxe_tests::{Host, Output, repository};

use crate::valgrind::rules;

const SEEDS: RangeInclusive<u32> = 1..=5;

/// A row of the table.
struct Bug {
    function: String,
    needs_worst_case: bool,
    /// What urxe or the program then says.
    words: String,
}

fn table() -> Vec<Bug> {
    let page = fs::read_to_string(repository().join("docs/finding-bugs.md")).unwrap();
    let row = |line: &str| match line.split('|').map(|cell| cell.trim().trim_matches('`')).collect::<Vec<_>>()
        [..]
    {
        ["", function, option @ ("--strict" | "--worst-case"), words, ""] => Some(Bug {
            function: function.into(),
            needs_worst_case: option != "--strict",
            words: words.into(),
        }),
        _ => None,
    };
    page.lines().filter_map(row).collect()
}

fn host() -> Host {
    let host = Host::alone();
    host.compile("bugs", &["-rdynamic", "-libverbs", "-lrdmacm"]);
    host
}

/// Without a seed, the device is only strict.
fn run(host: &Host, bug: &Bug, seed: Option<u32>, is_planted: bool) -> Output {
    let mut program = host.command("urxe run --strict -- bugs").arg(&bug.function);
    if let Some(seed) = seed {
        program = program.env("URXE_WORST_CASE", "1").env("URXE_SEED", seed.to_string());
    }
    if is_planted { program.env("BUG", "1") } else { program }.output()
}

#[test]
fn the_table_has_every_bug() {
    let listed = BTreeSet::from_iter(table().into_iter().map(|bug| bug.function));
    assert_eq!(listed, BTreeSet::from_iter(rules("bugs")));
    assert!(listed.len() >= 30);
}

#[test]
fn nine_bugs_in_ten_show_within_five_seeds() {
    let (host, table) = (host(), table());
    let shows = |bug: &Bug, seed| run(&host, bug, seed, true).stderr.contains(&bug.words);
    for bug in table.iter().filter(|bug| !bug.needs_worst_case) {
        assert!(shows(bug, None), "{}: {}", bug.function, run(&host, bug, None, true));
    }
    // A seed repeats the device's choices, and not the scheduler's. So a race may now and then go the program's way.
    let is_missed = |bug: &&Bug| !SEEDS.into_iter().any(|seed| shows(bug, Some(seed)));
    let missed = Vec::from_iter(table.iter().filter(is_missed).map(|bug| &bug.function));
    assert!(10 * missed.len() <= table.len(), "{missed:?}");
}

/// The number of the line that `bugs.c` marks as the bug of `function`.
fn marked_line(source: &str, function: &str) -> usize {
    let start = source.find(&format!("void {function}(void)")).unwrap();
    let mark = start + source[start..].find("/* BUG */").unwrap();
    source[..mark].lines().count()
}

#[test]
fn nine_reports_in_ten_name_the_line_of_their_bug() {
    let host = host();
    let source = fs::read_to_string(repository().join("tests/tests/clients/bugs.c")).unwrap();
    let reported = Vec::from_iter(table().into_iter().filter(|bug| !bug.words.starts_with("symptom")));
    let is_missed = |bug: &&Bug| {
        let program = host.command("urxe run --strict --fail-on misuse -- bugs").arg(&bug.function);
        let place = format!("bugs.c:{})", marked_line(&source, &bug.function));
        !program.env("BUG", "1").output().stderr.contains(&place)
    };
    let missed = Vec::from_iter(reported.iter().filter(is_missed).map(|bug| &bug.function));
    assert!(reported.len() >= 10 && 10 * missed.len() <= reported.len(), "{missed:?}");
}

#[test]
fn no_mended_twin_is_blamed() {
    let host = host();
    for bug in table() {
        for seed in SEEDS {
            let output = run(&host, &bug, Some(seed), false);
            let is_blamed = output.stderr.contains("strict:");
            assert!(output.status.success() && !is_blamed, "{} with seed {seed}: {output}", bug.function);
        }
    }
}
