//! Clocks, each as one integer. `std::time` takes longer to subtract two times than to read one.

/// Counts nanoseconds from its start.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    zero: u64,
}

impl Clock {
    pub fn start() -> Clock {
        Clock { zero: Clock { zero: 0 }.nanos() }
    }

    /// Converts a reading of this clock to `CLOCK_MONOTONIC`, so that it compares with readings of other clocks.
    #[inline]
    pub fn absolute(self, nanos: u64) -> u64 {
        self.zero + nanos
    }

    #[inline]
    pub fn nanos(self) -> u64 {
        read(libc::CLOCK_MONOTONIC).saturating_sub(self.zero)
    }
}

#[inline]
pub(crate) fn wall_nanos() -> u64 {
    read(libc::CLOCK_REALTIME)
}

#[inline]
fn read(clock: libc::clockid_t) -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`.
    unsafe { libc::clock_gettime(clock, &raw mut now) };
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}
