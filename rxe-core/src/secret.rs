//! Keys and QP numbers are all the protection that RoCE has, so they must be hard to guess.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// SipHash over a seed and a counter: one output does not reveal the next, and a simulation is reproducible.
pub struct Secrets {
    seed: u128,
    drawn: AtomicU64,
}

impl Secrets {
    pub fn new(seed: u128) -> Self {
        Self { seed, drawn: AtomicU64::new(0) }
    }

    pub fn draw(&self) -> u32 {
        let mut hasher = DefaultHasher::new();
        (self.seed, self.drawn.fetch_add(1, Relaxed)).hash(&mut hasher);
        hasher.finish() as u32
    }
}
