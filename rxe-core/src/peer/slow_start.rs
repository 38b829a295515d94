//! How fast slow start grows, and when it ends.
//!
//! As in HyStart++ (RFC 9406), slow start turns conservative when a queue builds up, and so need not overflow
//! it.
//!
//! A loss ends slow start only if the window has stopped rising from one loss to the next. The first loss
//! says little: a flow that joins a busy link meets it with a tiny window, and CUBIC would then take a minute
//! to reach its share. Continuing conservatively takes up the room that other flows free as they back off.

use crate::Interval;

/// The bounds of the rise in the round trip that counts as a queue.
const LEAST_RISE: Interval = Interval::from_millis(4);
const MOST_RISE: Interval = Interval::from_millis(16);
/// How many samples a round needs before its minimum is trusted.
const SAMPLES: u32 = 8;
/// Conservative slow start divides the growth by this, and lasts for `CONSERVATIVE_ROUNDS`.
const CONSERVATIVE_DIVISOR: u64 = 4;
const CONSERVATIVE_ROUNDS: u8 = 5;

/// Slow start survives a loss if the window is at least this multiple of that at the previous loss. Beside
/// one other flow, the ratio falls below this when the two have about equal shares.
const RISE_BETWEEN_LOSSES: f64 = 1.6;

struct Conservative {
    /// A round trip below this shows that the rise was only jitter.
    baseline: Interval,
    rounds: u8,
}

#[derive(Default)]
pub(super) struct SlowStart {
    /// The minimum round trip of the last round. `current` is that of this one.
    last: Option<Interval>,
    current: Option<Interval>,
    samples: u32,
    conservative: Option<Conservative>,
    /// The window at the latest loss.
    lost_at: Option<u64>,
}

impl SlowStart {
    #[inline]
    pub fn sample(&mut self, round_trip: Interval) {
        let least = self.current.map_or(round_trip, |least| least.min(round_trip));
        (self.current, self.samples) = (Some(least), self.samples.saturating_add(1));
        let Some(last) = self.last.filter(|_| self.samples >= SAMPLES) else { return };
        self.conservative.take_if(|phase| least < phase.baseline);
        if self.conservative.is_none() && least >= last + (last / 8).clamp(LEAST_RISE, MOST_RISE) {
            self.conservative = Some(Conservative { baseline: least, rounds: 0 });
        }
    }

    /// Returns how much slow start may add to the window for `acked` bytes.
    #[inline]
    pub fn growth(&self, acked: u64) -> u64 {
        if self.conservative.is_some() || self.lost_at.is_some() {
            acked / CONSERVATIVE_DIVISOR
        } else {
            acked
        }
    }

    /// Records a loss at a window of `bytes`. Returns true if slow start continues from the reduced window.
    pub fn survives_loss(&mut self, bytes: u64) -> bool {
        self.conservative = None;
        self.lost_at.replace(bytes).is_none_or(|last| bytes as f64 >= RISE_BETWEEN_LOSSES * last as f64)
    }

    /// Ends a round. Returns true if slow start is over.
    #[inline]
    pub fn end_round(&mut self) -> bool {
        (self.last, self.samples) = (self.current.take(), 0);
        self.conservative.as_mut().is_some_and(|phase| {
            phase.rounds += 1;
            phase.rounds >= CONSERVATIVE_ROUNDS
        })
    }
}

#[test]
fn a_lasting_rise_ends_slow_start_and_a_passing_one_does_not() {
    let run = |round_trips: &[u64]| {
        let mut slow_start = SlowStart::default();
        let mut round = |millis| {
            (0..SAMPLES).for_each(|_| slow_start.sample(Interval::from_millis(millis)));
            (slow_start.growth(4), slow_start.end_round())
        };
        round_trips.iter().map(|&millis| round(millis)).last()
    };
    assert_eq!(run(&[20, 23, 26]), Some((4, false)));
    assert_eq!(run(&[20, 24]), Some((1, false)));
    assert_eq!(run(&[20, 24, 21]), Some((4, false)));
    assert_eq!(run(&[20, 24, 25, 26, 27, 28]), Some((1, true)));
}

#[test]
fn slow_start_goes_on_conservatively_while_the_window_rises_from_loss_to_loss() {
    let mut slow_start = SlowStart::default();
    assert_eq!([100, 370, 560].map(|bytes| slow_start.survives_loss(bytes)), [true, true, false]);
    assert_eq!(slow_start.growth(4), 1);
}
