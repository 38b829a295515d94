//! The decisions of a worst-case device, all of which follow from its seed.
//!
//! Each kind of decision has a stream of its own, so the timing of one kind does not change the draws of another.

use std::ops::Range;

use fastrand::Rng;

use crate::{Interval, Limits};

/// After a kind's first, eager draws, only one draw in this many causes a delay. So a short test meets many
/// delays, and a long program still finishes.
const RARELY: u32 = 64;

/// Something that a worst-case device may delay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delay {
    /// The start of a request that has no other waiting before it.
    Request,
    SendCompletion,
    ReceiveCompletion,
    /// The flush that comes first in its queue, and the gap before each later one.
    FirstFlush,
    NextFlush,
    /// The response to a READ, while later requests are executed.
    ReadResponse,
    /// The bytes that a WRITE with relaxed ordering has held back.
    RelaxedWrite,
    /// The store of an atomic, after its load.
    AtomicStore,
    /// The arming of an empty CQ, until a completion has come.
    Arming,
    /// The posting of a receive to a connected QP that has none.
    OnlyReceive,
    /// The event that a connection is established, at its passive end.
    Establishment,
}

const KINDS: usize = Delay::Establishment as usize + 1;

impl Delay {
    /// Returns the number of eager draws, the percentage of those that cause a delay, and the range of delays
    /// in microseconds.
    ///
    /// A step that should be overtaken is delayed for longer than the step that may overtake it. The device's
    /// own delays stay well below the shortest ACK timeout, which is 16 ms.
    fn odds(self) -> (u32, u32, Range<u64>) {
        match self {
            Self::Request => (1000, 75, 100..2000),
            Self::SendCompletion => (1000, 60, 100..4000),
            Self::ReceiveCompletion => (1000, 25, 100..2000),
            Self::FirstFlush => (u32::MAX, 100, 500..2000),
            Self::NextFlush => (256, 100, 50..500),
            Self::ReadResponse | Self::RelaxedWrite => (256, 75, 2000..4000),
            Self::AtomicStore => (1000, 100, 20..100),
            Self::Arming => (32, 75, 10_000..20_000),
            Self::OnlyReceive => (32, 75, 5000..10_000),
            Self::Establishment => (32, 75, 10_000..20_000),
        }
    }
}

pub struct WorstCase {
    /// For each kind of delay, its generator and the number of its draws.
    streams: [(Rng, u32); KINDS],
    garbage: Rng,
}

impl WorstCase {
    pub fn new(seed: u64) -> Self {
        let mut root = Rng::with_seed(seed);
        Self { streams: std::array::from_fn(|_| (root.fork(), 0)), garbage: root.fork() }
    }

    /// Returns how long to delay the next action of this kind, if at all.
    pub fn delay(&mut self, kind: Delay) -> Option<Interval> {
        let ((rng, drawn), (eager, percent, micros)) = (&mut self.streams[kind as usize], kind.odds());
        *drawn = drawn.saturating_add(1);
        let strikes = if *drawn <= eager { rng.u32(..100) < percent } else { rng.u32(..RARELY) == 0 };
        strikes.then(|| Interval::from_micros(rng.u64(micros)))
    }

    pub(crate) fn garbage(&mut self) -> u32 {
        self.garbage.u32(..)
    }
}

/// Returns the size that a queue is granted. `--worst-case` adds only a little, since more room would hide
/// overruns.
pub(crate) fn granted(asked: u32, most: u32, limits: &Limits) -> u32 {
    match limits.worst_case {
        Some(seed) if asked > 0 => (asked + Rng::with_seed(seed).u32(1..=3)).min(most),
        _ => asked,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draws(worst: &mut WorstCase, count: usize) -> Vec<Option<Interval>> {
        (0..count).map(|_| worst.delay(Delay::Request)).collect()
    }

    #[test]
    fn a_seed_repeats_each_kind_whatever_the_others_draw() {
        let (mut first, mut second) = (WorstCase::new(7), WorstCase::new(7));
        second.delay(Delay::Arming);
        second.garbage();
        assert_eq!(draws(&mut first, 20), draws(&mut second, 20));
        assert_ne!(draws(&mut WorstCase::new(7), 20), draws(&mut WorstCase::new(8), 20));
    }

    #[test]
    fn delays_become_rare_but_never_end() {
        let all = draws(&mut WorstCase::new(1), 3000);
        let struck = |draws: &[Option<Interval>]| draws.iter().flatten().count();
        assert!(struck(&all[..1000]) > 600);
        assert!((1..100).contains(&struck(&all[1000..])));
    }
}
