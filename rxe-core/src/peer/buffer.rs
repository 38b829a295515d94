//! A socket buffer that several windows may be filling.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// How many peers have packets in flight towards one buffer.
pub(super) type Sharers = AtomicU32;

/// Counts one peer among a buffer's [`Sharers`] while it has packets in flight.
pub(super) struct BufferShare {
    sharers: Arc<Sharers>,
    is_counted: bool,
}

impl BufferShare {
    pub fn new(sharers: Arc<Sharers>) -> Self {
        Self { sharers, is_counted: false }
    }

    #[inline]
    pub fn set(&mut self, is_in_use: bool) {
        match (std::mem::replace(&mut self.is_counted, is_in_use), is_in_use) {
            (false, true) => _ = self.sharers.fetch_add(1, Relaxed),
            (true, false) => _ = self.sharers.fetch_sub(1, Relaxed),
            _ => {}
        }
    }

    /// Returns the number of sharers, always counting this peer.
    #[inline]
    pub fn sharers(&self) -> u32 {
        self.sharers.load(Relaxed) + u32::from(!self.is_counted)
    }
}

impl Drop for BufferShare {
    fn drop(&mut self) {
        self.set(false);
    }
}
