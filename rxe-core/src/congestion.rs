//! How much may be in flight to a peer, and how long to wait for its answer.
//!
//! Plain Ethernet has no flow control, and the peer's socket buffer is shared by all its QPs. So
//! QPs with one peer share a window, and take turns at it.

use std::collections::VecDeque;
use std::time::Duration;

use crate::{Instant, Mtu, Qpn};

const LEAST_WINDOW: u64 = 32 << 10;
const FIRST_WINDOW: u64 = 128 << 10;
/// What the window grows by in a round trip, once it has met loss.
const INCREASE: u64 = 4 << 10;
/// The most that a QP sends in one turn.
const TURN: u64 = 4 * BATCH;
/// What the packets cost that fill one GSO send, at the largest MTU.
const BATCH: u64 = 60 << 10;

/// The least wait before a probe. Where nothing has been lost, silence more likely means that
/// the peer is not running just now.
const LOSSY_PROBE_DELAY: Duration = Duration::from_micros(200);
const CLEAN_PROBE_DELAY: Duration = Duration::from_millis(30);
/// How long a path counts as lossy after a loss.
const LOSS_MEMORY: Duration = Duration::from_secs(5);

/// What each packet of a message takes of the window: about what it takes of a socket buffer.
#[inline]
pub fn packet_cost(mtu: Mtu, message: u32) -> u32 {
    // The kernel's allocations come in powers of two, and hold its own records too.
    (message.min(mtu.bytes()) + 512).next_power_of_two().clamp(1024, mtu.bytes().max(2048))
}

/// The way to one peer.
pub struct Path {
    window: u64,
    most_window: u64,
    /// Below this the window doubles each round trip.
    threshold: u64,
    pub in_flight: u64,
    round_trip: Option<RoundTrip>,
    last_cut: Option<Instant>,
    last_loss: Option<Instant>,
    last_progress: Instant,
    /// The QPs that wait for a turn.
    pub ready: VecDeque<Qpn>,
}

#[derive(Clone, Copy)]
struct RoundTrip {
    smoothed: Duration,
    variation: Duration,
}

impl Path {
    pub fn new(most_window: u64) -> Self {
        let most_window = most_window.max(LEAST_WINDOW);
        Self {
            window: FIRST_WINDOW.min(most_window),
            most_window,
            threshold: most_window,
            in_flight: 0,
            round_trip: None,
            last_cut: None,
            last_loss: None,
            last_progress: Instant::default(),
            ready: VecDeque::new(),
        }
    }

    /// A turn may overshoot the window: trimming it to fit would wear batches down to single packets.
    pub fn is_open(&self) -> bool {
        self.in_flight < self.window
    }

    /// How much of the window makes a turn.
    pub fn turn(&self) -> u32 {
        let turn = (self.window / 2).min(TURN);
        (if turn < BATCH { turn } else { turn - turn % BATCH }) as u32
    }

    pub fn acknowledged(&mut self, cost: u64, now: Instant) {
        self.last_progress = now;
        if self.window < self.most_window {
            let growth =
                if self.window < self.threshold { cost } else { (INCREASE * cost).div_ceil(self.window) };
            self.window = (self.window + growth).min(self.most_window);
        }
    }

    pub fn measured(&mut self, sample: Duration) {
        self.round_trip = Some(match self.round_trip {
            None => RoundTrip { smoothed: sample, variation: sample / 2 },
            Some(RoundTrip { smoothed, variation }) => RoundTrip {
                smoothed: (smoothed * 7 + sample) / 8,
                variation: (variation * 3 + smoothed.abs_diff(sample)) / 4,
            },
        });
    }

    /// Shrinks the window, once a round trip at most.
    pub fn congested(&mut self, now: Instant) {
        let round_trip = self.round_trip.map_or(Duration::ZERO, |round_trip| round_trip.smoothed);
        if self.last_cut.is_none_or(|cut| now - cut > round_trip) {
            self.last_cut = Some(now);
            self.window = (self.window * 7 / 10).max(LEAST_WINDOW);
            self.threshold = self.window;
        }
    }

    pub fn lost(&mut self, now: Instant) {
        self.last_loss = Some(now);
        self.congested(now);
    }

    pub fn is_lossy(&self, now: Instant) -> bool {
        self.last_loss.is_some_and(|loss| now - loss < LOSS_MEMORY)
    }

    /// The longest that an answer should take.
    pub fn answer_time(&self) -> Duration {
        let measured =
            self.round_trip.map(|trip| (trip.smoothed * 2).max(trip.smoothed + trip.variation * 4));
        measured.unwrap_or_default().max(LOSSY_PROBE_DELAY)
    }

    /// How long a silence makes a probe worthwhile.
    pub fn probe_delay(&self, now: Instant, timeout: Option<Duration>) -> Duration {
        let patience = timeout.map_or(CLEAN_PROBE_DELAY, |timeout| CLEAN_PROBE_DELAY.min(timeout / 2));
        if self.is_lossy(now) { self.answer_time() } else { self.answer_time().max(patience) }
    }

    /// Whether nothing at all has been acknowledged for a long time.
    pub fn is_silent(&self, now: Instant) -> bool {
        now - self.last_progress >= CLEAN_PROBE_DELAY
    }
}
