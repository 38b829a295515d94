//! The congestion window, by CUBIC (RFC 9438). It counts bytes on the link.

use crate::{Instant, Interval, Mtu};

/// RFC 9438's C, in segments for each cubed second.
const C: f64 = 0.4;
/// The fraction of the window that remains after a congestion event.
pub(super) const BETA: f64 = 0.7;
/// The Reno-friendly increase that goes with [`BETA`], in segments for each round trip.
const ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);
/// The initial window in segments (RFC 6928).
const INITIAL_WINDOW: f64 = 10.0;
/// The smallest window in segments. Below one packet the pacer skips whole round trips, as Swift does. That
/// lets more senders share a queue than it holds packets.
const LEAST_WINDOW: f64 = 1.0 / 16.0;
/// The most that the Reno-friendly increase adds in a round trip, as a share of the window. Half a
/// segment more on a window of one would keep a crowded queue at a loss rate that fails QPs.
const MOST_INCREASE: f64 = 1.0 / 32.0;

/// Returns the size of a TCP flow's frames on a link that gives QPs this MTU. Growing in that unit makes urxe
/// as aggressive as TCP.
pub(super) fn segment(mtu: Mtu) -> u64 {
    match mtu {
        Mtu::Mtu4096 => 9000,
        Mtu::Mtu2048 => 3000,
        _ => 1500,
    }
}

/// The time since a congestion event, in which the window follows one cubic curve.
struct Epoch {
    /// The epoch's age in seconds, not counting time in which the window was not in use (section 5.8).
    age: f64,
    last_growth: Instant,
    /// The age at which the curve reaches `w_max`.
    k: f64,
    /// What Reno's window would be.
    w_est: f64,
}

pub(super) struct Cubic {
    segment: f64,
    cwnd: f64,
    ssthresh: f64,
    /// The plateau of the curve.
    w_max: f64,
    /// The window before the latest cut.
    cwnd_prior: f64,
    epoch: Option<Epoch>,
}

impl Cubic {
    pub fn new(segment: u64) -> Self {
        let segment = segment as f64;
        let cwnd = INITIAL_WINDOW * segment;
        Self { segment, cwnd, ssthresh: f64::INFINITY, w_max: 0.0, cwnd_prior: 0.0, epoch: None }
    }

    #[inline]
    pub fn window(&self) -> u64 {
        self.cwnd as u64
    }

    /// Returns true if the window has been cut to a few packets.
    #[inline]
    pub fn is_small(&self) -> bool {
        self.cwnd < INITIAL_WINDOW / 2.0 * self.segment
    }

    #[inline]
    pub fn is_slow_start(&self) -> bool {
        self.cwnd < self.ssthresh
    }

    /// Returns true if the window has at least doubled. A loss before that means that the link is already
    /// crowded.
    pub fn is_past_initial_window(&self) -> bool {
        self.cwnd >= 2.0 * INITIAL_WINDOW * self.segment
    }

    pub fn resume_slow_start(&mut self) {
        self.ssthresh = f64::INFINITY;
    }

    /// Ends slow start without a loss (section 4.10).
    pub fn end_slow_start(&mut self) {
        (self.ssthresh, self.w_max, self.cwnd_prior) = (self.cwnd, self.cwnd, self.cwnd);
    }

    /// Grows the window for `acked` bytes that arrived while it was in use.
    pub fn grow(&mut self, acked: u64, round_trip: Interval, now: Instant) {
        let Self { segment, cwnd, w_max, .. } = *self;
        let acked = acked as f64;
        if self.is_slow_start() {
            self.cwnd += acked;
            return;
        }
        let epoch = self.epoch.get_or_insert_with(|| Epoch {
            age: 0.0,
            last_growth: now,
            k: ((w_max - cwnd).max(0.0) / segment / C).cbrt(),
            w_est: cwnd,
        });
        epoch.age += now.since(epoch.last_growth).min(round_trip * 2).as_seconds();
        epoch.last_growth = now;
        // With a window below one packet, one ACK covers several windows. Counting them all would keep the
        // loss rate high, and counting one would let senders diverge, since each would grow by its own size.
        // So take the square root.
        let windows = if acked > cwnd { (acked / cwnd).sqrt() } else { acked / cwnd };
        epoch.w_est += (ALPHA * segment).min(MOST_INCREASE * cwnd) * windows;
        let w_cubic = w_max + C * segment * (epoch.age + round_trip.as_seconds() - epoch.k).powi(3);
        let target = w_cubic.clamp(cwnd, 1.5 * cwnd);
        self.cwnd = epoch.w_est.max(cwnd + (target - cwnd) * windows.min(1.0));
    }

    /// Handles a congestion event. `flight_size` is the most that was recently in flight. A window that was
    /// not fully used is cut from that size instead, but from no less than half of itself (RFC 7661).
    pub fn cut(&mut self, beta: f64, flight_size: u64) {
        let prior = (flight_size as f64).clamp(self.cwnd / 2.0, self.cwnd);
        // Fast convergence: a flow whose plateau is falling leaves room for newcomers.
        self.w_max = if prior < self.w_max { prior * (1.0 + beta) / 2.0 } else { prior };
        self.cwnd_prior = prior;
        self.cut_again(beta);
    }

    /// Redoes the latest cut with the factor `beta`.
    pub fn cut_again(&mut self, beta: f64) {
        self.cwnd = (self.cwnd_prior * beta).max(LEAST_WINDOW * self.segment);
        (self.ssthresh, self.epoch) = (self.cwnd, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the window in segments after each of `count` round trips in which all of it arrived.
    fn rounds(cubic: &mut Cubic, count: u32, round_trip: Interval) -> Vec<f64> {
        let round = |number| {
            cubic.grow(cubic.window(), round_trip, Instant::default() + round_trip * number);
            cubic.cwnd / 1500.0
        };
        (0..count).map(round).collect()
    }

    fn cut_at(segments: u64) -> Cubic {
        let mut cubic = Cubic::new(1500);
        cubic.cwnd = 1500.0 * segments as f64;
        cubic.cut(BETA, u64::MAX);
        cubic
    }

    #[test]
    fn slow_start_doubles_ten_segments() {
        assert_eq!(rounds(&mut Cubic::new(1500), 3, Interval::from_millis(1)), [20.0, 40.0, 80.0]);
    }

    #[test]
    fn on_a_long_path_the_window_returns_to_its_plateau_after_k_seconds_and_then_leaves_it() {
        // K is the cube root of 3,000 / 0.4, or 19.6 s.
        let windows = rounds(&mut cut_at(10_000), 400, Interval::from_millis(100));
        let at = |seconds: f64| windows[(seconds * 10.0) as usize].round();
        assert_eq!([at(0.0), at(9.7), at(19.5), at(39.1)], [7046.0, 9626.0, 10_000.0, 13_024.0]);
    }

    #[test]
    fn on_a_short_path_the_window_grows_as_renos_does() {
        let windows = rounds(&mut cut_at(100), 17, Interval::from_micros(100));
        assert_eq!(windows[16].round(), 70.0 + 9.0);
    }

    #[test]
    fn the_window_goes_below_a_packet_and_never_closes() {
        let mut cubic = Cubic::new(1600);
        (0..100).for_each(|_| cubic.cut(BETA, 0));
        assert_eq!(cubic.window(), 100);
    }
}
