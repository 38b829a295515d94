//! A time that threads share.

use std::sync::atomic::{AtomicU64, Ordering};

use rxe_core::Instant;

#[derive(Default)]
pub struct AtomicInstant(AtomicU64);

impl From<Instant> for AtomicInstant {
    fn from(at: Instant) -> Self {
        Self(at.as_nanos().into())
    }
}

impl AtomicInstant {
    #[inline]
    pub fn load(&self, order: Ordering) -> Instant {
        Instant::from_nanos(self.0.load(order))
    }

    #[inline]
    pub fn store(&self, at: Instant, order: Ordering) {
        self.0.store(at.as_nanos(), order);
    }

    #[inline]
    pub fn swap(&self, at: Instant, order: Ordering) -> Instant {
        Instant::from_nanos(self.0.swap(at.as_nanos(), order))
    }
}
