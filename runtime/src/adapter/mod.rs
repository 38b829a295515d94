//! The channel adapter: all of a device but its sockets and its clock.
//!
//! Its QPs are spread over lanes, each with a lock of its own. QPs with the same send CQ share a
//! lane, so threads that use different CQs do not meet.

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
    Adapter, Counters, Cq, EventHandler, Instant, Interval, IsStopped, Keys, Lane, Ledger, Limits, Lkey,
    Mapping, PdId, Peers, PortView, QpAttr, QpChange, QpParts, QpState, QpType, Qpn, Result, Route, Secrets,
    Srq, SrqAttr, Xrcd, ensure,
};

use crate::observe::journal::Slot;
use crate::os::sync::{Mutex, RwLock};
use crate::os::{checkers, sleep};

/// QP 1 has a lane to itself: at an exit from a signal handler, any other may stay locked for ever.
const GSI_LANE: usize = 0;
const FIRST_LANE: usize = 1;

pub struct Settings {
    /// All keys and QP numbers follow from it.
    pub seed: u128,
    /// How much of the socket buffer peers may fill with packets that are not read yet.
    pub window: u64,
    /// From 1 to 31, beside QP 1's.
    pub lanes: usize,
    pub limits: Limits,
}

impl Settings {
    /// The window for a device whose socket buffer has `bytes`. Requests and responses may each fill
    /// that much, and a turn overshoots it.
    pub fn window_for(bytes: usize) -> u64 {
        // A longer backlog gains nothing, and delays every small message behind it.
        (bytes as u64 / 3).min(1 << 20)
    }
}

/// A QP of an [`Hca`].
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

pub struct Hca {
    lanes: Box<[LaneCell]>,
    /// How many CQs have been given a lane.
    lanes_given: AtomicUsize,
    /// The highest that has had a QP.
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

impl Hca {
    /// `link` is called once for each lane.
    pub fn new(
        Settings { seed, window, lanes, limits }: Settings,
        mut link: impl FnMut() -> Box<dyn Link>,
    ) -> Self {
        let ledger = Ledger::new(&limits, checkers::present(), sleep, Mutex::share);
        let keys = Arc::new(Keys::new(!seed, ledger, RwLock::share));
        let peers = Mutex::share(Peers::new(window, Mutex::share)).into();
        let adapter = Adapter { keys: keys.clone(), peers, limits };
        // Strict mode's checks look at all QPs.
        let numbers = 0..=if limits.strict { 1 } else { lanes.clamp(1, 31) };
        let backlogs: Arc<[_]> = numbers.clone().map(|_| SharedBacklog::default()).collect();
        let lanes = numbers
            .map(|number| LaneCell::new(Lane::new(number, adapter.clone()), link(), number, backlogs.clone()))
            .collect();
        let (lanes_given, directory, read_until) = Default::default();
        let (last_lane, secrets) = (FIRST_LANE.into(), Secrets::new(seed));
        Self {
            lanes,
            lanes_given,
            last_lane,
            directory,
            keys,
            secrets,
            limits,
            read_until,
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

    /// An XRC SRQ has a `cq`.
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

    /// `more_numbers` is asked for a range of QP numbers when those given so far run short.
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
        // Gathered posts leave while the QP is still as it was when they were made.
        lane.run();
        let modified = lane.with_link(|lane, link| lane.modify_qp(id.qpn, change, port, link));
        lane.run_now();
        modified
    }

    /// None once it has been destroyed.
    pub fn query_qp(&self, id: QpId) -> Option<QpAttr> {
        self.lock(id.lane).query_qp(id.qpn)
    }

    /// Gives the multicast groups that it was still attached to.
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

    /// The numbers of all its QPs.
    pub fn qpns(&self) -> Vec<Qpn> {
        self.lanes.iter().flat_map(|cell| cell.lock().qpns().collect::<Vec<_>>()).collect()
    }

    /// Gives false if it was attached already.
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

    /// Sends the ACKs that responders have delayed, and the posts that were gathered. It only tries locks, and gives whether it got them all.
    pub fn send_owed_acks(&self) -> bool {
        self.lanes.iter().filter(|cell| cell.try_lock().map(|mut lane| lane.send_last()).is_none()).count()
            == 0
    }

    /// Lets responders delay the ACKs that nobody asks for. The caller promises [`Self::send_owed_acks`]
    /// before the process exits.
    pub fn allow_delayed_acks(&self) {
        self.lanes.iter().for_each(|cell| cell.lock().delay_acks());
    }

    /// From now on, no QP gives up on a peer of which `is_stopped` says so.
    pub fn wait_for_stopped_peers(&self, is_stopped: IsStopped) {
        self.lanes.iter().for_each(|cell| cell.lock().wait_for_stopped_peers(is_stopped.clone()));
    }

    /// For how long the caller is to put off the next thing of this kind. Only the worst case has delays.
    pub fn delay(&self, kind: Delay) -> Option<Interval> {
        self.limits.worst_case.and_then(|_| self.lock(GSI_LANE).delay(kind))
    }

    /// Whether a message could come for the QP now, and would find no receive.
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

    /// Counts what belongs to no QP.
    pub fn count(&self, count: impl FnOnce(&mut Counters)) {
        let mut lane = self.lock(FIRST_LANE);
        count(lane.counters());
        lane.update_journal();
    }

    /// Has each lane keep a copy of its counters in one of `slots`.
    pub fn set_journal(&self, slots: impl Iterator<Item = Slot>) {
        self.lanes.iter().zip(slots).for_each(|(cell, slot)| cell.lock().set_journal(slot));
    }

    /// Only these can have work, so a poll looks no further.
    #[inline]
    fn lanes_in_use(&self) -> &[LaneCell] {
        &self.lanes[..=self.last_lane.load(SeqCst)]
    }

    #[inline]
    fn lock(&self, lane: usize) -> Locked<'_> {
        self.lanes[lane].lock()
    }
}
