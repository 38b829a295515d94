//! Distinguishes a run that hangs from one that is busy or idle, by sampling its devices.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::time::Duration;

use urxe::verbs::Counters;
use urxe_runtime::observe::journal::{self, Subject};
use urxe_runtime::observe::recorder::Wait;
use urxe_runtime::observe::stat::{self, Report, Snapshot, Stall};

use super::descendants::Descendants;
use crate::trace::{Explanation, Symbols, TracedProcess};

/// The timeout is this many samples, not a span of the clock, so time for which the whole job is stopped does not count.
const SAMPLES: u32 = 10;
/// How many waits, and how many outstanding requests, are explained for each process.
const MOST_EXPLAINED: usize = 4;

#[derive(Default)]
pub struct Watch {
    interval: Duration,
    /// A digest of the finished work, from the journal. While it changes, no process needs to be asked.
    work: u64,
    /// A digest of the queues' state, from the processes.
    queues: Option<u64>,
    /// The samples since the program began to wait, with both digests unchanged.
    waiting: u32,
    /// The samples since the program was last seen waiting.
    /// Checks since the program was last seen waiting.
    not_seen: u32,
}

impl Watch {
    pub fn new(timeout: Duration) -> Self {
        Self { interval: timeout / SAMPLES, ..Self::default() }
    }

    pub fn interval(&self) -> Duration {
        self.interval
    }

    /// Takes one sample. If the run now counts as hung, returns the reports of its devices.
    pub fn sample(&mut self, journal: &Path, descendants: &Descendants) -> Option<Vec<Report>> {
        let work = finished_work(journal);
        if std::mem::replace(&mut self.work, work) != work {
            self.queues = None;
            return None;
        }
        let pids: HashSet<_> = descendants.list().iter().map(|pid| pid.as_raw_pid() as u32).collect();
        let reports = stat::reports_of(&|pid| pids.contains(&pid)).ok()?;
        let snapshots = || reports.iter().filter_map(|report| Some(&report.details.as_ref()?.snapshot));
        let queues = Some(digest(snapshots()));
        if std::mem::replace(&mut self.queues, queues) != queues {
            self.waiting = 0;
            return None;
        }
        let details = || reports.iter().filter_map(|report| report.details.as_ref());
        let is_in_destroy =
            details().flat_map(|it| &it.blocked).any(|blocked| blocked.wait == Wait::Acknowledgement);
        let may_wait =
            details().any(|it| !it.blocked.is_empty() || it.snapshot.cqs.iter().any(|cq| cq.awaited));
        let is_waiting = is_in_destroy
            || snapshots().any(waits)
            || may_wait && TracedProcess::all(&with_history(&reports)).any(|traced| traced.waits_in_vain());
        self.not_seen = if is_waiting { 0 } else { self.not_seen.saturating_add(1) };
        // A program that sleeps between its polls is not seen waiting in every sample.
        let tolerance = if self.waiting == 0 { 0 } else { SAMPLES / 2 };
        self.waiting = if self.not_seen <= tolerance { self.waiting + 1 } else { 0 };
        (self.waiting >= SAMPLES && self.not_seen == 0).then_some(reports)
    }
}

/// Asks the processes of `reports` again, for their histories too.
fn with_history(reports: &[Report]) -> Vec<Report> {
    let mut again =
        stat::reports_with_history(&|pid| reports.iter().any(|it| it.pid == pid)).unwrap_or_default();
    // Asking a process clears its record of empty polls, so the first reports' `awaited` flags are carried over.
    let mut awaited = HashSet::new();
    for report in reports {
        let cqs = report.details.iter().flat_map(|details| &details.snapshot.cqs);
        awaited.extend(cqs.filter(|cq| cq.awaited).map(|cq| (report.pid, &report.name, cq.id)));
    }
    for Report { pid, name, details, .. } in &mut again {
        for cq in details.iter_mut().flat_map(|details| &mut details.snapshot.cqs) {
            cq.awaited |= awaited.contains(&(*pid, &*name, cq.id));
        }
    }
    again
}

/// Returns what each process of a run that hangs is waiting in and for, as lines and for the report.
pub fn explain(reports: &[Report]) -> (Vec<String>, Vec<Explanation>) {
    let (mut lines, mut all, mut symbols) = (Vec::new(), Vec::new(), Symbols::default());
    for traced in TracedProcess::all(&with_history(reports)) {
        let (mut explanations, missing) = (traced.explain_waits(&mut symbols), traced.missing());
        explanations.truncate(MOST_EXPLAINED);
        let shown = missing.iter().take(MOST_EXPLAINED);
        explanations
            .extend(shown.map(|missing| traced.explain(missing.first, missing.count - 1, &mut symbols)));
        if !explanations.is_empty() {
            lines.push(format!("{} (pid {}):", traced.program, traced.pid));
            lines.extend(explanations.iter().flat_map(Explanation::lines));
            if let left @ 1.. = missing.len().saturating_sub(MOST_EXPLAINED) {
                lines.push(format!("  ... and {left} more kinds of request that have not come back"));
            }
            lines.push(String::new());
        }
        all.append(&mut explanations);
    }
    (lines, all)
}

/// Sums the counts of finished work. Packets are left out, since a hung QP may retry for ever.
fn finished_work(journal: &Path) -> u64 {
    let mut sum = Counters::default();
    let entries = journal::read(journal).unwrap_or_default();
    let of_devices = entries.iter().filter(|entry| matches!(entry.label.subject, Subject::Counters(_)));
    of_devices.for_each(|entry| sum.add(&entry.counters()));
    let totals = sum.totals;
    let ended = totals.operations().map(|(_, count, _)| count).chain(totals.errors().map(|(_, count)| count));
    ended.chain([totals.flushes(), totals.served_bytes, totals.connections]).fold(0, u64::wrapping_add)
}

/// The digest changes with each post, each poll that returns a completion, and each packet of a long message.
fn digest<'a>(snapshots: impl Iterator<Item = &'a Snapshot>) -> u64 {
    let mut hasher = DefaultHasher::new();
    for Snapshot { qps, cqs, .. } in snapshots {
        for qp in qps.iter().filter(|qp| qp.state != "RESET") {
            let slots = (qp.sq.used, qp.rq.map(|rq| rq.used));
            (qp.qpn, &qp.state, qp.unacked_psn, qp.rq_psn, slots).hash(&mut hasher);
        }
        cqs.iter().filter(|cq| cq.slots.used > 0).for_each(|cq| (cq.id, cq.slots.used).hash(&mut hasher));
    }
    hasher.finish()
}

/// Returns true if work is outstanding. Programs post receives ahead and turn to other things, so receives
/// count only while the program waits on their CQ.
fn waits(Snapshot { incomplete, qps, cqs, srqs, .. }: &Snapshot) -> bool {
    let awaited: HashSet<_> = cqs.iter().filter(|cq| cq.awaited).map(|cq| Some(cq.id)).collect();
    let filled: HashSet<_> = srqs.iter().filter(|srq| srq.slots.used > 0).map(|srq| Some(srq.id)).collect();
    *incomplete
        || srqs.iter().any(|srq| srq.slots.used > 0 && awaited.contains(&srq.cq))
        || qps.iter().any(|qp| {
            let has_receives = qp.rq.is_some_and(|rq| rq.used > 0) || filled.contains(&qp.srq);
            let receives =
                has_receives && !matches!(&*qp.state, "RESET" | "ERR") && awaited.contains(&qp.recv_cq);
            let is_stalled =
                qp.stalls.contains(&Stall::CqFull) || !qp.stalls.is_empty() && awaited.contains(&qp.send_cq);
            receives || is_stalled || qp.oldest_wr_id.is_some()
        })
}
