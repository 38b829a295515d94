//! Local communication ids: hard to guess, and not used again until all others have been.
//!
//! A peer remembers a request's id for its own time-wait, which may end long after ours.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use super::CommId;

/// The number of values for an id's top byte. 0xff is reserved for ids that name no connection.
pub(super) const PREFIXES: u64 = 255;

/// A counter, put through a keyed permutation of all ids.
pub(super) struct IdSequence {
    steering: Range<u32>,
    key: u128,
    drawn: u64,
}

impl IdSequence {
    pub fn new(steering: Range<u32>, key: u128) -> Self {
        Self { steering, key, drawn: 0 }
    }

    /// Returns the next id, whose low 24 bits lie in the steering range.
    pub fn draw(&mut self) -> CommId {
        let offsets = self.steering.len() as u64;
        let (mut prefix, mut offset) = (self.drawn / offsets % PREFIXES, self.drawn % offsets);
        self.drawn += 1;
        // A Feistel network: each step is invertible, so no two counts yield the same id.
        for round in [0, 2] {
            prefix = (prefix + self.hash(round, offset)) % PREFIXES;
            offset = (offset + self.hash(round + 1, prefix)) % offsets;
        }
        CommId((prefix as u32) << 24 | (self.steering.start + offset as u32))
    }

    fn hash(&self, round: u8, half: u64) -> u64 {
        let mut hasher = DefaultHasher::new();
        (self.key, round, half).hash(&mut hasher);
        hasher.finish() >> 1
    }
}

#[test]
fn no_id_comes_twice_before_all_have_come() {
    let mut sequence = IdSequence::new(2048..4096, 7);
    let mut ids: Vec<_> = (0..2048 * PREFIXES).map(|_| sequence.draw()).collect();
    ids.sort_unstable();
    assert!(ids.windows(2).all(|pair| pair[0] != pair[1]));
    assert!(ids.iter().all(|id| (2048..4096).contains(&id.steering().get()) && id.0 >> 24 != 0xff));
}
