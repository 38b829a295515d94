//! A path is one lane's way to one peer: the QPs there that want to send, and whose turn it is.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};

use super::reorder_window::ReorderWindow;
use super::size::GSO_PAYLOAD;
use super::turns::RETRY_BURST;
use super::{Demand, Features, Grant, Load, Peer, PeerId, RoundTrip, Size};
use crate::inspect::PeerSnapshot;
use crate::{Instant, Interval, Qpn, Shared};

/// The longest timeout that a peer's silence is measured with, so that even QPs which wait for ever go on asking.
const LONGEST_TIMEOUT: Interval = Interval::from_millis(2000);
/// A retry that gets through pays for this many more, so that a crowd is soon served once the peer is ready.
const RETRIES_PER_SUCCESS: u32 = 2;
/// A QP with no more than this many bytes to send has small messages.
const SMALL: u64 = 8 << 10;
/// How much of a socket buffer the QPs with small messages may fill in a row: as much as one bulk turn.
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
    /// One of its first probes or RNR retries is due.
    FirstRetries,
    Requests,
    Reads,
    /// Its first probes have gone unanswered.
    LaterProbes,
    /// Its first RNR retries have been refused.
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

    /// The class of a QP that has `size` to send, or to ask for.
    #[inline]
    pub fn of(load: Load, size: Size) -> Self {
        if size.wire <= SMALL {
            [Self::SmallRequests, Self::SmallReads][load]
        } else {
            [Self::Requests, Self::Reads][load]
        }
    }

    /// The direction whose windows its turns count against. A probe is one packet to the peer, whatever it repeats.
    #[inline]
    pub fn load(self) -> Load {
        if matches!(self, Self::SmallReads | Self::Reads) { Load::Responses } else { Load::Requests }
    }

    #[inline]
    pub fn is_small(self) -> bool {
        matches!(self, Self::SmallRequests | Self::SmallReads)
    }

    /// Whether its rate is limited too, so that a crowd of such QPs leaves the CPUs to healthy ones.
    #[inline]
    pub fn is_paced(self) -> bool {
        matches!(self, Self::LaterProbes | Self::LaterRnrRetries)
    }
}

pub(crate) struct Path {
    id: PathId,
    /// None for QPs that get no answers, which no window holds back.
    peer: Option<Arc<dyn Shared<Peer>>>,
    features: Arc<OnceLock<Features>>,
    /// The peer's, as of the last call to it.
    round_trip: RoundTrip,
    /// The shortest that any of its QPs has had.
    timeout: Interval,
    queues: [VecDeque<Qpn>; Class::ALL.len()],
    /// How many entries those have in all.
    queued: usize,
    /// The class that has waited longest comes first.
    order: [Class; Class::ALL.len()],
    /// How much of [`SMALL_QUANTUM`] has been used in each direction.
    small_used: [u64; 2],
    /// How many paced packets it may send, and from when.
    retry_credits: (u32, Instant),
    /// Whether the peer may be keeping a place in line or room for it, in each direction.
    is_in_line: [bool; 2],
    pub reorder_window: ReorderWindow,
    /// The memory that all early packets of the device take.
    pub early_bytes: Arc<AtomicUsize>,
    /// Whether the peer has lost responses to its READs here.
    has_lost_responses: bool,
    /// Paths of any lane that calls to the peer have found room for.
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

    /// Every call to the peer goes through here.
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

    /// Whether the peer is a urxe, and has agreed to resend only what was lost.
    #[inline]
    pub fn is_selective(&self) -> bool {
        self.features.get().is_some()
    }

    /// Whether the peer has said that it acknowledges messages which do not ask for it.
    #[inline]
    pub fn delays_acks(&self) -> bool {
        self.features.get().is_some_and(|features| features.delays_acks)
    }

    pub fn note_lost_responses(&mut self) {
        self.has_lost_responses = true;
    }

    /// Whether responses have to be booked with the peer. A urxe paces them itself, by how it asks.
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

    /// Returns whether it is the shortest yet.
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

    /// Returns whether the QP is the only one in its class.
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

    /// Takes out the QP at the front, which has had its turn or no longer wants it.
    #[inline]
    pub fn pop(&mut self, class: Class) {
        self.queued -= usize::from(self.queues[class as usize].pop_front().is_some());
    }

    /// Asks the peer for a turn. If the QP has to wait, returns until when at the latest.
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

    /// Gives up its place in each direction's line where no QP would use it `now`.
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
