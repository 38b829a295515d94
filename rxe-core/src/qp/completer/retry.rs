//! When a QP gives up on its peer. There are two grounds, each for `retry_cnt` + 1 timeouts:
//! packets of its own have left and gone unanswered, or the peer process has answered nothing at all.
//! The time that it waits for the window of a peer which does answer counts for neither. Nor does the time in which a
//! peer on this host is stopped, since a card would answer for it.

use crate::qp::{Cx, QpContext};
use crate::{Instant, Interval};

/// InfiniBand's transport timer.
#[derive(Clone, Copy, Default)]
enum Timer {
    #[default]
    Stopped,
    Running {
        until: Instant,
    },
    /// The packet is to be sent again, and waits for the window.
    Paused {
        left: Interval,
    },
}

pub(super) enum Expiry {
    None,
    Retry,
    GiveUp,
}

/// It starts afresh whenever the QP makes progress.
#[derive(Default)]
pub(super) struct Retries {
    timer: Timer,
    used: u8,
    /// When to look for how long the peer has been silent.
    silence_check: Option<Instant>,
}

impl Retries {
    #[inline]
    pub fn sent(&mut self, now: Instant, qp: &QpContext) {
        match self.timer {
            Timer::Stopped => self.timer = Timer::Running { until: now + qp.timeout() },
            Timer::Paused { left } => self.timer = Timer::Running { until: now + left },
            Timer::Running { .. } => {}
        }
    }

    /// The peer has answered without progress. The time so far stays counted, so that a packet
    /// which never arrives ends in an error however many NAKs come.
    pub fn pause(&mut self, now: Instant) {
        if let Timer::Running { until } = self.timer {
            self.timer = Timer::Paused { left: until.since(now) };
        }
    }

    /// The QP has something to send.
    #[inline]
    pub fn wait_for_turn(&mut self, now: Instant, qp: &QpContext) {
        self.silence_check.get_or_insert_with(|| now + all_timeouts(qp));
    }

    #[inline]
    pub fn deadline(&self) -> Instant {
        let timeout = if let Timer::Running { until } = self.timer { until } else { Instant::NEVER };
        timeout.min(self.silence_check.unwrap_or(Instant::NEVER))
    }

    pub fn expire(&mut self, now: Instant, qp: &QpContext, cx: &Cx<'_>) -> Expiry {
        let is_stopped =
            || cx.out.is_stopped.as_ref().is_some_and(|is| is(qp.route.destination, qp.attr.dest_qpn));
        if self.deadline() <= now && is_stopped() {
            self.used = 0;
            self.silence_check = self.silence_check.map(|_| now + all_timeouts(qp));
            let is_due = matches!(self.timer, Timer::Running { until } if until <= now);
            if is_due {
                self.timer = Timer::Stopped;
            }
            return if is_due { Expiry::Retry } else { Expiry::None };
        }
        if let Some(check) = self.silence_check.as_mut().filter(|check| **check <= now) {
            match all_timeouts(qp) - cx.path.silent_for(now) {
                Interval::ZERO => return Expiry::GiveUp,
                left => *check = now + left.max(qp.timeout() / 8),
            }
        }
        if !matches!(self.timer, Timer::Running { until } if until <= now) {
            return Expiry::None;
        }
        (self.timer, self.used) = (Timer::Stopped, self.used + 1);
        if self.used > qp.attr.retry_count { Expiry::GiveUp } else { Expiry::Retry }
    }
}

#[inline]
fn all_timeouts(qp: &QpContext) -> Interval {
    qp.timeout() * (u32::from(qp.attr.retry_count) + 1)
}
