//! Schedules the faults that affect a whole port: cuts, events and removals.

use super::Faults;
use super::spec::{Incident, Trigger};
use crate::{EventKind, Instant};

/// A port-wide fault that the device must now show to its program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultAction {
    LinkDown,
    LinkUp,
    /// Some peers have become unreachable. The port's state does not change.
    Partition,
    Event(EventKind),
    Removal,
    /// A removed device is back.
    Plugging,
}

#[derive(Default)]
pub(super) struct Schedule {
    timed: Vec<(Instant, Incident)>,
    /// Faults that are triggered by a packet count, each with the number of packets still to pass.
    counted: Vec<(u64, Incident)>,
    /// The end of the latest cut.
    cut_until: Instant,
    /// True while the device has been told that the link is down.
    shown_down: bool,
    /// True if cuts affect only the peers named by `peer=`.
    is_partial: bool,
    is_removed: bool,
}

impl Schedule {
    /// Replaces the schedule, and ends any cut. A removed device stays removed.
    pub fn plan(&mut self, faults: &Faults, now: Instant) {
        let (shown_down, is_removed) = (self.shown_down, self.is_removed);
        *self = Self { shown_down, is_removed, is_partial: !faults.is_for_all_peers(), ..Self::default() };
        for &(trigger, incident) in &faults.incidents {
            match trigger {
                Trigger::After(time) => self.timed.push((now + time, incident)),
                Trigger::Packets(count) => self.counted.push((count, incident)),
            }
        }
    }

    pub fn counts_packets(&self) -> bool {
        !self.counted.is_empty()
    }

    pub fn count_packet(&mut self, now: Instant) {
        self.counted.iter_mut().for_each(|(left, _)| *left -= 1);
        let due = self.counted.extract_if(.., |(left, _)| *left == 0);
        self.timed.extend(due.map(|(_, incident)| (now, incident)));
    }

    /// Returns true during a cut. A cut applies from its scheduled time, even before [`Self::next`] reports
    /// it.
    pub fn is_cut(&self, now: Instant) -> bool {
        let covers =
            |&(at, incident): &_| matches!(incident, Incident::Cut(length) if at <= now && now < at + length);
        now < self.cut_until || self.timed.iter().any(covers)
    }

    /// Returns true while the device is removed. Like a cut, a removal applies from its scheduled time.
    pub fn is_removed(&self, now: Instant) -> bool {
        let is_due =
            |&&(at, incident): &&_| matches!(incident, Incident::Removal | Incident::Plugging) && at <= now;
        let latest = self.timed.iter().filter(is_due).max_by_key(|&&(at, _)| at);
        latest.map_or(self.is_removed, |&(_, incident)| incident == Incident::Removal)
    }

    pub fn deadline(&self) -> Instant {
        let repair = self.shown_down.then_some(self.cut_until);
        self.timed.iter().map(|&(at, _)| at).chain(repair).min().unwrap_or(Instant::NEVER)
    }

    pub fn next(&mut self, now: Instant) -> Option<FaultAction> {
        loop {
            let due = Some(self.deadline()).filter(|&due| due <= now)?;
            let Some(index) = self.timed.iter().position(|&(at, _)| at == due) else {
                self.shown_down = false;
                return Some(FaultAction::LinkUp);
            };
            match self.timed.remove(index).1 {
                Incident::Plugging if self.is_removed => {
                    self.is_removed = false;
                    return Some(FaultAction::Plugging);
                }
                Incident::Plugging => continue,
                _ if self.is_removed => continue,
                Incident::Event(kind) => return Some(FaultAction::Event(kind)),
                Incident::Cut(length) => self.cut_until = self.cut_until.max(due + length),
                Incident::Removal => {
                    (self.is_removed, self.shown_down, self.cut_until) = (true, false, Instant::default());
                    return Some(FaultAction::Removal);
                }
            }
            if self.is_partial {
                return Some(FaultAction::Partition);
            }
            if !std::mem::replace(&mut self.shown_down, true) {
                return Some(FaultAction::LinkDown);
            }
        }
    }
}
