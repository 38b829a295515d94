//! The io_uring back end: one system call sleeps and receives.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use crate::port::{Port, View};
use crate::socket::UdpSocket;
use crate::sys::Ring;
use crate::waiter::Chores;
use crate::{Datagrams, Receiver, Sink};

/// Tokens below this are positions in [`Chores`], and those above are addresses of sockets.
const CANCELLATION: u64 = Chores::COUNT as u64;

pub(crate) struct Uring {
    ring: Ring,
    view: Arc<View>,
    /// Sockets with a receive in the ring. Holding them keeps their tokens unique.
    armed: BTreeMap<u64, Arc<UdpSocket>>,
    all_armed: bool,
    turn: usize,
    watched: [bool; Chores::COUNT],
}

fn token(socket: &Arc<UdpSocket>) -> u64 {
    Arc::as_ptr(socket) as u64
}

impl Uring {
    pub fn new(port: &Port) -> io::Result<Uring> {
        let mut ring = Ring::new()?;
        // A seccomp profile may allow a ring to be made, and not to be used.
        ring.enter(Some(Duration::ZERO))?;
        let (armed, watched) = Default::default();
        Ok(Uring { ring, view: port.view(), armed, all_armed: false, turn: 0, watched })
    }

    /// Marks the chores that are ready, and returns the number of deliveries.
    pub fn wait(
        &mut self,
        receiver: &mut Receiver,
        chores: &mut Chores,
        timeout: Option<Duration>,
        sink: &mut impl Sink,
    ) -> io::Result<usize> {
        receiver.update();
        self.arm(receiver.view(), chores)?;
        self.complete(chores, timeout, |socket, datagrams| receiver.deliver(socket, datagrams, sink))
    }

    /// Cancels the receives, which cost each datagram a wake-up call even while nobody reaps them. The
    /// kernel sees the cancellations before it would receive, so no datagram is taken.
    pub fn disarm(&mut self, chores: &mut Chores) -> io::Result<()> {
        if self.armed.is_empty() {
            return Ok(());
        }
        self.armed.keys().try_for_each(|&token| self.ring.cancel(token, CANCELLATION))?;
        self.complete(chores, Some(Duration::ZERO), |_, _| 0).map(drop)
    }

    fn complete(
        &mut self,
        chores: &mut Chores,
        mut timeout: Option<Duration>,
        mut deliver: impl FnMut(&Arc<UdpSocket>, Datagrams<'_>) -> usize,
    ) -> io::Result<usize> {
        let mut delivered = 0;
        loop {
            let entered = self.ring.enter(timeout);
            delivered += self.reap(chores, &mut deliver)?;
            if !self.ring.has_overflowed() || entered.is_err() {
                return entered.map(|()| delivered);
            }
            timeout = Some(Duration::ZERO);
        }
    }

    fn arm(&mut self, view: &Arc<View>, chores: &Chores) -> io::Result<()> {
        for (position, fd) in chores.fds.iter().enumerate() {
            if !std::mem::replace(&mut self.watched[position], true) {
                self.ring.watch(fd.fd, position as u64)?;
            }
        }
        if !Arc::ptr_eq(view, &self.view) {
            self.view = view.clone();
            self.all_armed = false;
            for &closed in
                self.armed.keys().filter(|&&armed| !self.view.sockets.iter().any(|open| token(open) == armed))
            {
                self.ring.cancel(closed, CANCELLATION)?;
            }
        }
        if !std::mem::replace(&mut self.all_armed, true) {
            // Sockets take turns to go first, or a busy one could take every buffer for ever.
            self.turn = self.turn.wrapping_add(1);
            let (later, first) = self.view.sockets.split_at(self.turn % self.view.sockets.len().max(1));
            for socket in first.iter().chain(later) {
                if self.armed.insert(token(socket), socket.clone()).is_none() {
                    self.ring.receive(socket.raw(), token(socket))?;
                }
            }
        }
        Ok(())
    }

    fn reap(
        &mut self,
        chores: &mut Chores,
        mut deliver: impl FnMut(&Arc<UdpSocket>, Datagrams<'_>) -> usize,
    ) -> io::Result<usize> {
        let (mut delivered, mut failure) = (0, None);
        self.ring.reap(|completion| {
            if let Some(watched) = self.watched.get_mut(completion.token as usize) {
                *watched = false;
                chores.fds[completion.token as usize].revents = libc::POLLIN;
            } else if let Some(socket) = self.armed.get(&completion.token) {
                if let Some(datagrams) = completion.datagrams(socket.local.ip()) {
                    delivered += deliver(socket, datagrams);
                }
                if completion.is_last {
                    self.armed.remove(&completion.token);
                    self.all_armed = false;
                }
            }
            // These would come back at once, however often it is tried.
            let fatal = |error: &io::Error| {
                matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EBADF | libc::EACCES))
            };
            failure = failure.take().or(completion.result.err().filter(fatal));
        });
        failure.map_or(Ok(delivered), Err)
    }
}
