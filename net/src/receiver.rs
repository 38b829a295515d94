//! Receiving without blocking, on whichever thread calls.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::datagram::Received;
use crate::port::Port;
use crate::socket::UdpSocket;
use crate::sys::Incoming;
use crate::wall_clock::WallClock;
use crate::{Datagrams, Readiness, Sink};

/// One poll in this many looks at every socket, and so does one in fewer while nothing comes.
const SWEEP_EVERY: u32 = 128;
const IDLE_SWEEP_EVERY: u32 = 32;
/// After a silence the next messages are likely an ACK and a reply. Asking for more than one at a
/// time would only delay them.
const TAKEN_SINGLY: u32 = 2;
/// How many polls look at every socket after traffic has moved from one to another.
const SWEEPS_AFTER_A_MOVE: u32 = 256;
/// Of messages larger than this only a few are taken at a time, so that they stay in the cache.
pub(crate) const LARGE: usize = 8 << 10;
pub(crate) const LARGE_AT_A_TIME: usize = 2;
/// What a datagram takes of a socket's buffer beyond its bytes, at the least.
const LEAST_OVERHEAD: usize = 256;

/// Takes datagrams from a port's sockets. There is one for each port, which keeps them in order.
pub struct Receiver {
    sockets: Readiness,
    incoming: Incoming,
    clock: WallClock,
    /// The socket that last had traffic.
    active: usize,
    /// How many reads in a row have brought something, and how many nothing.
    hits: u32,
    misses: u32,
    had_large: bool,
    polls: u32,
    sweeps_owed: u32,
}

impl Receiver {
    pub(crate) fn new(port: Arc<Port>) -> Receiver {
        Receiver {
            sockets: Readiness::new(port),
            incoming: Incoming::new(),
            clock: WallClock::new(),
            active: 0,
            hits: 0,
            misses: 0,
            had_large: false,
            polls: 0,
            sweeps_owed: 0,
        }
    }

    /// Delivers what waits on the socket that was last active, and now and then on the others.
    /// Returns the number of [`Datagrams`] delivered. Never blocks.
    #[inline]
    pub fn poll(&mut self, sink: &mut impl Sink) -> usize {
        self.polls = self.polls.wrapping_add(1);
        let is_time = self.polls.is_multiple_of(SWEEP_EVERY) || self.misses >= IDLE_SWEEP_EVERY;
        if self.update() || self.sweeps_owed > 0 || is_time {
            (self.sweeps_owed, self.misses) = (self.sweeps_owed.saturating_sub(1), 0);
            return self.sweep(sink);
        }
        self.read(self.active, sink)
    }

    /// As [`poll`](Receiver::poll), but looks at every socket.
    pub fn sweep(&mut self, sink: &mut impl Sink) -> usize {
        self.wait(Duration::ZERO, sink)
    }

    /// Delivers everything that had arrived when it was called.
    pub fn drain(&mut self, sink: &mut impl Sink) {
        self.sockets.wait_for_any(&mut [], Some(Duration::ZERO));
        for index in 0..self.sockets.view.sockets.len() {
            // A socket that others keep filling is never empty, but it cannot have held more than this.
            let (mut left, mut is_ready) = (self.sockets.port.receive_buffer(), self.sockets.is_ready(index));
            while is_ready && left > 0 {
                self.hits = TAKEN_SINGLY;
                self.read(index, sink);
                left = left.saturating_sub(self.incoming.sizes().map(|size| size + LEAST_OVERHEAD).sum());
                is_ready = self.hits > 0;
            }
        }
    }

    /// Sleeps until a socket is ready, then delivers.
    pub(crate) fn wait(&mut self, timeout: Duration, sink: &mut impl Sink) -> usize {
        self.sockets.wait_for_any(&mut [], Some(timeout));
        self.read_each(|own, index| own.is_ready(index), sink)
    }

    /// As [`poll`](Receiver::poll), but reads the sockets that `ready` found readable.
    pub fn read_ready(&mut self, ready: &Readiness, sink: &mut impl Sink) -> usize {
        self.update();
        if !Arc::ptr_eq(&ready.view, &self.sockets.view) {
            return self.sweep(sink);
        }
        self.read_each(|_, index| ready.is_ready(index), sink)
    }

    fn read_each(&mut self, is_ready: impl Fn(&Readiness, usize) -> bool, sink: &mut impl Sink) -> usize {
        let mut delivered = 0;
        for index in 0..self.sockets.view.sockets.len() {
            if is_ready(&self.sockets, index) {
                self.activate(index);
                self.hits = TAKEN_SINGLY;
                delivered += self.read(index, sink);
            }
        }
        delivered
    }

    /// Delivers what the ring took from `socket`, so that the next poll looks there first.
    #[inline]
    pub(crate) fn deliver(
        &mut self,
        socket: &Arc<UdpSocket>,
        received: Received<'_>,
        sink: &mut impl Sink,
    ) -> usize {
        self.update();
        let Some(index) = self.sockets.view.sockets.iter().position(|open| Arc::ptr_eq(open, socket)) else {
            return 0;
        };
        self.activate(index);
        pass_on(&self.sockets, &mut self.clock, socket, received, sink)
    }

    #[inline]
    fn activate(&mut self, index: usize) {
        if std::mem::replace(&mut self.active, index) != index {
            self.sweeps_owed = SWEEPS_AFTER_A_MOVE;
        }
    }

    /// Lets go of sockets that the port has closed, and takes up new ones. Says whether it did.
    #[inline]
    pub(crate) fn update(&mut self) -> bool {
        self.sockets.port.update(&mut self.sockets.view)
    }

    #[inline]
    fn read(&mut self, index: usize, sink: &mut impl Sink) -> usize {
        let limit = match (self.hits, self.had_large) {
            (..TAKEN_SINGLY, _) => 1,
            (_, true) => LARGE_AT_A_TIME,
            (_, false) => Incoming::CAPACITY,
        };
        let socket = self.sockets.view.sockets.get(index);
        let Some((socket, count @ 1..)) =
            socket.map(|socket| (socket, self.incoming.receive(socket.raw(), limit)))
        else {
            (self.hits, self.misses) = (0, self.misses.saturating_add(1));
            return 0;
        };
        let mut delivered = 0;
        (self.hits, self.misses, self.had_large) = (self.hits.saturating_add(1), 0, false);
        for index in 0..count {
            let Some(received) = self.incoming.message(index, &socket.local) else { continue };
            self.had_large |= received.datagrams.bytes.len() > LARGE;
            delivered += pass_on(&self.sockets, &mut self.clock, socket, received, sink);
        }
        delivered
    }
}

/// Completes what `socket` has received, and has it sorted. Returns the number of deliveries.
#[inline(always)]
fn pass_on(
    sockets: &Readiness,
    clock: &mut WallClock,
    socket: &UdpSocket,
    Received { datagrams, stamp, drops }: Received<'_>,
    sink: &mut impl Sink,
) -> usize {
    let waited = stamp.map_or(Duration::ZERO, |stamp| clock.since(stamp));
    // The count wraps, and two CPUs may queue their datagrams in the other order than they read it.
    let follows_overflow = drops.wrapping_sub(socket.reported_drops.load(Relaxed)) as i32 > 0;
    let datagrams = Datagrams { waited, follows_overflow, ..datagrams };
    let delivered = sockets.port.member.sort(&sockets.view, socket, datagrams, sink);
    if follows_overflow && delivered > 0 {
        socket.reported_drops.store(drops, Relaxed);
    }
    delivered
}
