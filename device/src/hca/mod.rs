//! The channel adapter: all of a device but its sockets and its clock.
//!
//! Its QPs are spread over lanes, each with a lock of its own. QPs with the same send CQ share a
//! lane, so threads that use different CQs do not meet.

mod backlog;
mod cell;
mod directory;
mod inspect;
mod posting;
mod progress;
mod receiving;

use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use cell::{LaneCell, Locked};
use directory::Directory;
pub use posting::Posting;
pub use progress::Poller;
pub use receiving::{Mad, Receiving};

use crate::sync::RwLock;
use rxe_core::lane::Lane;
use rxe_core::memory::{Keys, Mapping, PdId};
use rxe_core::outbox::Outbox;
use rxe_core::qp::{PortView, Qp, QpParts};
use rxe_core::secret::Secrets;
use rxe_core::wire::{Body, GSI_QKEY, Header, Position, Service, Wire};
use rxe_core::{
    Counters, Extra, Instant, Limits, Lkey, Mtu, Psn, QpAttr, QpChange, QpState, QpType, Qpn, Result, Route,
    Xrcd, ensure,
};

pub struct Settings {
    /// All keys and QP numbers follow from it.
    pub seed: u128,
    pub udp_port: u16,
    /// The most bytes in flight from a lane to one peer.
    pub window: u64,
    /// From 1 to 32.
    pub lanes: usize,
    pub limits: Limits,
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
    directory: RwLock<Directory>,
    keys: Arc<Keys>,
    secrets: Secrets,
    limits: Limits,
    gsi_psn: AtomicU64,
    /// See [`Self::caught_up`].
    read_until: AtomicU64,
}

impl Hca {
    /// `wire` is called once for each lane.
    pub fn new(settings: Settings, mut wire: impl FnMut() -> Box<dyn Wire>) -> Self {
        let keys = Arc::new(Keys::new(!settings.seed));
        let strict = settings.limits.strict;
        let lane = |_| {
            LaneCell::new(Lane::new(
                keys.clone(),
                Outbox::new(wire(), settings.udp_port),
                settings.window,
                strict,
            ))
        };
        let lanes = (0..if strict { 1 } else { settings.lanes.clamp(1, 32) }).map(lane).collect();
        let (lanes_given, directory, gsi_psn, read_until) = Default::default();
        Self {
            lanes,
            lanes_given,
            directory,
            keys,
            secrets: Secrets::new(settings.seed),
            limits: settings.limits,
            gsi_psn,
            read_until,
        }
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn keys(&self) -> &Keys {
        &self.keys
    }

    pub fn create_xrcd(&self) -> Arc<Xrcd> {
        Arc::new(Xrcd::new((0..4).fold(0, |seed, _| seed << 32 | u128::from(self.secrets.draw()))))
    }

    /// `more_numbers` is asked for a range of QP numbers when those given so far run short.
    pub fn create_qp(
        &self,
        parts: QpParts,
        more_numbers: impl FnOnce() -> Result<Range<u32>>,
    ) -> Result<QpId> {
        let next_lane = || self.lanes_given.fetch_add(1, Relaxed) % self.lanes.len();
        let lane = parts.send_cq.as_ref().map_or(0, |cq| *cq.lane.get_or_init(next_lane));
        parts.send_cq.iter().chain(&parts.recv_cq).for_each(|cq| _ = cq.lanes.fetch_or(1 << lane, Relaxed));
        let qpn = self.directory.write().add(lane, self.limits.qps, &self.secrets, more_numbers)?;
        let qp =
            Qp::new(qpn, parts, &self.limits).inspect_err(|_| drop(self.directory.write().remove(qpn)))?;
        self.lock(lane).insert(qp);
        Ok(QpId { qpn, lane })
    }

    pub fn modify_qp(&self, id: QpId, change: &QpChange, port: PortView<'_>, now: Instant) -> Result<()> {
        let mut lane = self.lock(id.lane);
        lane.set_time(now);
        lane.modify(id.qpn, change, port, &self.limits)
    }

    /// None once it has been destroyed.
    pub fn query_qp(&self, id: QpId) -> Option<QpAttr> {
        self.lock(id.lane).qp(id.qpn).map(|qp| qp.query())
    }

    /// Gives the multicast groups that it was still attached to.
    pub fn destroy_qp(&self, id: QpId, now: Instant) -> Vec<IpAddr> {
        let mut lane = self.lock(id.lane);
        lane.set_time(now);
        let nowhere = PortView { gids: &[], mtu: Mtu::default() };
        let reset = lane.modify(id.qpn, &QpChange::to(QpState::Reset), nowhere, &self.limits);
        debug_assert!(reset.is_ok(), "any state may go to reset");
        lane.remove(id.qpn);
        drop(lane);
        self.directory.write().remove(id.qpn)
    }

    /// Removes a region or window. Once this returns, its memory is never touched again.
    pub fn deregister(&self, key: Lkey) {
        if self.limits.strict {
            self.lock(0).report_user_of(key);
        }
        self.keys.remove(key.0);
        self.evict(key);
    }

    /// Changes a region, keeping its key. Once this returns, its old memory is never touched again.
    pub fn reregister(&self, key: Lkey, pd: PdId, mapping: Mapping) -> Result<()> {
        self.keys.reregister(key, pd, mapping).map(|()| self.evict(key))
    }

    fn evict(&self, key: Lkey) {
        self.lanes.iter().for_each(|cell| cell.lock().keys.evict(key.0));
    }

    /// The numbers of all its QPs.
    pub fn qpns(&self) -> Vec<Qpn> {
        self.lanes.iter().flat_map(|cell| cell.lock().qpns().collect::<Vec<_>>()).collect()
    }

    /// Gives false if it was attached already.
    pub fn attach(&self, id: QpId, group: IpAddr) -> Result<bool> {
        let kind = self.lock(id.lane).qp(id.qpn).map(|qp| qp.kind);
        ensure!(kind == Some(QpType::Ud), EINVAL, "QP {} is not of type UD, so cannot join a group", id.qpn);
        ensure!(group.is_multicast(), EINVAL, "{group} is no multicast address");
        self.directory.write().attach(id, group, &self.limits)
    }

    pub fn detach(&self, id: QpId, group: IpAddr) -> Result<()> {
        self.directory.write().detach(id, group)
    }

    /// Sends a management datagram from QP 1 to QP 1.
    pub fn send_mad(&self, route: &Route, mad: &[u8]) {
        let service = Service::Ud { qkey: GSI_QKEY, source_qp: Qpn::GSI };
        let psn = Psn::new(self.gsi_psn.fetch_add(1, Relaxed) as u32);
        let mut lane = self.lock(0);
        lane.out.send_bytes(
            Qpn::GSI,
            route,
            &Header::new(service, Qpn::GSI, psn, Body::Send(Position::Only, Extra::None)),
            mad,
        );
        lane.publish();
    }

    /// Sends the ACKs that responders have delayed. It only tries locks, and gives whether it got them all.
    pub fn send_owed_acks(&self) -> bool {
        self.lanes.iter().filter(|cell| cell.try_lock().map(|mut lane| lane.run()).is_none()).count() == 0
    }

    /// Lets responders delay the ACKs that nobody asks for. The caller promises [`Self::send_owed_acks`]
    /// before the process exits.
    pub fn allow_delayed_acks(&self) {}

    /// Gives each lane a new wire, once its old one has sent all that it holds.
    pub fn rewire(&self, mut wire: impl FnMut() -> Box<dyn Wire>) {
        for mut lane in (0..self.lanes.len()).map(|lane| self.lock(lane)) {
            lane.publish();
            lane.out.wire = wire();
        }
    }

    pub fn counters(&self) -> Counters {
        let mut sum = Counters::default();
        self.lanes.iter().for_each(|cell| sum.add(&cell.lock().out.counters));
        sum
    }

    /// Counts what belongs to no QP.
    pub fn count(&self, count: impl FnOnce(&mut Counters)) {
        count(&mut self.lock(0).out.counters);
    }

    #[inline]
    fn lock(&self, lane: usize) -> Locked<'_> {
        self.lanes[lane].lock()
    }
}
