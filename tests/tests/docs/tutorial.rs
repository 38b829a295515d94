//! Follows `docs/tutorial.md` as a reader would.
//!
//! A `c` block is a file to save, under the name that its first line gives. A `console` block has commands, each after
//! `$ ` and followed by all that it prints. The one `sh` block installs urxe, which `scripts/check-install` tests.

use std::fs;

use urxe_tests::{Host, repository};

use crate::markdown::{Block, Page};

/// Stands in the page for any number of lines.
const ELLIPSIS: &str = "...";

struct Step<'a> {
    command: &'a str,
    shown: Vec<&'a str>,
}

fn steps<'a>(block: &Block<'a>) -> Vec<Step<'a>> {
    let mut steps: Vec<Step<'_>> = Vec::new();
    for line in &block.lines {
        match line.strip_prefix("$ ") {
            Some(command) => steps.push(Step { command, shown: Vec::new() }),
            None => steps.last_mut().expect("a console block starts with a command").shown.push(line),
        }
    }
    steps
}

fn save(host: &Host, block: &Block<'_>) {
    let name = block.lines[0].strip_prefix("/* ").and_then(|rest| rest.split_once(':'));
    let (name, _) = name.expect("a C block starts with /* NAME:");
    fs::write(host.home().join(name), block.lines.join("\n") + "\n").unwrap();
}

/// Returns the words of a line, with a placeholder for those that differ between runs: process ids, hexadecimal
/// numbers (QPs, keys and addresses) and times.
fn steady_words(line: &str) -> Vec<&str> {
    let words = Vec::from_iter(line.split_whitespace());
    let varies = |at: usize| {
        let is_pid = words[at].starts_with("urxe[") || words[..at].last() == Some(&"(pid");
        let is_time = words[at].contains('.') && words[at].parse::<f64>().is_ok();
        is_pid || is_time || words[at].starts_with("0x")
    };
    (0..words.len()).map(|at| if varies(at) { "*" } else { words[at] }).collect()
}

fn matches(shown: &[&str], printed: &[&str]) -> bool {
    match (shown, printed) {
        ([first, rest @ ..], _) if first.trim() == ELLIPSIS => {
            (0..=printed.len()).any(|skipped| matches(rest, &printed[skipped..]))
        }
        ([first, rest @ ..], [line, more @ ..]) => {
            steady_words(first) == steady_words(line) && matches(rest, more)
        }
        _ => shown.is_empty() && printed.is_empty(),
    }
}

#[test]
fn every_command_prints_what_the_page_shows() {
    let text = fs::read_to_string(repository().join("docs/tutorial.md")).unwrap();
    let host = Host::alone();
    let mut commands = 0;
    for block in Page::parse(&text).blocks {
        match block.language {
            "c" => save(&host, &block),
            "console" => {
                for Step { command, shown } in steps(&block) {
                    // A command that the page does not show failing must succeed.
                    let output = host.command("sh -c").arg(format!("exec 2>&1; {command}")).succeeds().stdout;
                    let printed = Vec::from_iter(output.lines());
                    assert!(
                        matches(&shown, &printed),
                        "$ {command}\n{output}\nThe page has:\n{}",
                        shown.join("\n")
                    );
                    commands += 1;
                }
            }
            language => assert_eq!(language, "sh"),
        }
    }
    assert!(commands >= 10, "only {commands} commands were found");
}

#[test]
fn only_ids_and_times_may_differ() {
    let shown = ["hello (pid 7):", "...", "QP 0x1a wr_id 2: after 0.1 s (hello.c:58)"];
    assert!(matches(&shown, &["hello (pid 91):", "a", "b", "QP 0x2b wr_id 2: after 10.5 s (hello.c:58)"]));
    assert!(!matches(&shown, &["hello (pid 7):", "QP 0x1a wr_id 2: after 0.1 s (hello.c:59)"]));
    assert!(!matches(&shown, &["hello (pid 7):", "QP 0x1a wr_id 1: after 0.1 s (hello.c:58)"]));
    assert!(!matches(&shown, &["hello (pid 7):", shown[2], "one line more"]));
    assert!(!matches(&shown, &["hello (pid 7):"]));
}
