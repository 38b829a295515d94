//! What a run has done. The names of the fields are those of `--report`, and so must never change.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use serde::Serialize;
use urxe::verbs::Counters;
use urxe_runtime::observe::journal::{Entry, Injected, Misuse, Subject};
use urxe_runtime::observe::stat::Work;

use super::checks::Failure;
use super::misuse::{self, Place};
use crate::trace::Explanation;

#[derive(Serialize)]
pub struct Summary {
    pub command: Vec<String>,
    pub passed: bool,
    /// How the program ended. This and `signal` are both `None` if urxe ended it for hanging.
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub failures: Vec<Failure>,
    pub seconds: f64,
    pub strict: bool,
    /// Set if the run injected faults or used `--worst-case`.
    pub seed: Option<u64>,
    #[serde(flatten)]
    pub counts: Counts,
    pub misuse_places: Vec<Place>,
    /// What the processes were waiting for, if the run hung.
    pub hang: Vec<Explanation>,
    /// The processes that opened a device.
    pub processes: Vec<Process>,
}

#[derive(Serialize)]
pub struct Process {
    pub pid: u32,
    pub program: String,
    command: Vec<String>,
    #[serde(flatten)]
    counts: Counts,
}

#[derive(Serialize)]
pub struct Counts {
    pub devices: BTreeSet<String>,
    pub qps: u64,
    pub connections: u64,
    #[serde(flatten)]
    pub work: Work,
    pub traffic_bytes: u64,
    #[serde(skip)]
    pub has_traffic: bool,
    pub cq_stalls: u64,
    pub faults: Injected,
    pub misuse: BTreeMap<Misuse, Reports>,
    counters: BTreeMap<&'static str, u64>,
}

/// The reports of one kind of misuse.
#[derive(Serialize)]
pub struct Reports {
    pub count: u64,
    pub example: String,
}

impl Summary {
    pub fn new(
        command: &Command,
        status: Option<ExitStatus>,
        time: Duration,
        strict: bool,
        seed: Option<u64>,
        entries: &[Entry],
    ) -> Self {
        let mut by_process = BTreeMap::<_, Vec<_>>::new();
        entries.iter().for_each(|entry| by_process.entry(entry.label.pid).or_default().push(entry));
        let process = |(pid, entries): (u32, Vec<&Entry>)| Process {
            pid,
            program: entries[0].label.program.clone(),
            command: entries[0].label.command.clone(),
            counts: Counts::of(entries),
        };
        let words = [command.get_program()].into_iter().chain(command.get_args());
        Self {
            command: words.map(|word| word.to_string_lossy().into_owned()).collect(),
            passed: false,
            exit_code: status.and_then(|status| status.code()),
            signal: status.and_then(|status| status.signal()),
            failures: Vec::new(),
            seconds: time.as_millis() as f64 / 1e3,
            strict,
            seed,
            counts: Counts::of(entries),
            misuse_places: misuse::places(entries),
            hang: Vec::new(),
            processes: by_process.into_iter().map(process).collect(),
        }
    }

    pub fn conclude(&mut self, failures: Vec<Failure>) {
        self.passed = failures.is_empty() && self.exit_code == Some(0);
        self.failures = failures;
    }
}

impl Counts {
    fn of<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Self {
        let (mut devices, mut misuse) = (BTreeSet::new(), BTreeMap::new());
        let (mut counters, mut faults) = (Counters::default(), Injected::default());
        for entry in entries {
            match &entry.label.subject {
                Subject::Counters(device) => {
                    devices.insert(device.clone());
                    counters.add(&entry.counters());
                }
                Subject::Faults(_) => faults.add_words(entry.faults().words()),
                Subject::History | Subject::Modules(_) => {}
                Subject::Misuse(finding) => {
                    // The count is 0 if the process was killed just after it had made the entry.
                    misuse
                        .entry(finding.kind)
                        .or_insert(Reports { count: 0, example: finding.text.clone() })
                        .count += entry.count().max(1);
                }
            }
        }
        let totals = counters.totals;
        Self {
            devices,
            qps: totals.qps,
            connections: totals.connections,
            work: totals.into(),
            traffic_bytes: totals.traffic_bytes(),
            has_traffic: totals.has_traffic(),
            cq_stalls: counters.cq_stalls,
            faults,
            misuse,
            counters: counters.iter().collect(),
        }
    }
}
