//! Decides when a QP gives up on its peer.
//!
//! A QP fails after `retry_cnt` + 1 timeouts in which either its own packets went unanswered, or the peer
//! process answered nothing at all. Time spent waiting for the window of a responsive peer does not count.
//! Nor does time in which a peer on this host is stopped, since a card would keep answering for it.

use crate::qp::{Cx, QpContext};
use crate::{Instant, Interval};

/// InfiniBand's transport timer.
#[derive(Clone, Copy, Default)]
enum TransportTimer {
    #[default]
    Stopped,
    Running {
        until: Instant,
    },
    /// The packet is waiting for the window in order to be resent.
    Paused {
        left: Interval,
    },
}

pub(super) enum Expiry {
    None,
    Retry,
    GiveUp,
}

/// The retry timer and count, which are reset whenever the QP makes progress.
#[derive(Default)]
pub(super) struct Retries {
    timer: TransportTimer,
    used: u8,
    /// When to check next how long the peer has been silent.
    silence_check: Option<Instant>,
}

impl Retries {
    #[inline]
    pub fn sent(&mut self, now: Instant, qp: &QpContext) {
        match self.timer {
            TransportTimer::Stopped => self.timer = TransportTimer::Running { until: now + qp.timeout() },
            TransportTimer::Paused { left } => self.timer = TransportTimer::Running { until: now + left },
            TransportTimer::Running { .. } => {}
        }
    }

    /// Pauses the timer after an answer that made no progress. The elapsed time still counts, so that a
    /// packet which never arrives ends in an error however many NAKs come.
    pub fn pause(&mut self, now: Instant) {
        if let TransportTimer::Running { until } = self.timer {
            self.timer = TransportTimer::Paused { left: until.since(now) };
        }
    }

    /// Starts watching for the peer's silence, because the QP has something to send.
    #[inline]
    pub fn wait_for_turn(&mut self, now: Instant, qp: &QpContext) {
        self.silence_check.get_or_insert_with(|| now + all_timeouts(qp));
    }

    #[inline]
    pub fn deadline(&self) -> Instant {
        let timeout = if let TransportTimer::Running { until } = self.timer { until } else { Instant::NEVER };
        timeout.min(self.silence_check.unwrap_or(Instant::NEVER))
    }

    pub fn expire(&mut self, now: Instant, qp: &QpContext, cx: &Cx<'_>) -> Expiry {
        let is_stopped =
            || cx.out.is_stopped.as_ref().is_some_and(|is| is(qp.route.destination, qp.attr.dest_qpn));
        if self.deadline() <= now && is_stopped() {
            self.used = 0;
            self.silence_check = self.silence_check.map(|_| now + all_timeouts(qp));
            let is_due = matches!(self.timer, TransportTimer::Running { until } if until <= now);
            if is_due {
                self.timer = TransportTimer::Stopped;
            }
            return if is_due { Expiry::Retry } else { Expiry::None };
        }
        if let Some(check) = self.silence_check.as_mut().filter(|check| **check <= now) {
            match all_timeouts(qp) - cx.path.silent_for(now) {
                Interval::ZERO => return Expiry::GiveUp,
                left => *check = now + left.max(qp.timeout() / 8),
            }
        }
        if !matches!(self.timer, TransportTimer::Running { until } if until <= now) {
            return Expiry::None;
        }
        (self.timer, self.used) = (TransportTimer::Stopped, self.used + 1);
        if self.used > qp.attr.retry_count { Expiry::GiveUp } else { Expiry::Retry }
    }
}

#[inline]
fn all_timeouts(qp: &QpContext) -> Interval {
    qp.timeout() * (u32::from(qp.attr.retry_count) + 1)
}
