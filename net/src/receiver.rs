//! Receiving without blocking, on whichever thread calls.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};

use crate::datagram::Received;
use crate::port::Port;
use crate::socket::UdpSocket;
use crate::sys::{self, Incoming, ReadyList};
use crate::view::View;
use crate::wall_clock::WallClock;
use crate::{Config, Datagrams, Error, Sink};

/// After a message of more than `LARGE` bytes, a read takes only `LARGE_AT_A_TIME`, so that they stay in the CPU's
/// cache.
pub(crate) const LARGE: usize = 8 << 10;
pub(crate) const LARGE_AT_A_TIME: usize = 2;
/// How many polls read every socket after traffic has moved from one to another.
const POLLS_AFTER_A_MOVE: u32 = 256;
/// What a datagram takes of a socket's buffer beyond its bytes, at the least.
const LEAST_OVERHEAD: usize = 256;

/// Takes datagrams from a port's sockets. There is one for each port, which keeps them in order.
pub struct Receiver {
    demux: Demux,
    /// The sockets that are in the port's epoll instance, by descriptor.
    watched: BTreeMap<RawFd, Arc<UdpSocket>>,
    /// False while the kernel has refused to watch a socket of the view.
    is_watching_all: bool,
    ready: ReadyList,
    incoming: Incoming,
    /// Whether the last read that brought anything had a message over [`LARGE`].
    had_large: bool,
    has_more: bool,
    /// The socket that last had a datagram.
    active: RawFd,
    /// For how many more polls traffic counts as spread over several sockets.
    spread_for: u32,
}

/// Works out how long received datagrams have waited and whether the socket has overflowed, and delivers those that are
/// for this device.
struct Demux {
    port: Arc<Port>,
    view: Arc<View>,
    clock: WallClock,
}

impl Port {
    /// Binds the link's addresses and claims a first range of QP numbers. Once this returns, packets
    /// for that range reach the receiver.
    pub fn open(config: &Config) -> Result<(Arc<Port>, Receiver), Error> {
        let (port, neighbours) = Port::bind(config)?;
        let mut receiver = Receiver::new(&port);
        receiver.watch_all().map_err(Error::during("watch the UDP sockets"))?;
        port.member.await_steering(&neighbours, |timeout| {
            sys::poll(&mut [sys::readable(port.readiness().as_raw_fd())], Some(timeout));
            receiver.drain(&mut |_: Datagrams<'_>| {});
        });
        Ok((port, receiver))
    }
}

impl Receiver {
    fn new(port: &Arc<Port>) -> Receiver {
        Receiver {
            demux: Demux { port: port.clone(), view: port.view(), clock: WallClock::new() },
            watched: BTreeMap::new(),
            is_watching_all: false,
            ready: ReadyList::default(),
            incoming: Incoming::new(),
            had_large: false,
            has_more: false,
            active: -1,
            spread_for: 0,
        }
    }

    /// Delivers one batch from each socket that has any, and returns the number of [`Datagrams`]. Never blocks.
    #[inline]
    pub fn poll(&mut self, sink: &mut impl Sink) -> usize {
        self.find_ready();
        self.spread_for = self.spread_for.saturating_sub(1);
        let mut delivered = 0;
        for place in 0..self.ready.len() {
            let fd = self.ready.descriptor(place);
            if std::mem::replace(&mut self.active, fd) != fd {
                self.spread_for = POLLS_AFTER_A_MOVE;
            }
            delivered += self.read(fd, sink);
        }
        delivered
    }

    /// As [`Self::poll`], but while one socket has all the traffic it reads only that one, which saves the call to
    /// epoll.
    #[inline]
    pub fn poll_active(&mut self, sink: &mut impl Sink) -> usize {
        if self.spread_for > 0 || self.update() {
            return self.poll(sink);
        }
        self.has_more = false;
        self.read(self.active, sink)
    }

    /// Whether the last [`Self::poll`] may have left datagrams behind.
    #[inline]
    pub fn has_more(&self) -> bool {
        self.has_more
    }

    /// Delivers everything that had arrived when it was called.
    pub fn drain(&mut self, sink: &mut impl Sink) {
        self.find_ready();
        for place in 0..self.ready.len() {
            // A socket that others keep filling is never empty, but it cannot have held more than this.
            let mut left = self.demux.port.receive_buffer();
            self.has_more = true;
            while std::mem::take(&mut self.has_more) && left > 0 {
                self.read(self.ready.descriptor(place), sink);
                left = left.saturating_sub(self.incoming.sizes().map(|size| size + LEAST_OVERHEAD).sum());
            }
        }
    }

    /// The sockets in which datagrams wait.
    pub(crate) fn ready_sockets(&mut self) -> impl Iterator<Item = &Arc<UdpSocket>> {
        self.find_ready();
        (0..self.ready.len()).filter_map(|place| self.watched.get(&self.ready.descriptor(place)))
    }

    /// A number that changes whenever the port's sockets do.
    pub(crate) fn version(&self) -> u64 {
        self.demux.view.version
    }

    /// Whether the port still has `socket`.
    pub(crate) fn has(&self, socket: &Arc<UdpSocket>) -> bool {
        self.watched.get(&socket.raw()).is_some_and(|watched| Arc::ptr_eq(watched, socket))
    }

    /// Delivers what io_uring has received from `socket`.
    #[inline]
    pub(crate) fn deliver(
        &mut self,
        socket: &UdpSocket,
        received: Received<'_>,
        sink: &mut impl Sink,
    ) -> usize {
        self.demux.pass_on(socket, received, sink)
    }

    /// Lets go of sockets that the port has closed, and takes up new ones. Returns whether there was a change.
    #[inline]
    pub(crate) fn update(&mut self) -> bool {
        let has_changed = self.demux.port.update(&mut self.demux.view);
        if (has_changed || !self.is_watching_all)
            && let Err(error) = self.watch_all()
            && has_changed
        {
            tracing::warn!(%error, "a new socket cannot be watched yet: raise fs.epoll.max_user_watches");
        }
        has_changed
    }

    #[cold]
    fn watch_all(&mut self) -> std::io::Result<()> {
        let (epoll, mut outcome) = (self.demux.port.readiness(), Ok(()));
        let mut gone = std::mem::take(&mut self.watched);
        for socket in &self.demux.view.sockets {
            let token = EventData::new_u64(socket.raw() as u64);
            match gone
                .remove(&socket.raw())
                .map_or_else(|| epoll::add(epoll, socket, token, EventFlags::IN), |_| Ok(()))
            {
                Ok(()) => drop(self.watched.insert(socket.raw(), socket.clone())),
                Err(error) => outcome = Err(error.into()),
            }
        }
        for socket in gone.values() {
            // This fails for a socket that has been closed in place, which the kernel has taken out itself.
            let _ = epoll::delete(epoll, socket);
        }
        self.ready.make_room(self.watched.len());
        self.is_watching_all = outcome.is_ok();
        outcome
    }

    #[inline]
    fn find_ready(&mut self) {
        self.update();
        self.has_more = false;
        self.ready.fill(self.demux.port.readiness());
    }

    #[inline]
    fn read(&mut self, fd: RawFd, sink: &mut impl Sink) -> usize {
        let Some(socket) = self.watched.get(&fd) else { return 0 };
        let limit = if self.had_large { LARGE_AT_A_TIME } else { Incoming::CAPACITY };
        let (count, mut delivered) = (self.incoming.receive(fd, limit), 0);
        self.has_more |= count == limit;
        self.had_large &= count == 0;
        for index in 0..count {
            let Some(received) = self.incoming.message(index, &socket.local) else { continue };
            self.had_large |= received.datagrams.bytes.len() > LARGE;
            delivered += self.demux.pass_on(socket, received, sink);
        }
        delivered
    }
}

impl Demux {
    /// Hands `sink` this device's share of what `socket` has received, and returns the number of calls to `sink`.
    #[inline(always)]
    fn pass_on(
        &mut self,
        socket: &UdpSocket,
        Received { datagrams, stamp, drops }: Received<'_>,
        sink: &mut impl Sink,
    ) -> usize {
        let waited = stamp.map_or(Duration::ZERO, |stamp| self.clock.since(stamp));
        // The count wraps, and two CPUs may queue their datagrams in the other order than they read it.
        let follows_overflow = drops.wrapping_sub(socket.reported_drops.load(Relaxed)) as i32 > 0;
        let datagrams = Datagrams { waited, follows_overflow, ..datagrams };
        let delivered = self.port.member.demux(&self.view, socket, datagrams, sink);
        if follows_overflow && delivered > 0 {
            socket.reported_drops.store(drops, Relaxed);
        }
        delivered
    }
}
