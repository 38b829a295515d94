//! The round trip to a peer, estimated as TCP does (RFC 6298), and the waits that follow from it.

use crate::{Instant, Interval};

const LEAST_RTO: Interval = Interval::from_micros(200);
/// The wait before a probe where nothing has been lost. Silence there more likely means that the
/// peer is not running just now.
const CLEAN_PROBE_DELAY: Interval = Interval::from_millis(30);
/// How long a path counts as lossy after a loss.
const LOSS_MEMORY: Interval = Interval::from_millis(5000);

#[derive(Clone, Copy, Default)]
pub(crate) struct RoundTrip {
    /// In nanoseconds, and zero before the first sample.
    srtt: u64,
    rttvar: u64,
    min_rtt: u64,
    lossy_until: Instant,
}

impl RoundTrip {
    #[inline]
    pub(super) fn sample(&mut self, sample: Interval) {
        let sample = sample.as_nanos();
        self.min_rtt = if self.srtt == 0 { sample } else { self.min_rtt.min(sample) };
        (self.srtt, self.rttvar) = match self.srtt {
            0 => (sample, sample / 2),
            srtt => ((srtt * 7 + sample) / 8, (self.rttvar * 3 + srtt.abs_diff(sample)) / 4),
        };
    }

    pub(super) fn note_loss(&mut self, now: Instant) {
        self.lossy_until = now + LOSS_MEMORY;
    }

    pub fn smoothed(&self) -> Interval {
        Interval::from_nanos(self.srtt)
    }

    /// The path's own delay, without the time that packets queue behind each other.
    pub fn least(&self) -> Interval {
        Interval::from_nanos(self.min_rtt)
    }

    #[inline]
    pub fn is_lossy(&self, now: Instant) -> bool {
        now < self.lossy_until
    }

    /// The longest that an answer should take.
    #[inline]
    pub fn rto(&self) -> Interval {
        Interval::from_nanos(self.srtt + self.srtt.max(4 * self.rttvar)).max(LEAST_RTO)
    }

    /// How long a silence makes a probe worthwhile, for a QP with this `timeout`. It ends before the timeout does,
    /// whose retry mends only one packet.
    #[inline]
    pub fn probe_delay(&self, now: Instant, timeout: Interval) -> Interval {
        let least = if self.is_lossy(now) { Interval::ZERO } else { CLEAN_PROBE_DELAY };
        self.rto().max(least).min(timeout / 2)
    }
}
