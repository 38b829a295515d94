//! Adds call stacks and history to each misuse report, and merges reports from the same call site.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rxe_core::strict::Misuse;
use urxe_net::ProcessStatic;

use super::finding::subject_of;
use super::{Callers, Finding, History, Module, running, sites};
use crate::observe::journal::{self, Subject};
use crate::os::stack;
use crate::os::sync::Mutex;

/// The depth of a report's stack trace. In a Rust program about half of these frames are urxe's own.
const FRAMES: usize = 32;
/// The frames shown in the log, where they appear as bare offsets.
const FRAMES_SHOWN: usize = 4;
/// Finding the call that posted a request reads the whole history, so only the first `SEARCHES` reports from
/// a call site do so. For each kind of misuse, only the first `CALLS` call sites are told apart.
const SEARCHES: u32 = 32;
const CALLS: usize = 64;

#[derive(Default)]
struct Reports {
    directory: Option<PathBuf>,
    /// Keyed by kind, and then by the stack in which the misuse was detected.
    kinds: BTreeMap<Misuse, BTreeMap<Vec<u64>, Found>>,
}

#[derive(Default)]
struct Found {
    searches: u32,
    /// One tally for each stack that posted a request, with the most recently reported last.
    tallies: Vec<(Callers, Tally)>,
}

struct Tally {
    count: u64,
    in_journal: Option<&'static [AtomicU64]>,
}

static REPORTS: ProcessStatic<Mutex<Reports>> = ProcessStatic::new();

pub(super) fn start(journal: Option<&Path>) {
    let mut reports = REPORTS.get().lock();
    reports.directory = journal.map(Path::to_owned).or(reports.directory.take());
    Misuse::observe(report);
}

fn report(kind: Misuse, what: fmt::Arguments<'_>) {
    let mut found_in = vec![0; FRAMES];
    let depth = stack::unwind(&mut found_in);
    found_in.truncate(depth);
    let line = REPORTS.get().lock().add(kind, what.to_string(), found_in);
    if let Some(line) = line {
        tracing::warn!(target: "rxe_core::strict", "strict: {line}");
    }
}

impl Reports {
    /// Counts a report, and returns the text to log: a call site's first report in full, and then a short
    /// line for its 10th, its 100th and so on.
    fn add(&mut self, kind: Misuse, text: String, found_in: Vec<u64>) -> Option<String> {
        let calls = self.kinds.entry(kind).or_default();
        let key =
            if calls.len() < CALLS || calls.contains_key(&found_in) { found_in.clone() } else { Vec::new() };
        let found = calls.entry(key).or_default();
        if found.searches < SEARCHES {
            found.searches += 1;
            let finding = investigate(kind, &text, found_in);
            let Some(index) = found.tallies.iter().position(|(posted_in, _)| *posted_in == finding.posted_in)
            else {
                let posted_in = finding.posted_in;
                let details =
                    if self.directory.is_some() { String::new() } else { details_by_offsets(&finding) };
                let in_journal =
                    self.directory.as_ref().and_then(|it| journal::create(it, Subject::Misuse(finding), 1));
                let mut tally = Tally { count: 0, in_journal };
                tally.add();
                found.tallies.push((posted_in, tally));
                return Some(text + &details);
            };
            let tally = found.tallies.remove(index);
            found.tallies.push(tally);
        }
        let count = found.tallies.last_mut()?.1.add();
        (10u64.pow(count.ilog10()) == count).then(|| format!("{text} ({count} times from this place)"))
    }
}

impl Tally {
    fn add(&mut self) -> u64 {
        self.count += 1;
        self.in_journal.inspect(|words| words[0].store(self.count, Relaxed));
        self.count
    }
}

#[inline(never)]
fn investigate(kind: Misuse, text: &str, found_in: Vec<u64>) -> Box<Finding> {
    let (mut story, mut posted_in) = (Vec::new(), Callers::default());
    if let (Some((qpn, wr_id)), Some((rings, _))) = (subject_of(text), running()) {
        let entries = rings.read().0;
        let history = History::new(&entries);
        match wr_id.and_then(|wr_id| history.named(qpn, wr_id)) {
            Some(request) => {
                posted_in = history.post_of(request).map(|post| post.callers).unwrap_or_default();
                story = history.story(request);
            }
            None => story = history.story_of_qp(qpn),
        }
    }
    Box::new(Finding { kind, text: text.into(), found_in, posted_in, story, modules: sites::modules() })
}

/// Formats call sites as `addr2line` takes them, for runs in which no `urxe` command resolves them.
fn details_by_offsets(finding: &Finding) -> String {
    let describe = |&address: &u64| {
        // A return address belongs to the line after the call.
        let (module, offset) = Module::find(&finding.modules, address.checked_sub(1)?)?;
        let name = module.file_name();
        (!name.starts_with("libc.so")).then(|| format!("{}+{offset:#x}", name.escape_debug()))
    };
    let place = |callers: &[u64]| {
        let frames: Vec<_> = callers.iter().filter_map(describe).take(FRAMES_SHOWN).collect();
        (stack::is_in_library() && !frames.is_empty()).then(|| frames.join(", from "))
    };
    let mut lines = finding.details(place);
    if stack::is_in_library() && !lines.is_empty() {
        lines.push("  for functions, files and lines, add --summary or --fail-on misuse to urxe run".into());
    }
    lines.iter().flat_map(|line| ["\n", line]).collect()
}
