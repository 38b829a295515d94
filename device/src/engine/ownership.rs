//! Who serves the sockets: the background thread, or the program's own threads in their calls.
//!
//! The background thread's io_uring takes datagrams while it sleeps, with no lock held. So callers may
//! read only once it has granted that, or packets could overtake each other.

use std::sync::atomic::Ordering::SeqCst;

// `tests/loom.rs` includes this file, and puts loom's types in their place.
use super::{AtomicU8, Mutex, MutexGuard};

/// How callers come to the sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// They poll CQs.
    Poller,
    /// One of them blocks on a completion channel, again and again.
    Waiter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Background,
    /// Still the background thread, which has been woken to grant a claim.
    Claimed(Role),
    Callers(Role),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    /// A caller expects to come back often.
    Claim(Role),
    /// The thread that last waited for an event arms a CQ.
    ArmByWaiter,
    /// A caller is about to sleep, or to stay away.
    Release,
    /// The background thread is between two sleeps.
    Grant,
    /// The background thread finds that the callers' lease has run out.
    Expire,
}

/// Gives the next owner, and whether the background thread must be woken to act on it.
pub fn step(owner: Owner, input: Input) -> (Owner, bool) {
    use {Input::*, Owner::*, Role::*};
    match (owner, input) {
        (Background, Claim(role)) => (Claimed(role), true),
        (Claimed(Poller), Claim(role)) => (Claimed(role), false),
        (Claimed(role), Grant) | (Callers(Poller), Claim(role)) => (Callers(role), false),
        (Claimed(Poller), ArmByWaiter) | (Claimed(_), Release) => (Background, false),
        (Callers(Poller), ArmByWaiter) | (Callers(_), Release) => (Background, true),
        (Callers(_), Expire) => (Background, false),
        _ => (owner, false),
    }
}

const OWNERS: [Owner; 5] = [
    Owner::Background,
    Owner::Claimed(Role::Poller),
    Owner::Claimed(Role::Waiter),
    Owner::Callers(Role::Poller),
    Owner::Callers(Role::Waiter),
];

impl Owner {
    #[inline]
    pub fn is_callers(self) -> bool {
        matches!(self, Self::Callers(_))
    }
}

/// What the background thread is to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    Serve,
    /// It has just granted a claim.
    HandOver,
    StandBy,
}

/// The sockets' receiver `R`, and its owner.
pub struct Ownership<R> {
    /// A place in [`OWNERS`].
    owner: AtomicU8,
    receiver: crossbeam_utils::CachePadded<Mutex<R>>,
}

impl<R> Ownership<R> {
    pub fn new(receiver: R) -> Self {
        Self { owner: AtomicU8::new(0), receiver: Mutex::new(receiver).into() }
    }

    #[inline]
    pub fn owner(&self) -> Owner {
        OWNERS[usize::from(self.owner.load(SeqCst))]
    }

    /// Gives whether the background thread must be woken.
    #[inline]
    pub fn apply(&self, input: Input) -> bool {
        step(self.advance(input), input).1
    }

    /// Gives the owner before the step. One that changes nothing writes nothing.
    #[inline]
    fn advance(&self, input: Input) -> Owner {
        let (Ok(before) | Err(before)) = self.owner.fetch_update(SeqCst, SeqCst, |place| {
            let (next, _) = step(OWNERS[usize::from(place)], input);
            (0..).zip(OWNERS).find(|&(other, owner)| owner == next && other != place).map(|(other, _)| other)
        });
        OWNERS[usize::from(before)]
    }

    /// The receiver, if it is the callers' and no other has it.
    #[inline]
    pub fn try_read(&self) -> Option<MutexGuard<'_, R>> {
        self.receiver.try_lock().filter(|_| self.owner().is_callers())
    }

    /// The receiver, for the background thread, which may read at any time.
    pub fn read(&self) -> MutexGuard<'_, R> {
        self.receiver.lock()
    }

    /// For the background thread, between sleeps. After [`Duty::Serve`], no caller reads until its next call.
    pub fn next_duty(&self, last: Duty) -> Duty {
        match self.advance(Input::Grant) {
            Owner::Claimed(_) => Duty::HandOver,
            Owner::Callers(_) => Duty::StandBy,
            Owner::Background => {
                if last != Duty::Serve {
                    // A caller may have begun to read before the sockets were taken back.
                    drop(self.read());
                }
                Duty::Serve
            }
        }
    }
}
