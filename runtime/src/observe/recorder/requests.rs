//! Groups a recording's entries by work request, to reconstruct what happened to each.

use std::collections::{HashMap, VecDeque};

use rxe_core::Qpn;
use rxe_core::history::{CqId, Event, What};
use rxe_core::inspect::Queue;

use super::{Entry, Step};

/// Of the related entries between two of a request's own, a story keeps this many at each end.
const KEPT_AT_EACH_END: usize = 3;
/// The steps in the story of a whole QP.
const STEPS_OF_A_QP: usize = 10;

/// The last known state of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fate {
    Refused,
    Pending,
    /// The request succeeded, and was unsignaled.
    Retired,
    Discarded,
    /// The completion found the CQ full, and has not been polled since.
    AwaitsRoom,
    InCq,
    /// The completion went to a CQ that had overrun.
    Lost,
    /// The completion was removed from the CQ when its QP was reset or reconnected.
    Withdrawn,
    Polled,
}

impl Fate {
    /// Returns true if the request has not reached a final state.
    pub fn is_open(self) -> bool {
        matches!(self, Self::Pending | Self::AwaitsRoom | Self::InCq)
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    /// Zero for an SRQ's receive that no QP has completed.
    pub qpn: Qpn,
    pub wr_id: u64,
    pub queue: Queue,
    pub fate: Fate,
    /// The completion's `ibv_wc_status`, or zero if there is none.
    pub status: u8,
    /// The indices of the request's own entries. There is at least one.
    pub own: Vec<usize>,
}

impl Request {
    pub fn last(&self) -> usize {
        self.own[self.own.len() - 1]
    }
}

pub struct History<'a> {
    pub entries: &'a [Entry],
    /// In the order of their first entries.
    pub requests: Vec<Request>,
    /// Each QP's send CQ and receive CQ, as far as the entries tell.
    pub cqs: HashMap<Qpn, [CqId; 2]>,
    /// Indices of unfinished requests and of unpolled ones, oldest first. Each is a queue because programs
    /// reuse a `wr_id`.
    unfinished: HashMap<(Qpn, Queue, u64), VecDeque<usize>>,
    unpolled: HashMap<(Qpn, u64), VecDeque<usize>>,
}

impl<'a> History<'a> {
    pub fn new(entries: &'a [Entry]) -> Self {
        let mut history = Self {
            entries,
            requests: Vec::new(),
            cqs: HashMap::new(),
            unfinished: HashMap::new(),
            unpolled: HashMap::new(),
        };
        (0..entries.len()).for_each(|at| _ = history.add(at));
        history
    }

    /// Applies entry `at`. Returns `None` if it concerns a request whose earlier entries were overwritten.
    fn add(&mut self, at: usize) -> Option<()> {
        let Event { qpn, wr_id, what } = self.entries[at].event;
        match what {
            What::PostedSend { .. } | What::PostedReceive { .. } => {
                let queue = if matches!(what, What::PostedSend { .. }) { Queue::Send } else { Queue::Recv };
                let index = self.begin(at, queue, Fate::Pending);
                self.unfinished.entry((qpn, queue, wr_id)).or_default().push_back(index);
            }
            // An SRQ's receive is recorded before it is posted, since any thread may complete it at once.
            What::Refused { queue, .. } if qpn == Qpn::default() => {
                let index = self.unfinished.get_mut(&(qpn, queue, wr_id))?.pop_back()?;
                self.advance(index, at, Fate::Refused);
            }
            What::Refused { queue, .. } => _ = self.begin(at, queue, Fate::Refused),
            What::Retired => _ = self.finish(at, Queue::Send, Fate::Retired),
            What::Discarded(queue) => _ = self.finish(at, queue, Fate::Discarded),
            What::Completed { queue, status, .. } => {
                let index = self.finish(at, queue, Fate::InCq);
                self.requests[index].status = status;
                self.unpolled.entry((qpn, wr_id)).or_default().push_back(index);
            }
            What::NoRoom | What::Lost => {
                // A full CQ turns away the newest completions, so search from the end.
                let unpolled = self.unpolled.get(&(qpn, wr_id))?;
                let index = *unpolled.iter().rfind(|&&index| self.requests[index].fate == Fate::InCq)?;
                self.advance(index, at, if what == What::Lost { Fate::Lost } else { Fate::AwaitsRoom });
            }
            What::Withdrawn { count, by_reset } => {
                let is_taken = |request: &&mut Request| match request.fate {
                    _ if request.qpn != qpn => false,
                    Fate::AwaitsRoom if by_reset => true,
                    Fate::InCq | Fate::AwaitsRoom => !by_reset && request.status != 0,
                    _ => false,
                };
                for request in self.requests.iter_mut().rev().filter(is_taken).take(count as usize) {
                    request.fate = Fate::Withdrawn;
                    request.own.push(at);
                }
            }
            What::Polled { cq, .. } => {
                let fits = |&index: &usize| {
                    let request = &self.requests[index];
                    request.fate.is_open() && self.cq_of(request).is_none_or(|own| own == cq)
                };
                let place = self.unpolled.get(&(qpn, wr_id))?.iter().position(fits)?;
                let index = self.unpolled.get_mut(&(qpn, wr_id))?.remove(place)?;
                self.advance(index, at, Fate::Polled);
            }
            What::Created(cqs) | What::Destroyed(cqs) => _ = self.cqs.insert(qpn, cqs),
            _ => {}
        }
        Some(())
    }

    fn begin(&mut self, at: usize, queue: Queue, fate: Fate) -> usize {
        let Event { qpn, wr_id, .. } = self.entries[at].event;
        self.requests.push(Request { qpn, wr_id, queue, fate, status: 0, own: vec![at] });
        self.requests.len() - 1
    }

    fn advance(&mut self, index: usize, at: usize, fate: Fate) {
        self.requests[index].fate = fate;
        self.requests[index].own.push(at);
    }

    fn finish(&mut self, at: usize, queue: Queue, fate: Fate) -> usize {
        let Event { qpn, wr_id, .. } = self.entries[at].event;
        let mut take = |qpn| self.unfinished.get_mut(&(qpn, queue, wr_id))?.pop_front();
        let Some(index) = take(qpn).or_else(|| take(Qpn::default())) else {
            return self.begin(at, queue, fate);
        };
        self.requests[index].qpn = qpn;
        self.advance(index, at, fate);
        index
    }

    pub fn cq_of(&self, request: &Request) -> Option<CqId> {
        let [send, receive] = *self.cqs.get(&request.qpn)?;
        Some(if request.queue == Queue::Send { send } else { receive }).filter(|cq| cq.number() != 0)
    }

    /// Returns the entry of a request's post or refusal, unless it has been overwritten.
    pub fn post_of(&self, request: &Request) -> Option<&'a Entry> {
        let first = &self.entries[request.own[0]];
        (first.event.what.operation().is_some() || request.fate == Fate::Refused).then_some(first)
    }

    /// Finds the request that a report names: one whose completion was lost, or else the oldest open one, or
    /// else the newest.
    pub fn named(&self, qpn: Qpn, wr_id: u64) -> Option<&Request> {
        let of =
            |qpn| self.requests.iter().filter(move |request| (request.qpn, request.wr_id) == (qpn, wr_id));
        let just_lost = of(qpn).find(|request| request.fate == Fate::Lost);
        let open = || of(qpn).chain(of(Qpn::default())).find(|request| request.fate.is_open());
        just_lost.or_else(open).or_else(|| of(qpn).next_back())
    }

    /// Returns true if `event` records a packet that carries `request` or answers it.
    pub fn is_packet_of(&self, request: &Request, event: &Event) -> bool {
        let (Some(packets), What::PostedSend { psn, packets: count @ 1.., .. }) = (
            event.what.packets().filter(|_| event.qpn == request.qpn),
            self.entries[request.own[0]].event.what,
        ) else {
            return false;
        };
        let (offset, count) = (i64::from(packets.psn.since(psn)), i64::from(count));
        match event.what {
            What::Sent(_) | What::Dropped(_) if packets.is_request() => {
                offset < count && offset + i64::from(packets.count) > 0
            }
            // An answer to a later packet acknowledges this one too.
            What::Received(_) | What::Ignored(_) => packets.is_response() && offset >= 0,
            _ => false,
        }
    }

    /// Returns a request's own entries, interleaved with its packets and with the events of its QP and CQ.
    pub fn story(&self, request: &Request) -> Vec<Step> {
        let end = if request.fate.is_open() { self.entries.len() } else { request.last() + 1 };
        let (cq, finished) = (self.cq_of(request), request.own.get(1).copied().unwrap_or(end));
        let (mut steps, mut others) = (Vec::new(), Vec::new());
        for (at, entry) in self.entries.iter().enumerate().take(end).skip(request.own[0]) {
            let Event { qpn, what, .. } = entry.event;
            let is_related = match what.packets() {
                Some(_) => at < finished && self.is_packet_of(request, &entry.event),
                None if what.cq().is_some() => what.cq() == cq,
                None => qpn == request.qpn && !what.has_wr_id(),
            };
            if request.own.contains(&at) {
                steps.extend(Step::ends_of(&std::mem::take(&mut others), KEPT_AT_EACH_END));
                steps.push(Step { entry: *entry, skipped: 0 });
            } else if is_related {
                others.push(entry);
            }
        }
        steps.extend(Step::ends_of(&others, KEPT_AT_EACH_END));
        steps
    }

    /// The first and the last entries of a QP, without its packets.
    pub fn story_of_qp(&self, qpn: Qpn) -> Vec<Step> {
        let is_own = |entry: &&Entry| entry.event.qpn == qpn && entry.event.what.packets().is_none();
        Step::ends_of(&Vec::from_iter(self.entries.iter().filter(is_own)), STEPS_OF_A_QP / 2)
    }
}
