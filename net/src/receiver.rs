//! Receiving without blocking, on whichever thread calls.

use std::sync::Arc;
use std::time::Duration;

use crate::port::{Port, View};
use crate::socket::UdpSocket;
use crate::sys::{self, Incoming};
use crate::{Datagrams, Sink};

/// One poll in this many looks at every socket, and so does one in fewer while nothing comes.
const SWEEP_EVERY: u32 = 128;
const IDLE_SWEEP_EVERY: u32 = 32;
/// After a silence the next messages are likely an ACK and a reply. Asking for more than one at a
/// time would only delay them.
const TAKEN_SINGLY: u32 = 2;
/// How many polls look at every socket after traffic has moved from one to another.
const SWEEPS_AFTER_A_MOVE: u32 = 256;
/// Of messages larger than this only a few are taken at a time, so that they stay in the cache.
const LARGE: usize = 8 << 10;
const LARGE_AT_A_TIME: usize = 2;

pub struct Receiver {
    view: Arc<View>,
    port: Arc<Port>,
    /// The view's sockets, and after them the descriptor of the neighbours.
    fds: Vec<libc::pollfd>,
    incoming: Incoming,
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
        let mut receiver = Receiver {
            view: port.view(),
            port,
            fds: Vec::new(),
            incoming: Incoming::new(),
            active: 0,
            hits: 0,
            misses: 0,
            had_large: false,
            polls: 0,
            sweeps_owed: 0,
        };
        receiver.list_descriptors();
        receiver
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
        self.port.members.deliver_forwarded(sink) + self.read(self.active, sink)
    }

    /// As [`poll`](Receiver::poll), but looks at every socket.
    pub fn sweep(&mut self, sink: &mut impl Sink) -> usize {
        self.wait(&mut [], Some(Duration::ZERO), sink)
    }

    /// Sleeps until a socket, a neighbour or one of `others` is ready, then delivers.
    pub(crate) fn wait(
        &mut self,
        others: &mut [libc::pollfd],
        timeout: Option<Duration>,
        sink: &mut impl Sink,
    ) -> usize {
        self.update();
        let sockets = self.view.sockets.len();
        self.fds.truncate(sockets + 1);
        self.fds.extend_from_slice(others);
        let any = sys::poll(&mut self.fds, timeout);
        others.copy_from_slice(&self.fds[sockets + 1..]);
        if any && self.fds[sockets].revents != 0 {
            self.port.members.serve();
        }
        let mut delivered = self.port.members.deliver_forwarded(sink);
        for index in 0..sockets {
            if any && self.fds[index].revents != 0 {
                self.activate(index);
                self.hits = TAKEN_SINGLY;
                delivered += self.read(index, sink);
            }
        }
        delivered
    }

    /// Delivers what another back end took from `socket`, so that the next poll looks there first.
    #[inline]
    pub(crate) fn deliver(
        &mut self,
        socket: &Arc<UdpSocket>,
        datagrams: Datagrams<'_>,
        sink: &mut impl Sink,
    ) -> usize {
        let Some(index) = self.view.sockets.iter().position(|open| Arc::ptr_eq(open, socket)) else {
            return 0;
        };
        self.activate(index);
        self.port.members.sort(socket, datagrams, sink)
    }

    pub(crate) fn view(&self) -> &Arc<View> {
        &self.view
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
        let changed = self.port.update(&mut self.view);
        if changed {
            self.list_descriptors();
        }
        changed
    }

    fn list_descriptors(&mut self) {
        let sockets = self.view.sockets.iter().map(|socket| socket.raw());
        self.fds = sockets.chain([self.port.members.raw()]).map(sys::readable).collect();
        self.active = 0;
    }

    #[inline]
    fn read(&mut self, index: usize, sink: &mut impl Sink) -> usize {
        let Some(socket) = self.view.sockets.get(index) else { return 0 };
        let appetite = match (self.hits, self.had_large) {
            (..TAKEN_SINGLY, _) => 1,
            (_, true) => LARGE_AT_A_TIME,
            (_, false) => Incoming::CAPACITY,
        };
        if self.incoming.receive(socket.raw(), appetite) == 0 {
            (self.hits, self.misses) = (0, self.misses.saturating_add(1));
            return 0;
        }
        let mut delivered = 0;
        (self.hits, self.misses, self.had_large) = (self.hits.saturating_add(1), 0, false);
        for datagrams in self.incoming.messages(socket.local.ip()) {
            self.had_large |= datagrams.bytes.len() > LARGE;
            delivered += self.port.members.sort(socket, datagrams, sink);
        }
        delivered
    }
}
