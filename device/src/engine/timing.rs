//! The engine's timings.

use rxe_core::Interval;

const fn micros(count: u64) -> Interval {
    Interval::from_micros(count)
}

/// A program that has polled this often and this long since it armed a CQ claims the sockets. Less is
/// the draining that comes before a sleep.
pub const POLLS_TO_CLAIM: u32 = 32;
pub const POLLING_TO_CLAIM: Interval = micros(20);
/// So does a thread that has begun this many waits for an event, each within [`LONGEST_WAIT`] of its
/// last wait or event, while no other thread has waited or armed.
pub const WAITS_TO_CLAIM: u32 = 3;
/// It takes this many once it has let its lease run out.
pub const WAITS_AFTER_EXPIRY: u32 = 32;
/// This many calls of `epoll_wait` after a thread has read an event count as such waits.
pub const EPOLL_WAITS_AFTER_EVENT: u32 = 8;
/// How long a wait serves the sockets, with signals blocked, before it leaves that to the background thread.
pub const LONGEST_WAIT: Interval = micros(2000);
/// How long events that nobody reads can make the program leave its posts to the background thread.
pub const UNREAD_MEMORY: Interval = micros(20_000);

/// Callers that stop calling lose the sockets after as long as they have had them, within these bounds.
/// The upper one is the longest that a packet, a gathered post or a timer can be left waiting.
pub const SHORTEST_LEASE: Interval = micros(200);
pub const LONGEST_LEASE: Interval = micros(2000);
/// How long polls that find completions may go without a look at the sockets.
pub const LONGEST_WITHOUT_ROUND: Interval = micros(200);
/// This many empty polls, within this time of a packet's arrival or after an event, do not look at the sockets.
pub const POLLS_AFTER_ARRIVAL: u32 = 4;
pub const AFTER_ARRIVAL: Interval = micros(10);
/// The protocol's timers wake the background thread no more often than this.
pub const TIMER_SPACING: Interval = micros(250);

/// After a packet that came within this time of the last, a thread spins for the next instead of sleeping.
pub const DENSE_TRAFFIC: Interval = micros(2000);
/// The spin lasts for both of these. The count decides on a slow machine, where a sleep costs more too.
pub const SPIN: Interval = micros(100);
pub const SPIN_LOOKS: u32 = 64;
/// A spin that loses its CPU for this long is sharing it with a thread that does not sleep.
pub const PREEMPTED: Interval = micros(1000);
/// After a spin that was in vain or preempted, there is none for this many times the time lost.
pub const SPIN_BACKOFF: u32 = 16;
pub const LONGEST_SPIN_BACKOFF: Interval = micros(100_000);
/// How many empty looks a spin takes, and a poller, before it offers its CPU to others.
pub const LOOKS_BEFORE_YIELD: u32 = 4;
pub const POLLS_BEFORE_YIELD: u32 = 32;

/// A poll waits for the answer to a post for this many round trips, within these bounds.
pub const LINGER_ROUND_TRIPS: u32 = 8;
pub const SHORTEST_LINGER: Interval = micros(250);
pub const LONGEST_LINGER: Interval = micros(4000);
/// How many polls in a row may do so in vain.
pub const LINGER_MISSES: u8 = 2;

/// The longest that destroying a CQ waits for the background thread to signal its last event.
pub const DOORBELL_WAIT: Interval = micros(100_000);
