//! Decides when a completion event is due.

/// Which entries an armed queue wakes for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arm {
    /// Solicited and failed completions.
    Solicited,
    /// Every completion.
    Any,
}

/// Tells the caller whether to raise a completion event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[must_use]
pub enum Wake {
    No,
    /// Moderation holds the event back: call `expire` once the period has passed.
    Soon,
    /// Raise the event.
    Now,
}

#[derive(Default)]
pub(crate) struct Notification {
    armed: Option<Arm>,
    /// Matching entries since the queue was armed.
    matched: u32,
    moderation: u32,
}

impl Notification {
    pub(crate) fn arm(&mut self, arm: Arm) {
        // Arming for solicited completions does not narrow an earlier request for all of them.
        self.armed = self.armed.max(Some(arm));
    }

    pub(crate) fn is_armed(&self) -> bool {
        self.armed.is_some()
    }

    pub(crate) fn moderate(&mut self, count: u32) {
        self.moderation = count;
    }

    pub(crate) fn note(&mut self, solicited: bool, urgent: bool) -> Wake {
        match self.armed {
            Some(Arm::Any) => {}
            Some(Arm::Solicited) if solicited => {}
            _ => return Wake::No,
        }
        self.matched += 1;
        match self.matched {
            matched if urgent || matched >= self.moderation => self.expire(),
            1 => Wake::Soon,
            _ => Wake::No,
        }
    }

    pub(crate) fn expire(&mut self) -> Wake {
        if self.matched == 0 {
            return Wake::No;
        }
        self.disarm();
        Wake::Now
    }

    pub(crate) fn disarm(&mut self) {
        (self.armed, self.matched) = (None, 0);
    }
}
