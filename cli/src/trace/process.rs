//! Joins one running process's recorded history with the current state of its queues.

use std::collections::HashMap;

use rxe_core::history::{CqId, What};
use urxe::verbs::Qpn;
use urxe_runtime::observe::recorder::{Blocked, Entry, Fate, History, Recording, Request, Wait};
use urxe_runtime::observe::stat::{CqSnapshot, QpSnapshot, Queue, Report};

pub struct TracedProcess<'a> {
    pub pid: u32,
    pub program: &'a str,
    pub recording: &'a Recording,
    pub history: History<'a>,
    pub blocked: &'a [Blocked],
    pub qps: HashMap<Qpn, &'a QpSnapshot>,
    pub cqs: Vec<(CqId, &'a CqSnapshot)>,
    /// For each CQ, the indices of its latest entries in the history.
    latest: HashMap<CqId, Latest>,
}

#[derive(Clone, Copy, Default)]
pub struct Latest {
    pub arming: Option<usize>,
    pub event: Option<usize>,
    /// The latest poll, whether or not it found a completion.
    pub poll: Option<usize>,
}

impl Latest {
    pub fn is_armed(&self) -> bool {
        self.arming > self.event
    }
}

/// A group of requests whose completions the program has not seen. They share a queue, a fate and the call
/// site that posted them.
pub struct Missing<'a> {
    pub first: &'a Request,
    pub count: usize,
}

impl<'a> TracedProcess<'a> {
    /// Returns one value for each process in `reports` that sent a recording. Reports must be grouped by
    /// process.
    pub fn all(reports: &'a [Report]) -> impl Iterator<Item = Self> {
        reports.chunk_by(|a, b| a.pid == b.pid).filter_map(Self::new)
    }

    fn new(reports: &'a [Report]) -> Option<Self> {
        let running = || reports.iter().filter_map(|report| Some((report, report.details.as_ref()?)));
        let (report, details, recording) =
            running().find_map(|(report, details)| Some((report, details, details.recording.as_ref()?)))?;
        let mut traced = Self {
            pid: report.pid,
            program: &report.program,
            recording,
            history: History::new(&recording.entries),
            blocked: &details.blocked,
            qps: HashMap::new(),
            cqs: Vec::new(),
            latest: HashMap::new(),
        };
        for (report, details) in running() {
            let device = recording.devices.iter().position(|name| *name == report.name).unwrap_or(0) as u8;
            let id = |number: Option<u64>| number.map(|number| CqId::new(device, number)).unwrap_or_default();
            for qp in &details.snapshot.qps {
                traced.qps.insert(Qpn::new(qp.qpn), qp);
                traced.history.cqs.insert(Qpn::new(qp.qpn), [qp.send_cq, qp.recv_cq].map(id));
            }
            traced.cqs.extend(details.snapshot.cqs.iter().map(|cq| (id(Some(cq.id)), cq)));
        }
        for (at, entry) in recording.entries.iter().enumerate() {
            match entry.event.what {
                What::Armed { cq, .. } => traced.latest.entry(cq).or_default().arming = Some(at),
                What::Notified(cq) => traced.latest.entry(cq).or_default().event = Some(at),
                What::Polled { cq, .. } | What::PolledInVain(cq) => {
                    traced.latest.entry(cq).or_default().poll = Some(at)
                }
                _ => {}
            }
        }
        Some(traced)
    }

    pub fn entry(&self, at: usize) -> &'a Entry {
        &self.recording.entries[at]
    }

    pub fn latest(&self, cq: CqId) -> Latest {
        self.latest.get(&cq).copied().unwrap_or_default()
    }

    pub fn sleeps_on_a_channel(&self) -> bool {
        self.blocked.iter().any(|blocked| blocked.wait == Wait::CompletionEvent)
    }

    /// Returns the CQs that the program is waiting on: those that are armed, or polled while empty.
    pub fn awaited(&self) -> impl Iterator<Item = (CqId, &'a CqSnapshot)> {
        self.cqs.iter().copied().filter(|(_, cq)| cq.awaited)
    }

    fn is_awaited(&self, request: &Request) -> bool {
        self.awaited().any(|(id, _)| self.history.cq_of(request) == Some(id))
    }

    /// Returns the requests that the program may be stuck waiting for, the likeliest first.
    pub fn missing(&self) -> Vec<Missing<'_>> {
        let requests = &self.history.requests;
        let newest: HashMap<_, _> = requests.iter().map(|it| ((it.qpn, it.queue), it.own[0])).collect();
        let (mut groups, mut places) = (Vec::<Missing>::new(), HashMap::new());
        for request in requests {
            let is_missing = match request.fate {
                Fate::Polled => false,
                // Only the newest counts: a later completion covers an unsignaled request, and a refused one
                // may have been posted again.
                Fate::Retired | Fate::Refused => newest[&(request.qpn, request.queue)] == request.own[0],
                _ => true,
            };
            if is_missing {
                let post = self.history.post_of(request).map(|post| post.callers);
                let place =
                    *places.entry((request.qpn, request.queue, request.fate, post)).or_insert(groups.len());
                groups.extend((place == groups.len()).then_some(Missing { first: request, count: 0 }));
                groups[place].count += 1;
            }
        }
        groups.sort_by_cached_key(|Missing { first, .. }| match first.fate {
            Fate::Lost => 0,
            Fate::Pending if first.queue == Queue::Send => 1,
            Fate::InCq | Fate::AwaitsRoom => 2,
            Fate::Pending => 4 + 2 * u8::from(!self.is_awaited(first)),
            _ => 3 + 2 * u8::from(!self.is_awaited(first)),
        });
        groups
    }

    /// Returns true if the process waits for a completion that no outstanding request will produce. A process
    /// that has posted nothing, or has no QP left, is assumed to be waiting for a connection.
    pub fn waits_in_vain(&self) -> bool {
        if self.history.requests.is_empty() {
            return false;
        }
        if self.sleeps_on_a_channel() && self.awaited().next().is_none() && !self.qps.is_empty() {
            return true;
        }
        let missing = self.missing();
        self.awaited().any(|(id, cq)| {
            // A CQ may be armed long before anyone waits on it, so that alone is not enough.
            let is_watched = !self.latest(id).is_armed() || self.sleeps_on_a_channel();
            let never_comes =
                |it: &Missing| it.first.fate != Fate::Pending && self.history.cq_of(it.first) == Some(id);
            is_watched && cq.users != Some(0) || missing.iter().any(never_comes)
        })
    }
}
