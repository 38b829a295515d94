//! The io_uring back end: one system call rings doorbells, sleeps and receives.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use crate::port::{Port, View};
use crate::receiver::{LARGE, LARGE_AT_A_TIME};
use crate::socket::UdpSocket;
use crate::sys::{Buffers, Completion, Ring};
use crate::waiter::Chores;
use crate::{Doorbell, Receiver, Sink};

/// Tokens below this are positions in [`Chores`]. Those above are addresses of sockets and doorbells.
const CANCELLATION: u64 = Chores::COUNT as u64;

pub(crate) struct Uring {
    ring: Ring,
    buffers: Buffers,
    port: Arc<Port>,
    view: Arc<View>,
    /// Sockets with a receive in the ring. Holding them keeps their tokens unique.
    armed: BTreeMap<u64, Arc<UdpSocket>>,
    all_armed: bool,
    turn: usize,
    watched: [bool; Chores::COUNT],
    /// What has been received and not delivered yet.
    received: Vec<(Arc<UdpSocket>, Completion)>,
    had_large: bool,
    /// To be rung by the next entry. Holding them keeps their descriptors open until then.
    pub doorbells: Vec<Arc<Doorbell>>,
}

fn token<T>(target: &Arc<T>) -> u64 {
    Arc::as_ptr(target) as u64
}

impl Uring {
    pub fn new(port: &Arc<Port>) -> io::Result<Uring> {
        let ring = Ring::new()?;
        // A seccomp profile may allow a ring to be made, and not to be used.
        ring.enter(Some(Duration::ZERO))?;
        let (armed, watched, received, doorbells) = Default::default();
        Ok(Uring {
            buffers: Buffers::new(&ring)?,
            ring,
            view: port.view(),
            port: port.clone(),
            armed,
            all_armed: false,
            turn: 0,
            watched,
            received,
            had_large: false,
            doorbells,
        })
    }

    /// Receives, and marks the chores that are ready.
    pub fn sleep(&mut self, chores: &mut Chores, timeout: Option<Duration>) -> io::Result<()> {
        self.buffers.provide(if self.had_large { LARGE_AT_A_TIME } else { Buffers::COUNT });
        self.arm(chores)?;
        self.enter(chores, if self.received.is_empty() { timeout } else { Some(Duration::ZERO) })
    }

    /// Cancels the receives, which cost each datagram a wake-up call even while nobody reaps them. The
    /// kernel sees the cancellations before it would receive, so no datagram is taken.
    pub fn stop_receiving(&mut self, chores: &mut Chores) -> io::Result<()> {
        self.ring_now();
        if self.armed.is_empty() {
            return Ok(());
        }
        self.armed.keys().try_for_each(|&token| self.ring.cancel(token, CANCELLATION))?;
        self.enter(chores, Some(Duration::ZERO))
    }

    pub fn set_bypassed(&self, is_bypassed: bool) {
        self.ring.set_bypassed(is_bypassed);
    }

    pub fn ring_now(&mut self) {
        self.doorbells.drain(..).for_each(|doorbell| doorbell.ring());
    }

    pub fn deliver(&mut self, receiver: &mut Receiver, sink: &mut impl Sink) -> usize {
        let mut delivered = 0;
        self.had_large &= self.received.is_empty();
        receiver.update();
        for (socket, completion) in self.received.drain(..) {
            self.buffers.take(completion, socket.local, |received| {
                self.had_large |= received.datagrams.bytes.len() > LARGE;
                delivered += receiver.deliver(&socket, received, sink);
            });
        }
        delivered
    }

    fn enter(&mut self, chores: &mut Chores, mut timeout: Option<Duration>) -> io::Result<()> {
        for doorbell in &self.doorbells {
            self.ring.increment(doorbell.as_raw_fd(), token(doorbell))?;
        }
        loop {
            if timeout != Some(Duration::ZERO) || self.ring.has_work() {
                self.ring.enter(timeout)?;
            }
            self.reap(chores)?;
            if !self.ring.has_overflowed() {
                self.doorbells.clear();
                return Ok(());
            }
            timeout = Some(Duration::ZERO);
        }
    }

    fn arm(&mut self, chores: &Chores) -> io::Result<()> {
        for (position, fd) in chores.fds.iter().enumerate() {
            if !std::mem::replace(&mut self.watched[position], true) {
                self.ring.watch(fd.fd, position as u64)?;
            }
        }
        if self.port.update(&mut self.view) {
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

    fn reap(&mut self, chores: &mut Chores) -> io::Result<()> {
        while let Some(completion) = self.ring.next_completion() {
            let (target, errno) = (completion.token(), completion.errno());
            if let Some(socket) = self.armed.get(&target).cloned() {
                if completion.is_last() {
                    self.armed.remove(&target);
                    self.all_armed = false;
                }
                if completion.has_buffer() {
                    self.received.push((socket, completion));
                }
            } else if let Some(watched) = self.watched.get_mut(target as usize) {
                *watched = false;
                chores.fds[target as usize].revents = libc::POLLIN;
            } else {
                // Only a failed write gives a completion.
                let doorbell = self.doorbells.iter().find(|doorbell| token(doorbell) == target);
                doorbell.into_iter().for_each(|doorbell| doorbell.ring_as_blocking());
                continue;
            }
            // These would come back at once, however often it is tried.
            if let Some(errno @ (libc::EINVAL | libc::EBADF | libc::EACCES)) = errno {
                return Err(io::Error::from_raw_os_error(errno));
            }
        }
        Ok(())
    }
}
