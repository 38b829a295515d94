//! What a QP does about packets that are not answered, or that the peer is not ready for.

use fastrand::Rng;

use crate::peer::Class;
use crate::qp::QpContext;
use crate::time::rnr_delay;
use crate::{Instant, Interval};

/// This many probes or RNR retries in a row go as soon as the window allows. Later ones are paced.
const FIRST_RETRIES: u8 = 2;
const LONGEST_PROBE_DELAY: Interval = Interval::from_millis(1000);
/// RNR retries back off up to this, unless the peer asks for longer.
const LONGEST_RNR_BACKOFF: Interval = Interval::from_millis(10);

/// Which packet a probe repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::qp) enum Probe {
    /// As TCP's tail loss probe. Whatever was lost, its answer tells how far the peer has got.
    Newest,
    /// A responder that has sent a NAK, which may have been lost, answers only this one.
    Oldest,
    /// The oldest, after a timeout.
    Retry,
}

/// `probes` counts those since the last answer, and `naks` the RNR NAKs since the last progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Recovery {
    /// Requests go out as the window allows.
    Open { probe_at: Instant },
    /// A probe waits for the window.
    ProbeDue { probe: Probe, probes: u8 },
    /// A probe has left, and nothing follows it until the peer answers.
    Probing { probes: u8, probe_at: Instant },
    /// The delay that an RNR NAK asked for is running.
    RnrWait { naks: u8, until: Instant },
    /// The refused packet waits for the window.
    RnrDue { naks: u8 },
    /// The refused packet has left again, alone.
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

    /// The class in which the QP asks for a turn for a probe or an RNR retry, if one is due.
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

    /// Until the retry has left, any NAK is an old one.
    #[inline]
    pub fn awaits_rnr_retry(self) -> bool {
        matches!(self, Self::RnrWait { .. } | Self::RnrDue { .. })
    }

    pub fn probes(self) -> u8 {
        if let Self::ProbeDue { probes, .. } | Self::Probing { probes, .. } = self { probes } else { 0 }
    }

    /// Packets have left, whose answer should take no longer than `delay`. Probes back off, but only so far
    /// that the QP has dozens of tries before it fails: a crowded queue drops every other one.
    #[inline]
    pub fn sent(&mut self, now: Instant, delay: Interval, qp: &QpContext) {
        *self = match *self {
            Self::Open { probe_at } => Self::Open { probe_at: probe_at.min(now + delay) },
            Self::ProbeDue { probes, .. } => {
                let probes = probes.saturating_add(1);
                let delay = (delay * (1 << probes.min(16)))
                    .min((qp.timeout() / 4).min(LONGEST_PROBE_DELAY).max(delay));
                // QPs that lost their packets together would probe together, and the same ones would find the queue full.
                let jitter =
                    Rng::with_seed(u64::from(qp.qpn.get()) ^ now.as_nanos()).u64(..=delay.as_nanos() / 4);
                let delay = delay - Interval::from_nanos(jitter);
                Self::Probing { probes, probe_at: now + delay }
            }
            Self::RnrDue { .. } => Self::RnrRetrying { probe_at: now + delay },
            waiting => waiting,
        };
    }

    /// The `naks`th RNR NAK in a row has come. Its timer is the least wait, and each after the first doubles that.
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

    /// The deadline has passed.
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
