//! Receiving without blocking, on whichever thread calls.

use std::sync::Arc;
use std::time::Duration;

use crate::Sink;
use crate::port::{Port, View};
use crate::sys::{self, Incoming};

/// One poll in this many looks at every socket.
const SWEEP_EVERY: u32 = 32;
/// How many polls look at every socket after traffic has moved from one to another.
const SWEEPS_AFTER_A_MOVE: u32 = 256;
/// Of messages larger than this only a few are taken at a time, so that they stay in the cache.
const LARGE: usize = 16 << 10;
const LARGE_AT_A_TIME: usize = 2;

pub struct Receiver {
    port: Arc<Port>,
    view: Arc<View>,
    /// The view's sockets, and after them the descriptor of the neighbours.
    fds: Vec<libc::pollfd>,
    incoming: Incoming,
    /// The socket that last had traffic.
    active: usize,
    /// How many messages to ask for next.
    appetite: usize,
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
            appetite: 1,
            polls: 0,
            sweeps_owed: 0,
        };
        receiver.list_descriptors();
        receiver
    }

    /// Delivers what waits on the socket that was last active, and now and then on the others.
    /// Returns the number of [`Datagrams`](crate::Datagrams) delivered. Never blocks.
    #[inline]
    pub fn poll(&mut self, sink: &mut impl Sink) -> usize {
        self.polls = self.polls.wrapping_add(1);
        if self.sweeps_owed > 0 || self.polls.is_multiple_of(SWEEP_EVERY) {
            self.sweeps_owed = self.sweeps_owed.saturating_sub(1);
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
        if self.port.is_inherited() {
            return 0;
        }
        self.update();
        let sockets = self.view.sockets.len();
        self.fds.truncate(sockets + 1);
        self.fds.extend_from_slice(others);
        let any = sys::poll(&mut self.fds, timeout);
        others.copy_from_slice(&self.fds[sockets + 1..]);
        if any && self.fds[sockets].revents != 0 {
            self.port.serve_neighbours();
        }
        let mut delivered = self.port.members.deliver_forwarded(sink);
        for index in 0..sockets {
            if any && self.fds[index].revents != 0 {
                if std::mem::replace(&mut self.active, index) != index {
                    self.sweeps_owed = SWEEPS_AFTER_A_MOVE;
                }
                if self.appetite == 1 {
                    self.appetite = Incoming::CAPACITY;
                }
                delivered += self.read(index, sink);
            }
        }
        delivered
    }

    /// Lets go of sockets that the port has closed, and takes up new ones.
    pub(crate) fn update(&mut self) {
        if self.port.update(&mut self.view) {
            self.list_descriptors();
        }
    }

    fn list_descriptors(&mut self) {
        let sockets = self.view.sockets.iter().map(|socket| socket.raw());
        self.fds = sockets.chain([self.port.members.raw()]).map(sys::readable).collect();
        self.active = 0;
    }

    #[inline]
    fn read(&mut self, index: usize, sink: &mut impl Sink) -> usize {
        let Some(socket) = self.view.sockets.get(index) else { return 0 };
        // After a silence, asking for a second message would only delay the first.
        let appetite = std::mem::replace(&mut self.appetite, 1);
        if self.incoming.receive(socket.raw(), appetite) == 0 {
            return 0;
        }
        let mut delivered = 0;
        self.appetite = Incoming::CAPACITY;
        for datagrams in self.incoming.messages(socket.local.ip()) {
            if datagrams.bytes.len() > LARGE {
                self.appetite = LARGE_AT_A_TIME;
            }
            delivered += self.port.members.sort(socket, datagrams, sink);
        }
        delivered
    }
}
