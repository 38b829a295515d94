//! A path is one lane's view of one peer: the lane's QPs that want to send to it, in the order of their
//! turns.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};

use super::reorder_window::ReorderWindow;
use super::size::GSO_PAYLOAD;
use super::turns::RETRY_BURST;
use super::{Demand, Features, Grant, Load, Peer, PeerId, RoundTrip, Size};
use crate::inspect::PeerSnapshot;
use crate::{Instant, Interval, Qpn, Shared};

/// Caps the timeout by which a peer's silence is judged, so that even QPs with no timeout keep asking.
const LONGEST_TIMEOUT: Interval = Interval::from_millis(2000);
/// Each successful retry earns this many more, so that many waiting QPs are soon served once the peer is
/// ready.
const RETRIES_PER_SUCCESS: u32 = 2;
/// A QP with at most this many bytes to send is in a small-message class.
const SMALL: u64 = 8 << 10;
/// How much socket buffer the small-message QPs may fill before other classes go: as much as one bulk turn.
const SMALL_QUANTUM: u64 = 2 * GSO_PAYLOAD;

/// Names a path within its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathId {
    pub lane: usize,
    pub(crate) index: usize,
}

/// Why a QP wants a turn. The classes take turns, and so do the QPs within each. So a small message
/// waits for one turn of bulk data, however many QPs have some, as a sparse flow does in FQ-CoDel (RFC 8290).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    SmallRequests,
    SmallReads,
    /// One of the QP's first probes or RNR retries is due.
    FirstRetries,
    Requests,
    Reads,
    /// A further probe is due, after the first ones went unanswered.
    LaterProbes,
    /// A further RNR retry is due, after the first ones were refused.
    LaterRnrRetries,
}

impl Class {
    pub const ALL: [Self; 7] = [
        Self::SmallRequests,
        Self::SmallReads,
        Self::FirstRetries,
        Self::Requests,
        Self::Reads,
        Self::LaterProbes,
        Self::LaterRnrRetries,
    ];

    /// Returns the class of a QP that has `size` to send or to read.
    #[inline]
    pub fn of(load: Load, size: Size) -> Self {
        if size.wire <= SMALL {
            [Self::SmallRequests, Self::SmallReads][load]
        } else {
            [Self::Requests, Self::Reads][load]
        }
    }

    /// Returns the direction whose windows the class uses. A probe is one packet to the peer, even if it
    /// repeats a READ.
    #[inline]
    pub fn load(self) -> Load {
        if matches!(self, Self::SmallReads | Self::Reads) { Load::Responses } else { Load::Requests }
    }

    #[inline]
    pub fn is_small(self) -> bool {
        matches!(self, Self::SmallRequests | Self::SmallReads)
    }

    /// Returns true if the class is also rate-limited, so that many stuck QPs leave the CPUs to healthy ones.
    #[inline]
    pub fn is_paced(self) -> bool {
        matches!(self, Self::LaterProbes | Self::LaterRnrRetries)
    }
}

pub(crate) struct Path {
    id: PathId,
    /// `None` for unreliable or unconnected QPs, which no window holds back.
    peer: Option<Arc<dyn Shared<Peer>>>,
    features: Arc<OnceLock<Features>>,
    /// A copy of the peer's round trip, as of the last call to it.
    round_trip: RoundTrip,
    /// The shortest timeout that any of the path's QPs has had.
    timeout: Interval,
    queues: [VecDeque<Qpn>; Class::ALL.len()],
    /// The total number of entries in `queues`.
    queued: usize,
    /// The class that has waited longest comes first.
    order: [Class; Class::ALL.len()],
    /// How much of [`SMALL_QUANTUM`] has been used in each direction.
    small_used: [u64; 2],
    /// How many paced retries the path may send, and from when.
    retry_credits: (u32, Instant),
    /// For each direction, true if the path may be queued at the peer or hold a reservation there.
    is_in_line: [bool; 2],
    pub reorder_window: ReorderWindow,
    /// The memory used by all of the device's buffered out-of-order packets.
    pub early_bytes: Arc<AtomicUsize>,
    /// True once the peer has lost a response to one of its READs on this path.
    has_lost_responses: bool,
    /// Paths, of any lane, for which the peer has found room and which must be woken.
    pub woken: Vec<PathId>,
}

/// The peer.
impl Path {
    pub fn new(id: PathId, peer: Option<Arc<dyn Shared<Peer>>>, early_bytes: Arc<AtomicUsize>) -> Self {
        let known = peer.as_ref().map(|peer| peer.read(|peer| (peer.features.clone(), peer.round_trip)));
        let (features, round_trip) = known.unwrap_or_default();
        Self {
            id,
            peer,
            features,
            round_trip,
            timeout: LONGEST_TIMEOUT,
            queues: Default::default(),
            queued: 0,
            order: Class::ALL,
            small_used: [0; 2],
            retry_credits: (0, Instant::default()),
            is_in_line: [false; 2],
            reorder_window: ReorderWindow::default(),
            early_bytes,
            has_lost_responses: false,
            woken: Vec::new(),
        }
    }

    /// Calls `work` on the peer under its lock, and then hands out any room that it freed. Every change goes
    /// through here.
    #[inline]
    pub fn with_peer<R>(&mut self, work: impl FnOnce(&mut Peer) -> R) -> Option<R> {
        Some(self.peer.as_ref()?.write(|peer| {
            let result = work(peer);
            peer.hand_out(&mut self.woken);
            self.round_trip = peer.round_trip;
            result
        }))
    }

    #[inline]
    pub fn round_trip(&self) -> &RoundTrip {
        &self.round_trip
    }

    /// Returns true if the peer is a urxe process that has agreed to selective resending.
    #[inline]
    pub fn is_selective(&self) -> bool {
        self.features.get().is_some()
    }

    /// Returns true if the peer has announced that it acknowledges messages which request no ACK.
    #[inline]
    pub fn delays_acks(&self) -> bool {
        self.features.get().is_some_and(|features| features.delays_acks)
    }

    pub fn note_lost_responses(&mut self) {
        self.has_lost_responses = true;
    }

    /// Returns true if READ responses must go through the response pacer. A urxe requester paces them itself.
    #[inline]
    pub fn paces_responses(&self) -> bool {
        self.has_lost_responses && !self.is_selective()
    }

    pub fn silent_for(&self, now: Instant) -> Interval {
        self.peer.as_ref().map_or(Interval::ZERO, |peer| peer.read(|peer| peer.silent_for(now)))
    }

    pub fn inspect(&self, id: PeerId, now: Instant) -> Option<PeerSnapshot> {
        Some(self.peer.as_ref()?.read(|peer| peer.inspect(id, now)))
    }

    pub fn add_qps(&mut self, count: i32) {
        self.with_peer(|peer| peer.qps = peer.qps.saturating_add_signed(count));
    }

    /// Records a QP's timeout, and returns true if it is the shortest yet.
    pub fn note_timeout(&mut self, timeout: Interval) -> bool {
        let is_shortest = timeout < self.timeout;
        self.timeout = self.timeout.min(timeout);
        is_shortest
    }
}

/// Turns.
impl Path {
    pub fn retry_succeeded(&mut self) {
        if Class::ALL.iter().any(|&class| class.is_paced() && self.front(class).is_some()) {
            self.retry_credits = (self.retry_credits.0 + RETRIES_PER_SUCCESS, Instant::default());
        }
    }

    /// Queues a QP for a turn. Returns true if it is the only one in its class.
    #[inline]
    pub fn enqueue(&mut self, class: Class, qpn: Qpn) -> bool {
        self.queues[class as usize].push_back(qpn);
        self.queued += 1;
        self.queues[class as usize].len() == 1
    }

    #[inline]
    pub fn has_qps(&self) -> bool {
        self.queued > 0
    }

    /// The classes, in the order in which they are to be offered a turn.
    #[inline]
    pub fn order(&self) -> [Class; Class::ALL.len()] {
        self.order
    }

    #[inline]
    pub fn front(&self, class: Class) -> Option<Qpn> {
        self.queues[class as usize].front().copied()
    }

    /// Removes the QP at the front, which has had its turn or no longer wants one.
    #[inline]
    pub fn pop(&mut self, class: Class) {
        self.queued -= usize::from(self.queues[class as usize].pop_front().is_some());
    }

    /// Asks the peer for a turn. If the QP must wait, returns the latest time to ask again.
    #[inline]
    pub fn take(&mut self, class: Class, demand: Demand, now: Instant) -> Result<Grant, Instant> {
        if class.is_paced() && now < self.retries_from(now) {
            return Err(self.retry_credits.1);
        }
        let (id, timeout) = (self.id, self.timeout);
        let unlimited =
            Ok(Grant { turn: Size { wire: u32::MAX.into(), buffer: GSO_PAYLOAD }, ..Grant::default() });
        let grant = self.with_peer(|peer| peer.take(id, class, demand, timeout, now)).unwrap_or(unlimited);
        self.is_in_line[class.load()] |= grant.is_err();
        let grant = grant?;
        self.retry_credits.0 -= u32::from(class.is_paced());
        if self.has_qps() {
            self.note_turn(class, demand.size);
        }
        Ok(grant)
    }

    fn note_turn(&mut self, class: Class, size: Size) {
        if class.is_small() {
            let used = &mut self.small_used[class.load()];
            *used += size.buffer;
            if *used < SMALL_QUANTUM {
                return;
            }
            *used = 0;
        }
        let place = self.order.iter().position(|&other| other == class).unwrap_or_default();
        self.order[place..].rotate_left(1);
    }

    fn retries_from(&mut self, now: Instant) -> Instant {
        if self.retry_credits.0 == 0 {
            self.retry_credits =
                (RETRY_BURST, self.with_peer(|peer| peer.reserve_retry_burst(now)).unwrap_or(now));
        }
        self.retry_credits.1
    }

    /// Leaves the peer's queue in each direction in which no QP could send `now`.
    #[inline]
    pub fn leave_unused_lines(&mut self, now: Instant) {
        for load in Load::ALL {
            let may_retry = self.retry_credits.0 > 0 && self.retry_credits.1 <= now;
            let would_send = |&class: &Class| {
                class.load() == load && self.front(class).is_some() && (may_retry || !class.is_paced())
            };
            if self.is_in_line[load] && !Class::ALL.iter().any(would_send) {
                self.leave_line(load);
            }
        }
    }

    pub fn leave_line(&mut self, load: Load) {
        let id = self.id;
        self.is_in_line[load] = false;
        self.with_peer(|peer| peer.leave(id, load));
    }
}
