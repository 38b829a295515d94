//! The channel adapter: all of a device but its sockets and its clock.
//!
//! The adapter's QPs are spread over lanes, each with its own lock. QPs with the same send CQ share a lane,
//! so threads that use different CQs rarely contend.

mod backlog;
mod cell;
mod census;
mod directory;
mod link;
mod posting;
mod progress;
mod receiving;

use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use backlog::SharedBacklog;
use cell::{LaneCell, Locked};
pub use census::Census;
use directory::Directory;
pub use link::Link;
pub use posting::Posting;
pub use progress::Poller;
pub use receiving::{Mad, Receiving};

use rxe_core::worst_case::Delay;
use rxe_core::{
    Counters, Cq, EventHandler, Instant, Interval, IsStopped, Keys, Lane, LaneResources, Ledger, Limits,
    Lkey, Mapping, PdId, Peers, PortView, QpAttr, QpChange, QpParts, QpState, QpType, Qpn, Result, Route,
    Secrets, Srq, SrqAttr, Xrcd, ensure,
};

use crate::observe::journal::Slot;
use crate::os::sync::{Mutex, RwLock};
use crate::os::{checkers, sleep};

/// QP 1 has a lane to itself, so that an exit can always disconnect. If a signal handler exits in the middle
/// of a verb, any other lane may stay locked for ever.
const GSI_LANE: usize = 0;
const FIRST_LANE: usize = 1;

pub struct Settings {
    /// The seed for all memory keys and QP numbers.
    pub seed: u128,
    /// How many bytes of the socket buffer peers may fill with unread packets.
    pub window: u64,
    /// The number of lanes, from 1 to 31, not counting QP 1's.
    pub lanes: usize,
    pub limits: Limits,
}

impl Settings {
    /// Returns the window for a socket buffer of `bytes`. It is a third, because requests and responses may
    /// each fill one window, and a turn can overshoot.
    pub fn window_for(bytes: usize) -> u64 {
        // Above 1 MiB, unread data adds no throughput and delays every small message behind it.
        (bytes as u64 / 3).min(1 << 20)
    }
}

/// A QP of an [`Adapter`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpId {
    qpn: Qpn,
    lane: usize,
}

impl QpId {
    pub fn qpn(self) -> Qpn {
        self.qpn
    }
}

pub struct Adapter {
    lanes: Box<[LaneCell]>,
    /// How many CQs have been given a lane.
    lanes_given: AtomicUsize,
    /// The highest lane that has ever had a QP.
    last_lane: AtomicUsize,
    directory: RwLock<Directory>,
    keys: Arc<Keys>,
    secrets: Secrets,
    limits: Limits,
    /// See [`Self::caught_up`].
    read_until: AtomicU64,
    /// See [`Receiving::note_socket`].
    overflowed_until: AtomicU64,
}

impl Adapter {
    /// Creates an adapter, calling `link` once for each lane.
    pub fn new(
        Settings { seed, window, lanes, limits }: Settings,
        mut link: impl FnMut() -> Box<dyn Link>,
    ) -> Self {
        let ledger = Ledger::new(&limits, checkers::present(), sleep, Mutex::share);
        let keys = Arc::new(Keys::new(!seed, ledger, RwLock::share));
        let peers = Mutex::share(Peers::new(window, Mutex::share)).into();
        let resources = LaneResources { keys: keys.clone(), peers, limits };
        // Strict mode uses one lane, since its checks need to see all QPs at once.
        let numbers = 0..=if limits.strict { 1 } else { lanes.clamp(1, 31) };
        let backlogs: Arc<[_]> = numbers.clone().map(|_| SharedBacklog::default()).collect();
        let lanes = numbers
            .map(|number| {
                LaneCell::new(Lane::new(number, resources.clone()), link(), number, backlogs.clone())
            })
            .collect();
        Self {
            lanes,
            lanes_given: AtomicUsize::new(0),
            last_lane: AtomicUsize::new(FIRST_LANE),
            directory: RwLock::default(),
            keys,
            secrets: Secrets::new(seed),
            limits,
            read_until: AtomicU64::new(0),
            overflowed_until: AtomicU64::new(0),
        }
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn keys(&self) -> &Keys {
        &self.keys
    }

    pub fn create_xrcd(&self) -> Arc<Xrcd> {
        Arc::new(Xrcd::new(
            (0..4).fold(0, |seed, _| seed << 32 | u128::from(self.secrets.draw())),
            RwLock::share,
        ))
    }

    /// Creates an SRQ. Only an XRC SRQ has a `cq`.
    pub fn create_srq(
        &self,
        pd: PdId,
        attr: SrqAttr,
        cq: Option<Arc<Cq>>,
        events: EventHandler,
    ) -> Result<Arc<Srq>> {
        Srq::new(pd, attr, cq, &self.limits, &self.keys, events, Mutex::share)
    }

    pub fn destroy_srq(&self, srq: &Srq) {
        let discarded = srq.withdraw_waiting();
        self.count(|counters| counters.discarded_wrs += discarded);
    }

    /// Creates a QP. `more_numbers` is called for a new range of QP numbers when the free ones run short.
    pub fn create_qp(
        &self,
        parts: QpParts,
        more_numbers: impl FnOnce() -> Result<Range<u32>>,
    ) -> Result<QpId> {
        let next_lane =
            || FIRST_LANE + self.lanes_given.fetch_add(1, Relaxed) % (self.lanes.len() - FIRST_LANE);
        let lane = parts.send_cq.as_ref().map_or(FIRST_LANE, |cq| *cq.lane.get_or_init(next_lane));
        self.last_lane.fetch_max(lane, SeqCst);
        parts.send_cq.iter().chain(&parts.recv_cq).for_each(|cq| _ = cq.lanes.fetch_or(1 << lane, Relaxed));
        let qpn = self.directory.write().add(lane, self.limits.qps, &self.secrets, more_numbers)?;
        let mut locked = self.lock(lane);
        let created = locked.create_qp(qpn, parts);
        locked.update_journal();
        drop(locked);
        created.inspect_err(|_| drop(self.directory.write().remove(qpn)))?;
        Ok(QpId { qpn, lane })
    }

    pub fn modify_qp(&self, id: QpId, change: &QpChange, port: PortView<'_>, now: Instant) -> Result<()> {
        let mut lane = self.lock(id.lane);
        lane.set_time(now);
        // Send any held posts first, with the attributes that the QP had when they were posted.
        lane.run();
        let modified = lane.with_link(|lane, link| lane.modify_qp(id.qpn, change, port, link));
        lane.run_now();
        modified
    }

    /// Returns `None` if the QP has been destroyed.
    pub fn query_qp(&self, id: QpId) -> Option<QpAttr> {
        self.lock(id.lane).query_qp(id.qpn)
    }

    /// Destroys a QP, and returns the multicast groups that it was still attached to.
    pub fn destroy_qp(&self, id: QpId, now: Instant) -> Vec<IpAddr> {
        let nowhere = PortView::default();
        let reset = self.modify_qp(id, &QpChange::to(QpState::Reset), nowhere, now);
        debug_assert!(reset.is_ok(), "any state may go to reset");
        self.lock(id.lane).remove_qp(id.qpn);
        self.directory.write().remove(id.qpn)
    }

    /// Takes every QP that is in use to the error state.
    pub fn fail_all_qps(&self, now: Instant) {
        let (change, nowhere) = (QpChange::to(QpState::Error), PortView::default());
        for mut lane in self.lanes.iter().map(LaneCell::lock) {
            lane.set_time(now);
            let is_in_use = |&qpn: &Qpn| lane.query_qp(qpn).is_some_and(|attr| attr.state != QpState::Reset);
            for qpn in lane.qpns().filter(is_in_use).collect::<Vec<_>>() {
                let failed = lane.with_link(|lane, link| lane.modify_qp(qpn, &change, nowhere, link));
                debug_assert!(failed.is_ok(), "any state but reset may go to error");
            }
            lane.run_now();
        }
    }

    /// Removes a region or window. Once this returns, its memory is never touched again.
    pub fn deregister(&self, key: Lkey) {
        if self.limits.strict {
            self.lock(FIRST_LANE).report_user_of(key);
        }
        self.keys.remove(key.0);
        self.evict(key);
    }

    /// Changes a region, keeping its key. Once this returns, its old memory is never touched again.
    pub fn reregister(&self, key: Lkey, pd: PdId, mapping: Mapping) -> Result<()> {
        self.keys.reregister(key, pd, mapping).map(|()| self.evict(key))
    }

    fn evict(&self, key: Lkey) {
        self.lanes.iter().for_each(|cell| cell.lock().evict(key));
    }

    /// Returns the numbers of all QPs.
    pub fn qpns(&self) -> Vec<Qpn> {
        self.lanes.iter().flat_map(|cell| cell.lock().qpns().collect::<Vec<_>>()).collect()
    }

    /// Attaches a QP to a multicast group. Returns false if it was attached already.
    pub fn attach(&self, id: QpId, group: IpAddr) -> Result<bool> {
        let kind = self.lock(id.lane).kind_of(id.qpn);
        ensure!(kind == Some(QpType::Ud), EINVAL, "QP {} is not of type UD, so cannot join a group", id.qpn);
        ensure!(group.is_multicast(), EINVAL, "{group} is no multicast address");
        self.directory.write().attach(id, group, &self.limits)
    }

    pub fn detach(&self, id: QpId, group: IpAddr) -> Result<()> {
        self.directory.write().detach(id, group)
    }

    /// Sends a management datagram from QP 1 to QP 1.
    pub fn send_mad(&self, route: &Route, mad: &[u8]) {
        let mut lane = self.lock(GSI_LANE);
        lane.with_link(|lane, link| lane.send_mad(route, mad, link));
        lane.run();
    }

    /// Sends all delayed ACKs and held posts. This only tries locks, and returns true if it got them all.
    pub fn send_owed_acks(&self) -> bool {
        self.lanes.iter().filter(|cell| cell.try_lock().map(|mut lane| lane.send_last()).is_none()).count()
            == 0
    }

    /// Lets responders delay ACKs that were not requested. The caller promises to call
    /// [`Self::send_owed_acks`] before the process exits.
    pub fn allow_delayed_acks(&self) {
        self.lanes.iter().for_each(|cell| cell.lock().delay_acks());
    }

    /// From now on, no QP gives up on a peer for which `is_stopped` returns true.
    pub fn wait_for_stopped_peers(&self, is_stopped: IsStopped) {
        self.lanes.iter().for_each(|cell| cell.lock().wait_for_stopped_peers(is_stopped.clone()));
    }

    /// Returns how long the caller must delay its next action of this kind. Only `--worst-case` has delays.
    pub fn delay(&self, kind: Delay) -> Option<Interval> {
        self.limits.worst_case.and_then(|_| self.lock(GSI_LANE).delay(kind))
    }

    /// Returns true if a message could arrive for the QP now and would find no receive.
    pub fn lacks_receives(&self, id: QpId) -> bool {
        self.lock(id.lane).lacks_receives(id.qpn)
    }

    /// Gives each lane a new link, once its old one has sent all that it holds.
    pub fn rewire(&self, mut link: impl FnMut() -> Box<dyn Link>) {
        self.lanes.iter().for_each(|cell| cell.lock().replace_link(link()));
    }

    pub fn counters(&self) -> Counters {
        let mut sum = Counters::default();
        self.lanes.iter().for_each(|cell| sum.add(cell.lock().counters()));
        sum
    }

    /// Updates counters for an event that belongs to no QP.
    pub fn count(&self, count: impl FnOnce(&mut Counters)) {
        let mut lane = self.lock(FIRST_LANE);
        count(lane.counters());
        lane.update_journal();
    }

    /// Has each lane keep a copy of its counters in one of `slots`.
    pub fn set_journal(&self, slots: impl Iterator<Item = Slot>) {
        self.lanes.iter().zip(slots).for_each(|(cell, slot)| cell.lock().set_journal(slot));
    }

    /// Returns the lanes that have ever had a QP. Only these can have work.
    #[inline]
    fn lanes_in_use(&self) -> &[LaneCell] {
        &self.lanes[..=self.last_lane.load(SeqCst)]
    }

    #[inline]
    fn lock(&self, lane: usize) -> Locked<'_> {
        self.lanes[lane].lock()
    }
}
