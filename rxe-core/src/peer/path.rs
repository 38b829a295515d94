//! A path is one lane's way to one peer: the QPs there that want to send, and whose turn it is.

use std::collections::VecDeque;
use std::sync::Arc;

use super::window::GSO_SEND;
use super::{Demand, Grant, Peer, RETRY_BURST, RoundTrip};
use crate::qp::ReorderWindow;
use crate::{Instant, Interval, Qpn, Shared};

/// The longest timeout that a peer's silence is measured with, so that even QPs which wait for ever go on asking.
const LONGEST_TIMEOUT: Interval = Interval::from_millis(2000);
/// A retry that gets through pays for this many more, so that a crowd is soon served once the peer is ready.
const RETRIES_PER_SUCCESS: u32 = 2;

/// Names a path within its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathId {
    pub lane: usize,
    pub(crate) index: usize,
}

/// Why a QP wants a turn. The classes take turns, and so do the QPs within each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// It has requests to send.
    Requests,
    /// It has one of its first probes or RNR retries to send.
    FirstRetries,
    /// Its first probes have gone unanswered.
    LaterProbes,
    /// Its first RNR retries have been refused.
    LaterRnrRetries,
}

impl Class {
    pub const ALL: [Self; 4] = [Self::Requests, Self::FirstRetries, Self::LaterProbes, Self::LaterRnrRetries];

    /// Whether its rate is limited too, so that a crowd of such QPs leaves the CPUs to healthy ones.
    pub fn is_paced(self) -> bool {
        matches!(self, Self::LaterProbes | Self::LaterRnrRetries)
    }
}

pub(crate) struct Path {
    id: PathId,
    /// None for QPs that get no answers, which no window holds back.
    peer: Option<Arc<dyn Shared<Peer>>>,
    /// The peer's, as of the last call to it.
    round_trip: RoundTrip,
    /// The shortest that any of its QPs has had.
    timeout: Interval,
    queues: [VecDeque<Qpn>; Class::ALL.len()],
    last_class: Class,
    /// How many paced packets it may send, and from when.
    retry_credits: (u32, Instant),
    /// Whether the peer may be keeping a place in line or room for it.
    is_in_line: bool,
    pub reorder_window: ReorderWindow,
    /// Whether the peer has said that it acknowledges messages which do not ask for it.
    pub acks_unasked: bool,
    /// Paths of any lane that calls to the peer have found room for.
    pub woken: Vec<PathId>,
}

impl Path {
    pub fn new(id: PathId, peer: Option<Arc<dyn Shared<Peer>>>, reorder_window: ReorderWindow) -> Self {
        let (round_trip, queues, retry_credits, is_in_line, acks_unasked, woken) = Default::default();
        let (timeout, last_class) = (LONGEST_TIMEOUT, Class::Requests);
        Self {
            id,
            peer,
            round_trip,
            timeout,
            queues,
            last_class,
            retry_credits,
            is_in_line,
            reorder_window,
            acks_unasked,
            woken,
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

    pub fn silent_for(&self, now: Instant) -> Interval {
        self.peer.as_ref().map_or(Interval::ZERO, |peer| peer.read(|peer| peer.silent_for(now)))
    }

    pub fn add_qps(&mut self, count: i32) {
        self.with_peer(|peer| peer.qps = peer.qps.saturating_add_signed(count));
    }

    /// Gives whether it is the shortest yet.
    pub fn note_timeout(&mut self, timeout: Interval) -> bool {
        let is_shortest = timeout < self.timeout;
        self.timeout = self.timeout.min(timeout);
        is_shortest
    }

    pub fn retry_succeeded(&mut self) {
        if Class::ALL.iter().any(|&class| class.is_paced() && !self.queues[class as usize].is_empty()) {
            self.retry_credits = (self.retry_credits.0 + RETRIES_PER_SUCCESS, Instant::default());
        }
    }

    #[inline]
    pub fn enqueue(&mut self, class: Class, qpn: Qpn) {
        self.queues[class as usize].push_back(qpn);
    }

    #[inline]
    pub fn has_qps(&self) -> bool {
        self.queues.iter().any(|queue| !queue.is_empty())
    }

    /// The QP whose turn it is. If there is none, gives when there may be one.
    #[inline]
    pub fn front(&mut self, now: Instant) -> Result<(Class, Qpn), Instant> {
        let mut later = Instant::NEVER;
        for step in 1..=Class::ALL.len() {
            let class = Class::ALL[(self.last_class as usize + step) % Class::ALL.len()];
            let Some(&qpn) = self.queues[class as usize].front() else { continue };
            if class.is_paced() && now < self.retries_from(now) {
                later = self.retry_credits.1;
            } else {
                return Ok((class, qpn));
            }
        }
        self.leave_line();
        Err(later)
    }

    fn retries_from(&mut self, now: Instant) -> Instant {
        if self.retry_credits.0 == 0 {
            self.retry_credits =
                (RETRY_BURST, self.with_peer(|peer| peer.reserve_retry_burst(now)).unwrap_or(now));
        }
        self.retry_credits.1
    }

    /// Takes out the QP at the front, which has had its turn or no longer wants it.
    #[inline]
    pub fn pop(&mut self, class: Class) {
        self.queues[class as usize].pop_front();
    }

    /// Asks the peer for the turn of the QP at the front. If it has to wait, gives until when at the latest.
    #[inline]
    pub fn take(&mut self, class: Class, demand: Demand, now: Instant) -> Result<Grant, Instant> {
        let (id, timeout) = (self.id, self.timeout);
        let unlimited = Ok(Grant { turn: GSO_SEND, ..Grant::default() });
        let grant = self.with_peer(|peer| peer.take(id, class, demand, timeout, now)).unwrap_or(unlimited);
        self.is_in_line |= grant.is_err();
        grant.inspect(|_| {
            self.last_class = class;
            self.retry_credits.0 -= u32::from(class.is_paced());
        })
    }

    #[inline]
    pub fn leave_line(&mut self) {
        if std::mem::take(&mut self.is_in_line) {
            let id = self.id;
            self.with_peer(|peer| peer.leave(id));
        }
    }
}
