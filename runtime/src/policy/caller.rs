//! Tracks one program thread's recent calls on one device, and decides how much work its next call does.

use rxe_core::{Instant, Interval};

use super::unread::Unread;
use super::{Holder, Linger, Renewal, Role, Spin, ThreadId};

/// A poll does a round if its thread has not read all sockets for this long, even if it found completions.
const LONGEST_WITHOUT_ROUND: Interval = Interval::from_micros(200);
/// The same limit for a thread that sleeps on events and leaves rounds to the background thread. Its rounds
/// would only compete with that thread, so they are a rare fallback in case that thread gets no CPU.
const LONGEST_WITHOUT_ROUND_IF_SERVED: Interval = Interval::from_micros(1900);
/// How often a spinning thread *sweeps*, which is to check all sockets. In between it reads only the socket
/// that last had traffic, without asking the kernel which are ready. That takes 17% off UCX's latency.
const SWEEP_INTERVAL: Interval = Interval::from_micros(10);
/// A thread is steady while each of its polls begins within this time of the end of its last call.
const STEADY_GAP: Interval = Interval::from_micros(100);
/// This many steady polls in a row claim the lease.
const POLLS_TO_CLAIM: u32 = 32;
/// This many consecutive waits also claim the lease, if each begins within [`LONGEST_WAIT`] of the last wait
/// or event.
const WAITS_TO_CLAIM: u32 = 3;
/// How long a wait serves the sockets before it leaves that to the background thread.
const LONGEST_WAIT: Interval = Interval::from_micros(2000);
/// Between two waits a program drains its CQs, arms them and drains them again. After more consecutive empty
/// polls than this, it is taken to be spinning instead.
const DRAINING_POLLS: u32 = 8;
/// A round keeps reading for up to this multiple of the time since the thread's last call, and at most
/// [`LONGEST_WITHOUT_ROUND`]. A thread that works between its polls would otherwise fall behind a bulk
/// sender.
const READING_PER_GAP: u32 = 4;
/// After polls have found nothing for this long, one of them blocks on the locks instead of trying them. The
/// holder may have been preempted by this very poller, which at a real-time priority would never let it run.
const LONGEST_LOCK_OUT: Interval = Interval::from_micros(2000);

#[derive(Clone, Copy)]
enum Activity {
    /// `steady` counts the steady polls in a row.
    Polling { steady: u32 },
    /// The thread has armed a CQ, waited or read an event, and has not begun to spin since.
    Events { empty_polls: u32, has_read_event: bool },
}

/// The parameters of a round that a poll or a wait is to do.
#[derive(Clone, Copy, Debug)]
pub struct Round {
    /// While more packets are waiting, the round keeps reading until this time.
    pub read_until: Instant,
    pub is_sweep: bool,
    pub takes_locks: bool,
}

/// When the requests of a post are sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    Now,
    /// With the next round if they are small and follow others that are still in flight, and otherwise now.
    Gathered,
    /// With the next round.
    Held,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitKind {
    Channel,
    EventLoop,
}

/// A wait's next step, after a round that did not produce its event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitStep {
    Spin,
    YieldAndSpin,
    /// Sleep until a packet or an event arrives, or until this time.
    Sleep(Instant),
    /// Release the lease, and sleep as the plain system call would.
    Stop,
}

#[derive(Clone, Copy)]
pub struct Caller {
    activity: Activity,
    /// When the thread's last poll or round ended, moved later by the time that it has since spent sending.
    left_at: Instant,
    is_steady: bool,
    swept_at: Instant,
    /// When the thread last found a completion or a packet, or blocked on the locks.
    progress_at: Instant,
    renew_at: Instant,
    /// When the thread last began a wait or read an event.
    waited_at: Instant,
    quick_waits: u32,
    wait_kind: WaitKind,
    spin: Spin,
    unread: Unread,
    pub linger: Linger,
}

impl Caller {
    pub const NEW: Self = Self {
        activity: Activity::Polling { steady: 0 },
        left_at: Instant::from_nanos(0),
        is_steady: false,
        swept_at: Instant::from_nanos(0),
        progress_at: Instant::from_nanos(0),
        renew_at: Instant::from_nanos(0),
        waited_at: Instant::from_nanos(0),
        quick_waits: 0,
        wait_kind: WaitKind::Channel,
        spin: Spin::NEW,
        unread: Unread::NEW,
        linger: Linger::NEW,
    };

    /// Records a poll of a CQ or a non-blocking channel, and returns the round to do, if any. `role` is the
    /// role in which the thread holds the lease, if it does.
    #[inline]
    pub fn poll(&mut self, has_found: bool, role: Option<Role>, now: Instant) -> Option<Round> {
        let gap = now.since(std::mem::replace(&mut self.left_at, now));
        self.is_steady = gap <= STEADY_GAP;
        self.activity = match self.activity {
            Activity::Polling { steady } if self.is_steady => {
                Activity::Polling { steady: steady.saturating_add(1) }
            }
            Activity::Events { has_read_event, .. } if has_found => {
                Activity::Events { empty_polls: 0, has_read_event }
            }
            Activity::Events { empty_polls: empty_polls @ ..DRAINING_POLLS, has_read_event } => {
                Activity::Events { empty_polls: empty_polls + 1, has_read_event }
            }
            _ => Activity::Polling { steady: 0 },
        };
        let is_spinning = !has_found && matches!(self.activity, Activity::Polling { .. });
        let takes_locks = is_spinning && self.is_steady && now.since(self.progress_at) >= LONGEST_LOCK_OUT;
        if !is_spinning || takes_locks {
            self.progress_at = now;
        }
        let read_until = now + (gap.min(LONGEST_WITHOUT_ROUND) * READING_PER_GAP).min(LONGEST_WITHOUT_ROUND);
        let is_served = role.is_none() && !self.is_polling();
        let longest = if is_served { LONGEST_WITHOUT_ROUND_IF_SERVED } else { LONGEST_WITHOUT_ROUND };
        let is_due = is_spinning || now.since(self.swept_at) >= longest;
        is_due.then(|| Round { read_until, is_sweep: self.begin_sweep(now), takes_locks })
    }

    /// Returns whether an empty poll that does no round is still to send the held posts. It is once the thread has no
    /// event left to read, since the background thread may be waiting for this very CPU.
    #[inline]
    pub fn sends_held(&self, holder: Option<Holder>, unread: usize) -> bool {
        holder.is_none() && !self.unread.has_any(unread)
    }

    /// Returns the parameters of a wait's next round.
    #[inline]
    pub fn round_in_wait(&mut self, now: Instant) -> Round {
        Round { read_until: now, is_sweep: self.begin_sweep(now), takes_locks: false }
    }

    #[inline]
    fn begin_sweep(&mut self, now: Instant) -> bool {
        let is_due = now.since(self.swept_at) >= SWEEP_INTERVAL;
        if is_due {
            self.swept_at = now;
        }
        is_due
    }

    /// Records the end of a round. Returns the role in which the thread should ask for the lease, if it is
    /// time to. `role` is the role in which it holds the lease now.
    #[inline]
    pub fn end_round(&mut self, has_received: bool, role: Option<Role>, now: Instant) -> Option<Role> {
        self.left_at = now;
        if has_received {
            self.progress_at = now;
        }
        match self.activity {
            _ if now < self.renew_at => None,
            Activity::Polling { steady: POLLS_TO_CLAIM.. } => Some(Role::Poller),
            _ => role.filter(|&role| role == Role::Waiter && self.is_steady),
        }
    }

    pub fn note_renewal(&mut self, renewal: Renewal) {
        self.renew_at = renewal.next_at;
    }

    /// Records that the thread has released the lease, and so may ask for it again at any time.
    pub fn note_release(&mut self) {
        self.renew_at = Instant::default();
    }

    /// Records that a post spent the time from `started_at` to `now` sending.
    #[inline]
    pub fn note_sent(&mut self, started_at: Instant, now: Instant) {
        // Time spent inside the post does not count towards the gap between polls, but the time before it
        // does.
        self.left_at = self.left_at + now.since(started_at);
    }

    pub fn is_polling(&self) -> bool {
        matches!(self.activity, Activity::Polling { .. })
    }

    /// Records that the thread is arming a CQ, and so is about to sleep. Returns true if it should release
    /// the lease.
    pub fn arm(&mut self, role: Option<Role>) -> bool {
        let has_read_event = matches!(self.activity, Activity::Events { has_read_event: true, .. });
        self.activity = Activity::Events { empty_polls: 0, has_read_event };
        role != Some(Role::Waiter)
    }

    /// Records that the thread has read a completion event, and that the device has `unread` more.
    pub fn read_event(&mut self, unread: usize, now: Instant) {
        self.activity = Activity::Events { empty_polls: 0, has_read_event: true };
        // Restart the clock, since one wait may return so many events that handling them takes long.
        self.waited_at = now;
        self.unread.note(unread, now);
    }

    /// Decides when the requests that `thread` is posting are sent. `unread` counts the device's unread
    /// completion events, and `is_served` is true if the background thread is awake or standing by.
    #[inline]
    pub fn post(
        &mut self,
        thread: ThreadId,
        holder: Option<Holder>,
        unread: usize,
        is_served: bool,
    ) -> Departure {
        // A program may poll before each post, and that does not mean that it is spinning.
        if let Activity::Events { empty_polls, .. } = &mut self.activity {
            *empty_polls = 0;
        }
        let has_more_events = matches!(self.activity, Activity::Events { has_read_event: true, .. })
            && self.unread.has_any(unread);
        match (holder, self.activity) {
            (Some(Holder { role: Role::Poller, .. }), _)
            | (_, Activity::Polling { steady: POLLS_TO_CLAIM.. }) => Departure::Gathered,
            // Another thread holds the lease as a waiter, and may be asleep.
            (Some(holder), _) if holder.thread != thread => Departure::Now,
            // The replies to one wait's events then share a GSO send, which gains over 20% for Valkey with 50
            // clients.
            (Some(_), Activity::Events { .. }) if self.wait_kind == WaitKind::EventLoop => Departure::Held,
            _ if has_more_events => Departure::Held,
            (Some(_), _) => Departure::Gathered,
            (None, _) if is_served => Departure::Gathered,
            (None, _) => Departure::Now,
        }
    }

    /// Records that the thread is about to sleep until an event. Returns true if it should ask for the lease.
    pub fn begin_wait(&mut self, kind: WaitKind, now: Instant) -> bool {
        let is_quick = now.since(std::mem::replace(&mut self.waited_at, now)) < LONGEST_WAIT;
        self.quick_waits = if is_quick { self.quick_waits.saturating_add(1) } else { 1 };
        self.activity = Activity::Events { empty_polls: 0, has_read_event: false };
        (self.wait_kind, self.is_steady) = (kind, true);
        self.spin.resume(now);
        self.quick_waits >= WAITS_TO_CLAIM && now >= self.renew_at
    }

    /// Decides a wait's next step after a round. `deadline` is the protocol's. `is_held_up` is true if due
    /// work is blocked by another thread, which may need this CPU.
    pub fn next_in_wait(
        &self,
        role: Option<Role>,
        deadline: Instant,
        is_held_up: bool,
        now: Instant,
    ) -> WaitStep {
        let end = self.waited_at + LONGEST_WAIT;
        let wake_at = end.min(self.renew_at).min(deadline);
        if now >= end || role != Some(Role::Waiter) {
            WaitStep::Stop
        } else if self.spin.should_yield() || is_held_up {
            WaitStep::YieldAndSpin
        } else if self.spin.is_on() || wake_at <= now {
            WaitStep::Spin
        } else {
            WaitStep::Sleep(wake_at)
        }
    }

    /// Records the outcome of a round within a wait.
    pub fn note_look(&mut self, has_received: bool, now: Instant) {
        self.spin.note(now, has_received);
    }
}
