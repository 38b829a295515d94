//! The io_uring back end: one system call receives from all busy sockets, and a look for packets needs none.
//!
//! A socket gets a multishot receive once it has had a datagram, so idle ones cost nothing.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use crate::receiver::{LARGE, LARGE_AT_A_TIME};
use crate::socket::UdpSocket;
use crate::sys::{Buffers, Ring};
use crate::{Receiver, Sink};

/// The token, or `user_data`, of a cancellation. A receive's token is the memory address of its socket.
const CANCELLATION: u64 = 0;
/// One call in this many looks for datagrams on sockets that have no receive.
const CALLS_BETWEEN_LOOKS: u32 = 4;

pub(crate) struct Uring {
    ring: Ring,
    buffers: Buffers,
    /// Sockets with a receive in the ring. Holding them keeps their tokens unique.
    armed: BTreeMap<u64, Arc<UdpSocket>>,
    /// Sockets whose receives have ended for want of buffers.
    starved: VecDeque<Arc<UdpSocket>>,
    /// The version of the port's sockets that `armed` was last checked against.
    version: u64,
    had_large: bool,
    calls: u32,
}

impl Uring {
    pub fn new() -> io::Result<Uring> {
        let ring = Ring::new()?;
        // A seccomp profile may allow a ring to be made, and not to be used.
        ring.enter(Some(Duration::ZERO))?;
        let buffers = Buffers::new(&ring)?;
        Ok(Uring {
            ring,
            buffers,
            armed: BTreeMap::new(),
            starved: VecDeque::new(),
            version: 0,
            had_large: false,
            calls: 0,
        })
    }

    pub fn has_work(&self) -> bool {
        self.ring.has_work()
    }

    /// Delivers the datagrams that have arrived, and returns the number of deliveries. Never blocks.
    pub fn receive(
        &mut self,
        receiver: &mut Receiver,
        has_slept: bool,
        sink: &mut impl Sink,
    ) -> io::Result<usize> {
        self.buffers.provide(if self.had_large { LARGE_AT_A_TIME } else { Buffers::COUNT });
        receiver.update();
        if std::mem::replace(&mut self.version, receiver.version()) != receiver.version() {
            for (&token, _) in self.armed.iter().filter(|(_, socket)| !receiver.has(socket)) {
                self.ring.cancel(token, CANCELLATION)?;
            }
        }
        // Sockets take turns to go first, or a busy one could take every buffer for ever.
        self.starved.rotate_left(self.starved.len().min(1));
        self.calls = self.calls.wrapping_add(1);
        let is_idle = self.starved.is_empty() && !self.ring.has_work();
        if has_slept && is_idle || self.calls.is_multiple_of(CALLS_BETWEEN_LOOKS) {
            let is_new =
                |socket: &&Arc<UdpSocket>| !self.starved.iter().any(|other| Arc::ptr_eq(other, socket));
            for socket in receiver.ready_sockets().filter(is_new) {
                arm(&self.ring, &mut self.armed, socket)?;
            }
        }
        for socket in self.starved.drain(..).filter(|socket| receiver.has(socket)) {
            arm(&self.ring, &mut self.armed, &socket)?;
        }
        self.complete(receiver, sink)
    }

    /// Cancels the receives, and delivers what they have taken.
    pub fn stop_receiving(&mut self, receiver: &mut Receiver, sink: &mut impl Sink) -> io::Result<usize> {
        receiver.update();
        self.armed.keys().try_for_each(|&token| self.ring.cancel(token, CANCELLATION))?;
        self.complete(receiver, sink).inspect(|_| self.starved.clear())
    }

    fn complete(&mut self, receiver: &mut Receiver, sink: &mut impl Sink) -> io::Result<usize> {
        if self.ring.has_work() {
            self.ring.enter(Some(Duration::ZERO))?;
        }
        let (mut delivered, mut has_large) = (0, false);
        while let Some(completion) = self.ring.next_completion() {
            let (token, errno, is_last) = (completion.token(), completion.errno(), completion.is_last());
            let Some(socket) = self.armed.get(&token) else { continue };
            self.buffers.take(completion, socket.local, |received| {
                has_large |= received.datagrams.bytes.len() > LARGE;
                if receiver.has(socket) {
                    delivered += receiver.deliver(socket, received, sink);
                }
            });
            if is_last {
                self.starved.extend(self.armed.remove(&token).filter(|_| errno == Some(libc::ENOBUFS)));
            }
            // These errors would come back at once however often the receive was armed again.
            if let Some(errno @ (libc::EINVAL | libc::EBADF | libc::EACCES)) = errno {
                return Err(io::Error::from_raw_os_error(errno));
            }
        }
        self.had_large = has_large || self.had_large && delivered == 0;
        Ok(delivered)
    }
}

fn arm(ring: &Ring, armed: &mut BTreeMap<u64, Arc<UdpSocket>>, socket: &Arc<UdpSocket>) -> io::Result<()> {
    let token = Arc::as_ptr(socket) as u64;
    if armed.insert(token, socket.clone()).is_none() { ring.receive(socket.raw(), token) } else { Ok(()) }
}
