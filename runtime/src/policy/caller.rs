//! What one thread of the program has lately done on one device, and what its next call does in turn.

use rxe_core::{Instant, Interval};

use super::unread::Unread;
use super::{Holder, Linger, Renewal, Role, Spin, ThreadId};

/// A poll does a round if its thread's last one is this old, whatever it has found.
const LONGEST_WITHOUT_ROUND: Interval = Interval::from_micros(200);
/// A thread that sleeps on events and leaves the rounds to the background thread would only get in its way. It does
/// one this rarely, in case that thread gets no CPU.
const LONGEST_WITHOUT_ROUND_IF_SERVED: Interval = Interval::from_micros(1900);
/// Between such *sweeps* of all sockets, a spinning thread reads only the one that last had traffic. Not asking
/// the kernel first takes 17% off UCX's latency.
const SWEEP_INTERVAL: Interval = Interval::from_micros(10);
/// A thread is steady while each of its polls begins within this time of the end of its last call.
const STEADY_GAP: Interval = Interval::from_micros(100);
/// This many steady polls in a row claim the lease.
const POLLS_TO_CLAIM: u32 = 32;
/// So do this many waits in a row that each begin within [`LONGEST_WAIT`] of the last wait or event.
const WAITS_TO_CLAIM: u32 = 3;
/// How long a wait serves the sockets before it leaves that to the background thread.
const LONGEST_WAIT: Interval = Interval::from_micros(2000);
/// Between two waits a program drains its CQs, arms them and drains them again. More empty polls in a row than
/// this are no longer that.
const DRAINING_POLLS: u32 = 8;
/// A round reads on for this many times as long as its thread was away, up to [`LONGEST_WITHOUT_ROUND`]. A thread that
/// works between its polls would otherwise fall behind a bulk sender.
const READING_PER_GAP: u32 = 4;
/// After polls have brought nothing for this long, one takes the locks instead of trying them. A thread that holds
/// one may have lost its CPU to this very poller, which at a real-time priority would never give it back.
const LONGEST_LOCK_OUT: Interval = Interval::from_micros(2000);

#[derive(Clone, Copy)]
enum Activity {
    /// `steady` counts the steady polls in a row.
    Polling { steady: u32 },
    /// The thread has armed a CQ, waited or read an event, and has not begun to spin since.
    Events { empty_polls: u32, has_read_event: bool },
}

/// A round that a poll is to do.
#[derive(Clone, Copy, Debug)]
pub struct Round {
    /// Until when it reads one batch after another, if more are waiting.
    pub read_until: Instant,
    pub is_sweep: bool,
    pub takes_locks: bool,
}

/// When the requests of a post leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    Now,
    /// With the next round, if they are small and follow others that are still in flight.
    Gathered,
    /// With the next round.
    Held,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitKind {
    Channel,
    EventLoop,
}

/// What a wait does after a round that has not ended it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitStep {
    Spin,
    YieldAndSpin,
    /// Until a packet, an event or this time.
    Sleep(Instant),
    /// Release the lease, and sleep as the bare call would.
    Stop,
}

#[derive(Clone, Copy)]
pub struct Caller {
    activity: Activity,
    /// When its last poll, round or sending post ended, and whether its latest poll was steady.
    left_at: Instant,
    is_steady: bool,
    swept_at: Instant,
    /// When it last found a completion or a packet, or took the locks.
    progress_at: Instant,
    renew_at: Instant,
    /// When it last began a wait or read an event, and how many quick waits it has made in a row.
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

    /// The thread has looked at a CQ or a non-blocking channel. Returns the round that it is to do, if any.
    /// `role` is the one in which it holds the lease.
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

    /// The round that a wait does next.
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

    /// A round of this thread's has ended. Returns the role in which it is to ask for the lease, if it is time to.
    /// `role` is the one in which it holds the lease now.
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

    /// The thread has given the lease up, and may ask for it again at any time.
    pub fn note_release(&mut self) {
        self.renew_at = Instant::default();
    }

    /// A post has sent packets until `now`.
    #[inline]
    pub fn note_sent(&mut self, started_at: Instant, now: Instant) {
        // The time in the call is no absence, and the time before it stays one.
        self.left_at = self.left_at + now.since(started_at);
    }

    pub fn is_polling(&self) -> bool {
        matches!(self.activity, Activity::Polling { .. })
    }

    /// The thread is arming a CQ, and so about to sleep. Returns whether it is to release the lease.
    pub fn arm(&mut self, role: Option<Role>) -> bool {
        let has_read_event = matches!(self.activity, Activity::Events { has_read_event: true, .. });
        self.activity = Activity::Events { empty_polls: 0, has_read_event };
        role != Some(Role::Waiter)
    }

    /// The thread has read a completion event, and the device has `unread` more.
    pub fn read_event(&mut self, unread: usize, now: Instant) {
        self.activity = Activity::Events { empty_polls: 0, has_read_event: true };
        // One wait may bring so many events that they take long to work through.
        self.waited_at = now;
        self.unread.note(unread, now);
    }

    /// Returns when the requests that `thread` is posting leave. `unread` counts the device's completion events, and
    /// `is_served` is whether the background thread is awake or standing by.
    #[inline]
    pub fn post(
        &mut self,
        thread: ThreadId,
        holder: Option<Holder>,
        unread: usize,
        is_served: bool,
    ) -> Departure {
        // A program may look for completions before each post, and is not spinning then.
        if let Activity::Events { empty_polls, .. } = &mut self.activity {
            *empty_polls = 0;
        }
        let has_more_events = matches!(self.activity, Activity::Events { has_read_event: true, .. })
            && self.unread.has_any(unread);
        match (holder, self.activity) {
            (Some(Holder { role: Role::Poller, .. }), _)
            | (_, Activity::Polling { steady: POLLS_TO_CLAIM.. }) => Departure::Gathered,
            // The holder may be asleep.
            (Some(holder), _) if holder.thread != thread => Departure::Now,
            // The replies to one wait's events then share a GSO send. Valkey with 50 clients gains over 20% by it.
            (Some(_), Activity::Events { .. }) if self.wait_kind == WaitKind::EventLoop => Departure::Held,
            _ if has_more_events => Departure::Held,
            (Some(_), _) => Departure::Gathered,
            (None, _) if is_served => Departure::Gathered,
            (None, _) => Departure::Now,
        }
    }

    /// The thread is about to sleep until an event. Returns whether it is to ask for the lease.
    pub fn begin_wait(&mut self, kind: WaitKind, now: Instant) -> bool {
        let is_quick = now.since(std::mem::replace(&mut self.waited_at, now)) < LONGEST_WAIT;
        self.quick_waits = if is_quick { self.quick_waits.saturating_add(1) } else { 1 };
        self.activity = Activity::Events { empty_polls: 0, has_read_event: false };
        (self.wait_kind, self.is_steady) = (kind, true);
        self.spin.resume(now);
        self.quick_waits >= WAITS_TO_CLAIM && now >= self.renew_at
    }

    /// What a wait does after a round. `deadline` is the protocol's. `is_held_up` is whether work is due that
    /// another thread is in the way of, perhaps for want of this CPU.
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

    /// A round within a wait has ended.
    pub fn note_look(&mut self, has_received: bool, now: Instant) {
        self.spin.note(now, has_received);
    }
}
