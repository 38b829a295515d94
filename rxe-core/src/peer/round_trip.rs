//! The round trip to a peer, estimated as TCP does (RFC 6298), and the waits that follow from it.

use crate::{Instant, Interval};

const LEAST_RTO: Interval = Interval::from_micros(200);
/// The least wait before a probe on a path with no recent loss. Silence there more likely means that the peer
/// is off its CPU.
const CLEAN_PROBE_DELAY: Interval = Interval::from_millis(30);
/// How long a path counts as lossy after a loss.
const LOSS_MEMORY: Interval = Interval::from_millis(5000);
/// How long the minimum round trip is trusted, as in BBR. The route may have changed since.
const LEAST_LIFETIME: Interval = Interval::from_millis(10_000);

#[derive(Clone, Copy, Default)]
pub(crate) struct RoundTrip {
    /// In nanoseconds, and zero before the first estimate.
    srtt: u64,
    rttvar: u64,
    /// Zero before the first sample.
    min_rtt: Interval,
    min_rtt_at: Instant,
    lossy_until: Instant,
}

impl RoundTrip {
    /// Records a sample. With `may_rise`, it can replace a minimum that is older than [`LEAST_LIFETIME`].
    #[inline]
    pub(super) fn sample(&mut self, sample: Interval, may_rise: bool, now: Instant) {
        let sample = sample.max(Interval::from_nanos(1));
        self.estimate(sample);
        if !self.is_known()
            || sample <= self.min_rtt
            || may_rise && now.since(self.min_rtt_at) > LEAST_LIFETIME
        {
            (self.min_rtt, self.min_rtt_at) = (sample, now);
        }
    }

    /// Records a time that only bounds the round trip, because its packet was sent twice. Without such
    /// estimates, a path that is slower than the probe delay would never yield a sample.
    #[inline]
    pub(super) fn estimate(&mut self, time: Interval) {
        let time = time.as_nanos();
        (self.srtt, self.rttvar) = if self.is_known() {
            ((self.srtt * 7 + time) / 8, (self.rttvar * 3 + self.srtt.abs_diff(time)) / 4)
        } else {
            (time, time / 2)
        };
    }

    pub(super) fn note_loss(&mut self, now: Instant) {
        self.lossy_until = now + LOSS_MEMORY;
    }

    /// Returns true once there has been a sample.
    #[inline]
    pub fn is_known(&self) -> bool {
        self.min_rtt > Interval::ZERO
    }

    #[inline]
    pub fn smoothed(&self) -> Interval {
        Interval::from_nanos(self.srtt)
    }

    /// The path's own delay, without the time that packets queue behind each other.
    #[inline]
    pub fn least(&self) -> Interval {
        self.min_rtt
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

    /// Returns how long a QP with this `timeout` waits in silence before it probes. That is well before the
    /// timeout, whose retry repairs only one packet, but never before an answer is due.
    #[inline]
    pub fn probe_delay(&self, now: Instant, timeout: Interval) -> Interval {
        let least = if self.is_lossy(now) { Interval::ZERO } else { CLEAN_PROBE_DELAY };
        self.rto().max(least).min((timeout / 2).max(self.smoothed() * 5 / 4))
    }
}
