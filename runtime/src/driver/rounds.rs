//! A caller's round: it reads every socket, acts on the timers and sends what is posted.

use std::sync::atomic::Ordering::Relaxed;

use rxe_core::Instant;
use urxe_net::Receiver;

use super::{Arrivals, Engine};
use crate::adapter::Poller;
use crate::os::sync::MutexGuard;
use crate::policy::Round;

pub(super) struct Outcome {
    pub ended_at: Instant,
    pub has_received: bool,
}

impl Engine {
    /// Does one round. Without a `poller`, it serves every lane.
    #[inline]
    pub(super) fn round(&self, round: Round, poller: Option<Poller>) -> Outcome {
        let receiver =
            || if round.takes_locks { Some(self.receiver.lock()) } else { self.receiver.try_lock() };
        let mut has_received = false;
        let mut now = loop {
            let mut arrivals = Arrivals::new(self, poller);
            let has_more = receiver().is_some_and(|mut receiver| {
                let sink = &mut arrivals;
                has_received |=
                    0 < if round.is_sweep { receiver.poll(sink) } else { receiver.poll_active(sink) };
                receiver.has_more()
            });
            let now = arrivals.finish();
            if !has_more || now >= round.read_until {
                break now;
            }
        };
        self.catch_up(now, receiver);
        let is_due = self.adapter.deadline() <= now;
        match poller {
            Some(poller) if self.adapter.progress_for(poller, now) => self.written_at.store(now, Relaxed),
            Some(_) => {}
            None => self.adapter.progress(now),
        }
        if round.takes_locks {
            self.adapter.run_all(now);
        }
        if is_due || has_received || round.takes_locks {
            now = self.now();
            self.wake_if_due();
        }
        let role = self.callers.own_role();
        if let Some(role) = self.callers.with_own(|caller| caller.end_round(has_received, role, now)) {
            self.renew_lease(role, now);
        }
        Outcome { ended_at: now, has_received }
    }

    /// If a timer is due, first reads every packet that had arrived by `now`, since its answer may be among
    /// them.
    #[inline]
    pub(super) fn catch_up<'a>(
        &self,
        now: Instant,
        receiver: impl FnOnce() -> Option<MutexGuard<'a, Receiver>>,
    ) {
        if self.adapter.needs_catch_up(now)
            && let Some(receiver) = receiver()
        {
            self.drain(receiver);
            self.adapter.caught_up(now);
            self.wake_if_due();
        }
    }

    pub(super) fn drain(&self, mut receiver: MutexGuard<'_, Receiver>) {
        let mut arrivals = Arrivals::new(self, None);
        receiver.drain(&mut arrivals);
        drop(receiver);
        arrivals.finish();
    }

    /// Returns true if work is due while another thread holds a lane's lock. That thread may be waiting for
    /// this one's CPU.
    pub(super) fn is_held_up(&self, now: Instant) -> bool {
        self.adapter.deadline() <= now && self.adapter.is_busy()
    }
}
