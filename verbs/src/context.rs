//! An open device.

use std::mem::offset_of;
use std::ops::Deref;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use urxe::verbs;
use urxe_net::Generation;

use crate::device::Device;
use crate::handle::{self, Object, Owner, Public};
use crate::sys::*;

#[repr(C)]
pub struct Context {
    extended: Public<verbs_context>,
    public: Public<ibv_context>,
    device: &'static Device,
    pub context: verbs::Context,
    owner: Owner,
    /// The wall-clock time at which the device's clock was zero. Never decreases.
    wall_clock_offset: AtomicU64,
}

impl Deref for Context {
    type Target = Owner;

    #[inline]
    fn deref(&self) -> &Owner {
        &self.owner
    }
}

impl Object for Context {
    fn offset() -> usize {
        offset_of!(Self, public)
    }

    fn owner(&self) -> &Owner {
        self
    }

    fn key(&self) -> Option<u64> {
        Some(ptr::from_ref(self.device).addr() as u64)
    }
}

impl Context {
    /// Returns any context that this process has open on `device`.
    pub fn any_of(device: &Device) -> Option<Arc<Self>> {
        handle::find(ptr::from_ref(device).addr() as u64, |_| true)
    }

    pub fn new(
        device: &'static Device,
        context: verbs::Context,
        public: ibv_context,
        extended: verbs_context,
    ) -> Self {
        Self {
            extended: Public::new(extended),
            public: Public::new(public),
            device,
            context,
            owner: Owner(Generation::current()),
            wall_clock_offset: AtomicU64::new(0),
        }
    }

    /// Converts a time on the device's clock to nanoseconds since 1970. The result is monotonic: it follows
    /// the system's clock when that is set forward, but not when it is set back.
    pub fn wall_clock_at(&self, timestamp: u64) -> u64 {
        // Read in this order, a delay between the two clocks can only make the offset too small.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let offset = now.saturating_sub(self.context.clock());
        self.wall_clock_offset.fetch_max(offset, Relaxed).max(offset) + timestamp
    }
}
