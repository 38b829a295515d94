//! How long a gap in the PSNs may stay open before it counts as a loss.
//!
//! InfiniBand takes any gap as a loss, but Ethernet also reorders. As in TCP's RACK (RFC 8985),
//! reordering widens the window. Loss narrows it.

use crate::Interval;

const INITIAL: Interval = Interval::from_micros(100);
const LONGEST: Interval = Interval::from_millis(4);

#[derive(Clone, Copy)]
pub(crate) struct ReorderWindow(Interval);

impl Default for ReorderWindow {
    fn default() -> Self {
        Self(INITIAL)
    }
}

impl ReorderWindow {
    #[inline]
    pub fn wait(self) -> Interval {
        self.0
    }

    /// Widens the window after a packet has filled a gap that was open for `lateness`.
    pub fn cover(&mut self, lateness: Interval) {
        self.0 = self.0.max((lateness * 2).min(LONGEST));
    }

    /// Halves the window after a gap has outlasted it.
    pub fn narrow(&mut self) {
        self.0 = self.0 / 2;
    }

    /// Widens the window after a packet that was reported lost has arrived twice. It was only late, by at
    /// least `lateness`.
    pub fn undo(&mut self, lateness: Interval) {
        self.cover(lateness.max(self.0 * 2).max(INITIAL));
    }
}
