//! A lane is a group of QPs that one thread at a time works in, with one set of timers.
//!
//! The caller passes in posts, packets and the time. It then calls [`Lane::transmit`], sends the packets that
//! this produced, and only then calls [`Lane::publish`].

mod late;
mod paths;
mod post;
mod publish;
mod receive;
mod schedule;
mod timers;
mod uses;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use late::LateOutcomes;
use paths::Paths;
pub use post::Urgency;
use schedule::Place;
pub use schedule::Transmitted;
use timers::{TimerId, Timers};
use uses::Uses;

use crate::inspect::{Ids, PeerSnapshot, QpSnapshot};
use crate::memory::KeyCache;
use crate::number_map::NumberMap;
use crate::outbox::{IsStopped, Outbox};
use crate::qp::{PortView, Qp};
use crate::strict::Misuse;
use crate::wire::Wire;
use crate::wire::icrc::Icrc;
use crate::worst_case::{Delay, WorstCase};
use crate::{
    Counters, Cq, Instant, Interval, Keys, Limits, Lkey, PathId, Peers, Persist, QpAttr, QpChange, QpParts,
    QpType, Qpn, Result, Shared,
};

/// What all lanes of a device have in common.
#[derive(Clone)]
pub struct LaneResources {
    pub keys: Arc<Keys>,
    pub peers: Arc<dyn Shared<Peers>>,
    pub limits: Limits,
}

pub struct Lane {
    qps: NumberMap<Qpn, Box<(Qp, Place)>>,
    keys: KeyCache,
    limits: Limits,
    icrc: Icrc,
    out: Outbox,
    /// The latest time that the caller has passed in.
    now: Instant,
    paths: Paths,
    /// QPs that have had posts or packets since the last transmit. Each is scheduled once for all of them.
    dirty: Vec<Qpn>,
    /// QPs with answers to send or local requests to carry out, which no window holds back.
    to_serve: VecDeque<Qpn>,
    timers: Timers,
    /// CQs whose event is delayed by moderation, keyed by the end of the delay and the CQ's address.
    moderated: BTreeMap<(Instant, usize), Arc<Cq>>,
    /// In strict mode only: which objects each QP uses. `overrun` lists the QPs whose CQ has overrun.
    uses: Option<Uses>,
    overrun: Vec<Qpn>,
    /// With `--worst-case` only: the delayed completions.
    late: Option<Box<LateOutcomes>>,
}

impl Lane {
    /// Creates a lane. `number` is its index in the device.
    pub fn new(number: usize, LaneResources { keys, peers, limits }: LaneResources) -> Self {
        let mut out = Outbox::default();
        out.features.receive_window = peers.read(|peers| peers.receive_window).try_into().unwrap_or(u32::MAX);
        out.worst_case = limits.worst_case.map(|seed| Box::new(WorstCase::new(seed)));
        let (keys, paths) = (KeyCache::new(keys), Paths::new(number, peers));
        let uses = limits.strict.then(Uses::default);
        Self {
            qps: NumberMap::default(),
            keys,
            limits,
            icrc: Icrc::default(),
            out,
            now: Instant::default(),
            paths,
            dirty: Vec::new(),
            to_serve: VecDeque::new(),
            timers: Timers::default(),
            moderated: BTreeMap::new(),
            uses,
            overrun: Vec::new(),
            late: limits.worst_case.map(|_| Box::new(LateOutcomes::new())),
        }
    }

    /// From now on, no QP gives up on a peer for which `is_stopped` returns true.
    pub fn wait_for_stopped_peers(&mut self, is_stopped: IsStopped) {
        self.out.is_stopped = Some(is_stopped);
    }

    /// Returns how long the caller must delay its next action of this kind. Only `--worst-case` has delays.
    pub fn delay(&mut self, kind: Delay) -> Option<Interval> {
        self.out.delay(kind)
    }

    /// Returns true if a message could arrive for the QP now and would find no receive.
    pub fn lacks_receives(&self, qpn: Qpn) -> bool {
        self.qp(qpn).is_some_and(Qp::lacks_receives)
    }

    fn land_late_writes(&self) {
        if let Some(ledger) = self.keys.ledger() {
            ledger.land_late_writes();
        }
    }

    #[inline]
    pub fn set_time(&mut self, now: Instant) {
        self.now = self.now.max(now);
    }

    #[inline]
    pub fn now(&self) -> Instant {
        self.now
    }

    pub fn create_qp(&mut self, qpn: Qpn, parts: QpParts) -> Result<()> {
        let qp = parts.assemble(qpn, &self.limits, &self.keys)?;
        if let Some(uses) = &mut self.uses {
            uses.add(&qp);
        }
        self.qps.insert(qpn, Box::new((qp, Place::default())));
        self.out.counters.totals.qps += 1;
        Ok(())
    }

    pub fn modify_qp(
        &mut self,
        qpn: Qpn,
        change: &QpChange,
        port: PortView<'_>,
        wire: &mut dyn Wire,
    ) -> Result<()> {
        let limits = self.limits;
        self.with(qpn, wire, |qp, cx| qp.modify(change, port, &limits, cx)).unwrap_or(Ok(()))?;
        self.choose_path(qpn, wire);
        Ok(())
    }

    /// Removes a QP that is in reset, and whose outcomes have been published.
    pub fn remove_qp(&mut self, qpn: Qpn) {
        if let Some(uses) = &mut self.uses {
            uses.remove(qpn);
        }
        if let Some(entry) = self.qps.remove(&qpn) {
            self.timers.remove(entry.1.timer, TimerId::Qp(qpn));
        }
    }

    #[inline]
    fn qp(&self, qpn: Qpn) -> Option<&Qp> {
        self.qps.get(&qpn).map(|entry| &entry.0)
    }

    #[inline]
    pub fn kind_of(&self, qpn: Qpn) -> Option<QpType> {
        self.qp(qpn).map(|qp| qp.context().kind)
    }

    pub fn query_qp(&self, qpn: Qpn) -> Option<QpAttr> {
        self.qp(qpn).map(Qp::query)
    }

    pub fn qpns(&self) -> impl Iterator<Item = Qpn> {
        self.qps.keys().copied()
    }

    pub fn inspect(&self, ids: &Ids) -> impl Iterator<Item = QpSnapshot> {
        self.qps.values().map(|entry| entry.0.inspect(ids, &self.paths[entry.1.path].path, self.now))
    }

    pub fn inspect_peers(&self, now: Instant) -> impl Iterator<Item = PeerSnapshot> {
        self.paths.iter().filter_map(move |entry| entry.path.inspect(entry.peer?, now))
    }

    pub fn counters(&mut self) -> &mut Counters {
        &mut self.out.counters
    }

    /// Drops a changed or deregistered region from the lane's cache.
    pub fn evict(&mut self, key: Lkey) {
        self.keys.evict(key.0);
        self.land_late_writes();
    }

    /// In strict mode, reports a work request that still uses a region which is being deregistered.
    pub fn report_user_of(&mut self, key: Lkey) {
        let suspects = self.uses.as_mut().map(|uses| uses.deregistered(key)).unwrap_or_default();
        let in_use = |qp: &Qp| {
            qp.request_using(key).or_else(|| qp.srq().filter(|_| !qp.has_failed())?.request_using(key))
        };
        if let Some((qpn, wr_id)) = suspects.into_iter().find_map(|qpn| Some((qpn, in_use(self.qp(qpn)?)?))) {
            Misuse::DeregisteredInUse.report(format_args!(
                "QP {qpn} wr_id {wr_id}: its region {:#010x} was deregistered while in use",
                key.0
            ));
        }
    }

    /// Takes a job that the caller must run without the lane's lock, and then report to [`Self::persisted`].
    #[inline]
    pub fn take_persist(&mut self) -> Option<Persist> {
        self.out.persists.pop()
    }

    pub fn persisted(&mut self, job: &Persist, is_done: bool, wire: &mut dyn Wire) {
        self.with(job.qpn, wire, |qp, cx| qp.persisted(job.psn, is_done, cx));
    }

    /// Takes a path of another lane for which a window now has room. The caller must [`Self::wake`] it in
    /// that lane.
    #[inline]
    pub fn take_woken(&mut self) -> Option<PathId> {
        self.paths.take_woken()
    }

    pub fn wake(&mut self, path: PathId) {
        self.paths.wake(path.index);
    }
}
