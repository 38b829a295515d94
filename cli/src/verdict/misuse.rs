//! A whole run's reports of misuse, grouped by the source lines that they come from.

use serde::Serialize;
use urxe_runtime::observe::journal::{Entry, Misuse, Subject};

use crate::trace::{Frame, Symbols};

/// The reports of one kind from one place in a program.
///
/// The names of the fields are those of `--report`, and so must never change.
#[derive(Serialize)]
pub struct Place {
    pub kind: Misuse,
    pub count: u64,
    /// The message of the first report.
    pub text: String,
    program: String,
    pids: Vec<u32>,
    found_in: Vec<Frame>,
    posted_in: Vec<Frame>,
    details: Vec<String>,
}

/// Returns the places in the order of their first reports. A report with no recorded history has no time, and comes last.
pub fn places(entries: &[Entry]) -> Vec<Place> {
    let findings = entries.iter().filter_map(|entry| match &entry.label.subject {
        Subject::Misuse(finding) => Some((entry, finding)),
        _ => None,
    });
    let mut findings: Vec<_> = findings.collect();
    findings.sort_by_key(|(entry, finding)| {
        (finding.story.last().map_or(u64::MAX, |step| step.entry.time), entry.label.pid)
    });

    let (mut places, mut symbols) = (Vec::<Place>::new(), Symbols::default());
    for (entry, finding) in findings {
        let (label, modules) = (&entry.label, &finding.modules);
        let (found_in, posted_in) =
            (symbols.frames(modules, &finding.found_in), symbols.frames(modules, &finding.posted_in));
        // The count is 0 if the process was killed just after it had made the entry.
        let count = entry.count().max(1);
        let is_same = |old: &&mut Place| {
            let places = [(&old.found_in, &found_in), (&old.posted_in, &posted_in)];
            // Lines are compared, not addresses, since a compiler may turn one line into several calls.
            let same_lines = |(a, b): (&Vec<Frame>, &Vec<Frame>)| {
                a.iter().map(Frame::to_string).eq(b.iter().map(Frame::to_string))
            };
            (old.kind, &old.program) == (finding.kind, &label.program) && places.into_iter().all(same_lines)
        };
        match places.iter_mut().find(is_same) {
            Some(old) => {
                old.count += count;
                old.pids.extend((!old.pids.contains(&label.pid)).then_some(label.pid));
            }
            None => places.push(Place {
                kind: finding.kind,
                count,
                text: finding.text.clone(),
                program: label.program.clone(),
                pids: vec![label.pid],
                found_in,
                posted_in,
                details: finding.details(|callers| symbols.place(modules, callers)),
            }),
        }
    }
    places
}

impl Place {
    pub fn lines(&self) -> impl Iterator<Item = String> {
        let processes = match self.pids[..] {
            [pid] => format!("pid {pid}"),
            _ => format!("{} processes", self.pids.len()),
        };
        let times = if self.count > 1 { format!(", {} times", self.count) } else { String::new() };
        [format!("urxe: misuse in {} ({processes}){times}: {}", self.program, self.text)]
            .into_iter()
            .chain(self.details.clone())
    }
}
