//! Reports as lines of text, with what needs attention first.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use urxe::verbs::{Psn, Qpn};
use urxe_runtime::observe::recorder::Wait;
use urxe_runtime::observe::stat::{
    CqSnapshot, Details, QpSnapshot, Report, Snapshot, SrqSnapshot, Status, Use,
};

use super::table::table;
use super::{NO_DEVICES, UNACKNOWLEDGED, peers, stalls};

const MOST_ROWS: usize = 20;
const MOST_QUEUES_OF_A_CQ: usize = 4;
const WIDTH: usize = 100;

pub enum Line {
    Title(String),
    Heading(String),
    Stall(String),
    Plain(String),
}

impl Line {
    pub fn text(&self) -> String {
        let (Self::Title(text) | Self::Heading(text) | Self::Stall(text) | Self::Plain(text)) = self;
        printable(text)
    }
}

/// Escapes control characters. Programs choose their own names, and must not be able to drive the terminal.
pub fn printable(text: &str) -> String {
    let escape =
        |c: char| if matches!(c, '\'' | '"' | '\\') { c.into() } else { c.escape_debug().to_string() };
    text.chars().map(escape).collect()
}

/// The previous reports, from which rates are computed.
#[derive(Clone, Copy)]
pub struct Rates<'a> {
    pub before: &'a [Report],
    pub interval: Duration,
}

pub struct View<'a> {
    pub all: bool,
    /// If set, devices with a stall come first, and counters that are zero are omitted.
    pub is_brief: bool,
    pub rates: Option<Rates<'a>>,
}

impl View<'_> {
    pub fn lines(&self, reports: &[Report]) -> Vec<Line> {
        if reports.is_empty() {
            return vec![Line::Plain(NO_DEVICES.into())];
        }
        let page = |report| {
            let before = self.rates.and_then(|rates| Some((rates.snapshot_of(report)?, rates.interval)));
            let mut page = Page { lines: Vec::new(), all: self.all, before, is_brief: self.is_brief };
            page.device(report);
            page.lines.push(Line::Plain(String::new()));
            page.lines
        };
        let mut pages: Vec<_> = reports.iter().map(page).collect();
        if self.is_brief {
            pages.sort_by_key(|lines| !lines.iter().any(|line| matches!(line, Line::Stall(_))));
        }
        let mut lines: Vec<_> = pages.into_iter().flatten().collect();
        lines.pop();
        lines
    }
}

impl<'a> Rates<'a> {
    /// Finds the previous snapshot of `report`'s device. A process may have several devices of one name,
    /// which are told apart by their UDP port and first QP.
    fn snapshot_of(&self, report: &Report) -> Option<&'a Snapshot> {
        let now = report.details.as_ref()?;
        let namesakes = self.before.iter().filter(|old| (old.pid, &old.name) == (report.pid, &report.name));
        let first_qp = |details: &Details| details.snapshot.qps.first().map(|qp| qp.qpn);
        let old = namesakes.filter_map(|old| old.details.as_ref()).filter(|old| old.udp_port == now.udp_port);
        old.max_by_key(|old| first_qp(old) == first_qp(now)).map(|old| &old.snapshot)
    }
}

struct Page<'a> {
    lines: Vec<Line>,
    all: bool,
    is_brief: bool,
    /// The current device's previous snapshot, and its age.
    before: Option<(&'a Snapshot, Duration)>,
}

impl Page<'_> {
    fn device(&mut self, report: &Report) {
        let title = format!("{} (pid {}): {}", report.program, report.pid, report.name);
        let Some(details) = &report.details else {
            self.lines.push(Line::Title(title));
            return self.stall(match report.status {
                Status::Stopped => "the process is stopped, by a signal or a debugger, and so is its device",
                _ => "the process does not answer; it may be frozen, or hung in the middle of a verb",
            });
        };
        let Details { netdev, udp_port, io, snapshot, .. } = details;
        let strict = if details.strict { ", strict" } else { "" };
        self.lines.push(Line::Title(format!("{title} on {netdev}, UDP port {udp_port}, {io}{strict}")));
        if let Some(faults) = &details.faults {
            self.plain(format!(
                "faults {} with seed {}; injected: {}",
                faults.spec, faults.seed, faults.injected
            ));
        }
        self.stalls(details);
        self.counters(&snapshot.counters);
        self.table(&peers::rows(&snapshot.peers), peers::HEADING, Clone::clone);
        self.qps(&snapshot.qps);
        self.cqs(&snapshot.cqs);
        self.srqs(&snapshot.srqs);
    }

    fn plain(&mut self, text: impl std::fmt::Display) {
        self.lines.push(Line::Plain(format!("  {text}")));
    }

    fn stall(&mut self, text: impl std::fmt::Display) {
        self.lines.push(Line::Stall(format!("  ! {text}")));
    }

    /// Shows the first `most` of `items`, and says how many were left out.
    fn some<T>(&mut self, items: &[T], most: usize, what: &str, show: impl FnOnce(&mut Self, &[T])) {
        let (shown, left) = items.split_at(if self.all { items.len() } else { most.min(items.len()) });
        if !shown.is_empty() {
            show(self, shown);
        }
        if !left.is_empty() {
            self.plain(format!("  ... and {} more {what}, which --all lists", left.len()));
        }
    }

    fn table<T, const N: usize>(&mut self, items: &[T], heading: [&str; N], row: impl Fn(&T) -> [String; N]) {
        self.some(items, MOST_ROWS, &format!("{}s", heading[0]), |page, items| {
            let mut lines = table(heading, &items.iter().map(row).collect::<Vec<_>>()).into_iter();
            page.lines.extend(lines.next().map(Line::Heading));
            page.lines.extend(lines.map(Line::Plain));
        });
    }

    fn stalls(&mut self, Details { snapshot, link_up, removed, blocked, .. }: &Details) {
        if *removed {
            self.stall("the device has been removed");
        } else if !link_up {
            self.stall("the link is down");
        }
        if blocked.iter().any(|blocked| blocked.wait == Wait::Acknowledgement) {
            self.stall(UNACKNOWLEDGED);
        }
        if snapshot.incomplete {
            self.stall("a thread is stuck in a post, so some QPs and counts are missing here");
        }
        if let Some(drops) = stalls::of_datagrams(snapshot) {
            self.stall(drops);
        }
        let leaks: Vec<_> = snapshot.cqs.iter().filter_map(stalls::leak).collect();
        self.some(&leaks, MOST_ROWS / 4, "such CQs", |page, leaks| {
            leaks.iter().for_each(|leak| page.plain(leak))
        });
        let mut cqs: Vec<_> = snapshot.cqs.iter().filter_map(|cq| Some((cq, stalls::of_cq(cq)?))).collect();
        cqs.sort_by_key(|(cq, _)| cq.waiting.is_empty());
        self.some(&cqs, MOST_ROWS / 4, "such CQs", |page, cqs| {
            for (cq, stall) in cqs {
                page.stall(stall);
                for (queues, tell) in
                    [(&cq.entries, stalls::holds as fn(&_) -> _), (&cq.waiting, stalls::waits)]
                {
                    page.some(queues, MOST_QUEUES_OF_A_CQ, "work queues", |page, queues| {
                        queues.iter().for_each(|queue| page.plain(format!("    {}", tell(queue))));
                    });
                }
            }
        });
        let qps: Vec<_> = snapshot.qps.iter().flat_map(stalls::of_qp).collect();
        self.some(&qps, MOST_ROWS / 2, "such QPs", |page, qps| {
            qps.iter().for_each(|stall| page.stall(stall))
        });
    }

    fn counters(&mut self, counters: &BTreeMap<String, u64>) {
        let mut line = String::new();
        for (name, &count) in counters {
            if self.is_brief && count == 0 {
                continue;
            }
            let change = self
                .before
                .and_then(|(old, interval)| rate(count.checked_sub(*old.counters.get(name)?)?, interval));
            let word =
                format!("{name} {count}{}  ", change.map(|rate| format!(" ({rate}/s)")).unwrap_or_default());
            if line.len() + word.len() > WIDTH {
                self.plain(std::mem::take(&mut line).trim_end());
            }
            line += &word;
        }
        if !line.is_empty() {
            self.plain(line.trim_end());
        }
    }

    fn qps(&mut self, qps: &[QpSnapshot]) {
        if qps.len() > MOST_ROWS {
            let mut states = BTreeMap::<_, usize>::new();
            qps.iter().for_each(|qp| *states.entry((&qp.kind, &qp.state)).or_default() += 1);
            let states: Vec<_> =
                states.iter().map(|((kind, state), count)| format!("{count} {kind} in {state}")).collect();
            self.plain(format!("{} QPs: {}", qps.len(), states.join(", ")));
        }
        let (old, interval) =
            self.before.map_or((&[][..], Duration::ZERO), |(old, interval)| (&old.qps, interval));
        let old: HashMap<_, _> = old.iter().map(|qp| (qp.qpn, qp)).collect();
        // A state change resets the PSNs, so compare them only within one state.
        let moved = |qp: &QpSnapshot| {
            let old = old.get(&qp.qpn).filter(|old| old.state == qp.state);
            old.map_or([0; 2], |old| {
                [(qp.sq_psn, old.sq_psn), (qp.rq_psn, old.rq_psn)]
                    .map(|(new, old)| u64::from(Psn::new(new.wrapping_sub(old)).get()))
            })
        };
        let mut qps: Vec<_> = qps.iter().map(|qp| (qp, moved(qp))).collect();
        qps.sort_by_key(|(qp, [sent, received])| {
            Reverse((!qp.stalls.is_empty(), matches!(&*qp.state, "ERR" | "SQE"), sent + received, qp.sq.used))
        });
        let heading =
            ["QP", "TYPE", "STATE", "PEER", "SQ_PSN", "RQ_PSN", "SQ", "RQ", "CQS", "SQ_PSN/S", "RQ_PSN/S"];
        self.table(&qps, heading, |&(qp, [sent, received])| {
            let cqs: Vec<_> = [qp.send_cq, qp.recv_cq].iter().flatten().map(u64::to_string).collect();
            [
                Qpn::new(qp.qpn).to_string(),
                qp.kind.clone(),
                qp.state.clone(),
                qp.peer.map(|peer| format!("{} {}", peer.address, Qpn::new(peer.qpn))).unwrap_or_default(),
                format!("{:#08x}", qp.sq_psn),
                format!("{:#08x}", qp.rq_psn),
                slots(qp.sq),
                qp.rq.map(slots).or(qp.srq.map(|srq| format!("SRQ {srq}"))).unwrap_or_default(),
                cqs.join(","),
                rate(sent, interval).unwrap_or_default(),
                rate(received, interval).unwrap_or_default(),
            ]
        });
    }

    fn cqs(&mut self, cqs: &[CqSnapshot]) {
        let waiting = |cq: &CqSnapshot| cq.waiting.iter().map(|queue| queue.count).sum::<u64>();
        let mut cqs: Vec<_> = cqs.iter().collect();
        cqs.sort_by_key(|cq| Reverse((waiting(cq), cq.slots.used)));
        self.table(&cqs, ["CQ", "ENTRIES", "WAITING", "OLDEST"], |cq| {
            let oldest = cq.entries.first().map(|queue| format!("{:.1} s", queue.seconds));
            [cq.id.to_string(), slots(cq.slots), waiting(cq).to_string(), oldest.unwrap_or_default()]
        });
    }

    fn srqs(&mut self, srqs: &[SrqSnapshot]) {
        let mut srqs: Vec<_> = srqs.iter().collect();
        srqs.sort_by_key(|srq| srq.available);
        self.table(&srqs, ["SRQ", "SLOTS", "AVAILABLE", "LIMIT", "CQ"], |srq| {
            let cq = srq.cq.map(|cq| cq.to_string()).unwrap_or_default();
            [srq.id.to_string(), slots(srq.slots), srq.available.to_string(), srq.limit.to_string(), cq]
        });
    }
}

fn slots(Use { used, capacity }: Use) -> String {
    format!("{used}/{capacity}")
}

/// Formats `change` as a rate per second. Returns `None` if it is zero.
fn rate(change: u64, interval: Duration) -> Option<String> {
    (change > 0).then(|| match change as f64 / interval.as_secs_f64() {
        rate @ 1e6.. => format!("{:.2}M", rate / 1e6),
        rate @ 1e4.. => format!("{:.0}k", rate / 1e3),
        rate @ 10.0.. => format!("{rate:.0}"),
        rate => format!("{rate:.1}"),
    })
}
