//! What a QP does about packets that are not answered, or that the peer is not ready for.

use crate::peer::Class;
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
    Probing { probes: u8, sent_at: Instant, probe_at: Instant },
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
    /// The class in which the QP may ask for a turn, if it may send at all.
    #[inline]
    pub fn class(self) -> Option<Class> {
        match self {
            Self::Open { .. } => Some(Class::Requests),
            Self::ProbeDue { probes: ..FIRST_RETRIES, .. } | Self::RnrDue { naks: ..=FIRST_RETRIES } => {
                Some(Class::FirstRetries)
            }
            Self::ProbeDue { .. } => Some(Class::LaterProbes),
            Self::RnrDue { .. } => Some(Class::LaterRnrRetries),
            Self::Probing { .. } | Self::RnrWait { .. } | Self::RnrRetrying { .. } => None,
        }
    }

    pub fn probes(self) -> u8 {
        if let Self::ProbeDue { probes, .. } | Self::Probing { probes, .. } = self { probes } else { 0 }
    }

    /// Packets have left, whose answer should take no longer than `delay`.
    #[inline]
    pub fn sent(&mut self, now: Instant, delay: Interval) {
        *self = match *self {
            Self::Open { probe_at } => Self::Open { probe_at: probe_at.min(now + delay) },
            Self::ProbeDue { probes, .. } => {
                let probes = probes.saturating_add(1);
                let delay = (delay * (1 << probes.min(16))).min(LONGEST_PROBE_DELAY);
                Self::Probing { probes, sent_at: now, probe_at: now + delay }
            }
            Self::RnrDue { .. } => Self::RnrRetrying { probe_at: now + delay },
            waiting => waiting,
        };
    }

    /// The `naks`th RNR NAK in a row has come. Its timer is the least wait, and each after the first doubles that.
    pub fn refused(&mut self, now: Instant, timer: u8, naks: u8) {
        let least = rnr_delay(timer);
        let delay = least.max((least * (1 << (naks - 1).min(10))).min(LONGEST_RNR_BACKOFF));
        *self = Self::RnrWait { naks, until: now + delay };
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
