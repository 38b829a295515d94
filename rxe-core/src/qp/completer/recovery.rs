//! The state machine for packets that go unanswered (probes) or that the peer is not ready for (RNR retries).

use fastrand::Rng;

use crate::peer::Class;
use crate::qp::QpContext;
use crate::time::rnr_delay;
use crate::{Instant, Interval};

/// This many consecutive probes or RNR retries are sent as soon as the window allows. Later ones are paced.
const FIRST_RETRIES: u8 = 2;
const LONGEST_PROBE_DELAY: Interval = Interval::from_millis(1000);
/// RNR retries back off up to this, unless the peer asks for longer.
const LONGEST_RNR_BACKOFF: Interval = Interval::from_millis(10);

/// A probe is one resent packet that elicits an answer after a silence. This selects the packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::qp) enum Probe {
    /// The newest, as in TCP's tail loss probe. Whatever was lost, the answer shows how far the peer has got.
    Newest,
    /// The oldest. A responder whose NAK was lost ignores every other packet.
    Oldest,
    /// The oldest, after a timeout.
    Retry,
}

/// A QP's recovery state. `probes` counts probes since the last answer, and `naks` counts RNR NAKs since the
/// last progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Recovery {
    /// Requests go out as the window allows.
    Open { probe_at: Instant },
    /// A probe waits for the window.
    ProbeDue { probe: Probe, probes: u8 },
    /// A probe has been sent, and nothing else is sent until the peer answers.
    Probing { probes: u8, probe_at: Instant },
    /// The delay that an RNR NAK asked for is running.
    RnrWait { naks: u8, until: Instant },
    /// The refused packet waits for the window.
    RnrDue { naks: u8 },
    /// The refused packet has been resent alone.
    RnrRetrying { probe_at: Instant },
}

impl Default for Recovery {
    fn default() -> Self {
        Self::Open { probe_at: Instant::NEVER }
    }
}

impl Recovery {
    #[inline]
    pub fn is_open(self) -> bool {
        matches!(self, Self::Open { .. })
    }

    /// Returns the scheduling class for the probe or RNR retry that is due, if there is one.
    #[inline]
    pub fn retry_class(self) -> Option<Class> {
        match self {
            Self::ProbeDue { probes: ..FIRST_RETRIES, .. } | Self::RnrDue { naks: ..=FIRST_RETRIES } => {
                Some(Class::FirstRetries)
            }
            Self::ProbeDue { .. } => Some(Class::LaterProbes),
            Self::RnrDue { .. } => Some(Class::LaterRnrRetries),
            Self::Open { .. } | Self::Probing { .. } | Self::RnrWait { .. } | Self::RnrRetrying { .. } => {
                None
            }
        }
    }

    /// Returns true between an RNR NAK and its retry. Any NAK in that time is stale.
    #[inline]
    pub fn awaits_rnr_retry(self) -> bool {
        matches!(self, Self::RnrWait { .. } | Self::RnrDue { .. })
    }

    pub fn probes(self) -> u8 {
        if let Self::ProbeDue { probes, .. } | Self::Probing { probes, .. } = self { probes } else { 0 }
    }

    /// Records that packets were sent whose answer is due within `delay`. Probes back off exponentially, but
    /// are capped so that the QP gets dozens before it fails, since a full queue may drop half of them.
    #[inline]
    pub fn sent(&mut self, now: Instant, delay: Interval, qp: &QpContext) {
        *self = match *self {
            Self::Open { probe_at } => Self::Open { probe_at: probe_at.min(now + delay) },
            Self::ProbeDue { probes, .. } => {
                let probes = probes.saturating_add(1);
                let delay = (delay * (1 << probes.min(16)))
                    .min((qp.timeout() / 4).min(LONGEST_PROBE_DELAY).max(delay));
                // Without jitter, QPs that lost packets together would probe together, and the same ones
                // would find the queue full each time.
                let jitter =
                    Rng::with_seed(u64::from(qp.qpn.get()) ^ now.as_nanos()).u64(..=delay.as_nanos() / 4);
                let delay = delay - Interval::from_nanos(jitter);
                Self::Probing { probes, probe_at: now + delay }
            }
            Self::RnrDue { .. } => Self::RnrRetrying { probe_at: now + delay },
            waiting => waiting,
        };
    }

    /// Returns the state after the `naks`th consecutive RNR NAK. The first wait is the NAK's `timer`, and
    /// each further NAK doubles it.
    pub fn refused(now: Instant, timer: u8, naks: u8) -> Self {
        let least = rnr_delay(timer);
        let delay = least.max((least * (1 << (naks - 1).min(10))).min(LONGEST_RNR_BACKOFF));
        Self::RnrWait { naks, until: now + delay }
    }

    pub fn timed_out(&mut self) {
        *self = Self::ProbeDue { probe: Probe::Retry, probes: self.probes() };
    }

    #[inline]
    pub fn deadline(self) -> Instant {
        match self {
            Self::Open { probe_at } | Self::Probing { probe_at, .. } | Self::RnrRetrying { probe_at, .. } => {
                probe_at
            }
            Self::RnrWait { until, .. } => until,
            Self::ProbeDue { .. } | Self::RnrDue { .. } => Instant::NEVER,
        }
    }

    /// Moves on when the deadline has passed. Probes alternate between the newest and the oldest packet.
    pub fn expire(&mut self) {
        let probes = self.probes();
        *self = match *self {
            Self::RnrWait { naks, .. } => Self::RnrDue { naks },
            _ => Self::ProbeDue {
                probe: if probes.is_multiple_of(2) { Probe::Newest } else { Probe::Oldest },
                probes,
            },
        };
    }
}
