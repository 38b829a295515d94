//! Gathers datagrams into GSO batches, and batches into system calls.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::port::{Port, View};
use crate::socket::UdpSocket;
use crate::sys::{self, Outgoing, Parcel};
use crate::{Datagrams, QP_RANGE, Route};

/// Four full batches, so that one system call takes a QP's whole turn. With half that, reads were slower.
const STAGING: usize = 264 << 10;
/// The largest UDP payload that older kernels take on both IPv4 and IPv6.
const MAX_BATCH_BYTES: usize = 65_535 - 40 - 8;
const MAX_SEGMENTS: usize = 64;
const MAX_BATCHES: usize = 64;
const MAX_OVERSIZED: usize = 1024;
/// How far the staging buffer grows while the send buffer is full. Past that, what it holds is lost.
const MAX_STAGING: usize = 8 * STAGING;
/// How long datagrams are kept while the send buffer takes none.
const SEND_BUFFER_WAIT: Duration = Duration::from_millis(5);

/// Datagrams that leave in one message.
#[derive(Clone)]
struct Batch {
    route: Route,
    /// The receiving process's QP range, if more datagrams may join. A batch is steered whole.
    open_to: Option<u32>,
    segment_size: usize,
    bytes: Range<usize>,
    tags: Range<usize>,
}

impl Batch {
    #[inline]
    fn admits(&self, route: &Route, range: u32, len: usize) -> bool {
        self.open_to == Some(range)
            && (1..=self.segment_size).contains(&len)
            && self.tags.len() < MAX_SEGMENTS
            && self.bytes.len() + len <= MAX_BATCH_BYTES
            && self.route == *route
    }

    #[inline]
    fn parcel(&self, socket: &UdpSocket) -> Parcel {
        let segment_size = (self.tags.len() > 1).then_some(self.segment_size as u16);
        (socket.envelope(&self.route, segment_size), self.bytes.clone())
    }
}

/// A datagram that is being written.
struct Reserved {
    len: usize,
    tag: u32,
    /// `None` if it joins the last batch.
    starts: Option<Batch>,
}

/// Sends datagrams in order. What is not flushed when it is dropped is lost.
pub struct Sender {
    view: Arc<View>,
    port: Arc<Port>,
    staging: Vec<u8>,
    used: usize,
    batches: Vec<Batch>,
    tags: Vec<u32>,
    reserved: Option<Reserved>,
    outgoing: Outgoing,
    /// The batches of one system call that did not go, counted from its first.
    failures: Vec<(usize, io::Error)>,
    /// When the full send buffer last took a batch.
    blocked_since: Option<Instant>,
    oversized: VecDeque<u32>,
}

impl Sender {
    pub(crate) fn new(port: Arc<Port>) -> Sender {
        Sender {
            view: port.view(),
            port,
            staging: Vec::new(),
            used: 0,
            batches: Vec::new(),
            tags: Vec::new(),
            reserved: None,
            outgoing: Outgoing::default(),
            failures: Vec::new(),
            blocked_since: None,
            oversized: VecDeque::new(),
        }
    }

    /// Room for one datagram of `len` bytes, and the IPv4 identification that it will carry. The
    /// room holds old bytes. Flushes first if the staging buffer is full.
    #[inline]
    pub fn reserve(&mut self, route: &Route, dest_qp: u32, len: usize, tag: u32) -> (&mut [u8], u16) {
        let range = dest_qp / QP_RANGE;
        let open = self.batches.last().filter(|batch| dest_qp != 1 && batch.admits(route, range, len));
        let (id, starts) = match open {
            Some(batch) if self.used + len <= self.staging.len() => (batch.tags.len() as u16, None),
            _ => (0, Some(self.start_batch(route, dest_qp, len))),
        };
        self.reserved = Some(Reserved { len, tag, starts });
        (&mut self.staging[self.used..][..len], if route.destination.is_ipv4() { id } else { 0 })
    }

    #[inline]
    fn start_batch(&mut self, route: &Route, dest_qp: u32, len: usize) -> Batch {
        // Each batch is given room to grow to its full size, since short ones cost as much to send.
        let room = len.saturating_mul(MAX_SEGMENTS).min(MAX_BATCH_BYTES).max(len);
        if self.used + room > self.staging.len() || self.batches.len() == MAX_BATCHES {
            self.make_room(room);
        }
        let may_grow = dest_qp != 1 && !route.destination.is_multicast() && self.port.has_gso();
        Batch {
            route: *route,
            open_to: may_grow.then_some(dest_qp / QP_RANGE),
            segment_size: len,
            bytes: self.used..self.used + len,
            tags: self.tags.len()..self.tags.len() + 1,
        }
    }

    fn make_room(&mut self, room: usize) {
        if !self.try_flush() && self.used + room > MAX_STAGING {
            self.give_up();
        }
        if self.used == 0 && self.staging.len() < room {
            self.staging = vec![0; room.max(STAGING)];
        } else if self.staging.len() < self.used + room {
            self.staging.resize(self.used + room.max(STAGING), 0);
        }
    }

    /// Queues the datagram last reserved. Without this, the next `reserve` or `flush` discards it.
    #[inline]
    pub fn commit(&mut self) {
        let Some(Reserved { len, tag, starts }) = self.reserved.take() else { return };
        self.used += len;
        self.tags.push(tag);
        if let Some(batch) = starts {
            self.batches.push(batch);
        } else if let Some(batch) = self.batches.last_mut() {
            batch.bytes.end = self.used;
            batch.tags.end += 1;
            if len < batch.segment_size {
                batch.open_to = None;
            }
        }
    }

    /// Hands everything to the kernel, in order. What the kernel refuses is lost, and logged.
    ///
    /// Gives false if the send buffer is full. The rest is then kept for a later call, for a while.
    #[inline]
    pub fn try_flush(&mut self) -> bool {
        self.reserved = None;
        self.batches.is_empty() || self.send_all()
    }

    /// As [`Self::try_flush`], but sleeps while the send buffer is full.
    #[inline]
    pub fn flush(&mut self) {
        while !self.try_flush() {
            self.wait_for_room();
        }
    }

    /// The tag of a datagram that was too large for the path MTU.
    #[inline]
    pub fn take_oversized(&mut self) -> Option<u32> {
        self.oversized.pop_front()
    }

    fn send_all(&mut self) -> bool {
        self.port.update(&mut self.view);
        let (mut next, mut failures) = (0, std::mem::take(&mut self.failures));
        let mut blocked = Vec::new();
        while next < self.batches.len() && blocked.is_empty() {
            let tried = self.send_from(next, &mut failures).unwrap_or_else(|error| {
                failures.push((0, error));
                1
            });
            for (place, error) in failures.drain(..) {
                match error.kind() {
                    io::ErrorKind::WouldBlock => blocked.push(next + place),
                    _ => self.refused(next + place, error),
                }
            }
            next += tried;
        }
        self.failures = failures;
        if blocked.is_empty() {
            self.clear()
        } else {
            self.keep(|batch| batch >= next || blocked.contains(&batch))
        }
        self.batches.is_empty()
    }

    fn clear(&mut self) {
        self.batches.clear();
        self.tags.clear();
        if self.blocked_since.take().is_some() {
            self.staging.truncate(STAGING);
        }
        self.used = 0;
    }

    #[cold]
    fn keep(&mut self, is_unsent: impl Fn(usize) -> bool) {
        let (before, mut places) = (self.batches.len(), 0..);
        self.batches.retain_mut(|batch| {
            batch.open_to = None;
            places.next().is_some_and(&is_unsent)
        });
        if self.batches.len() < before {
            self.blocked_since = None;
        }
        if self.blocked_since.get_or_insert_with(Instant::now).elapsed() >= SEND_BUFFER_WAIT {
            self.give_up();
        }
    }

    #[cold]
    fn give_up(&mut self) {
        (0..self.batches.len()).for_each(|batch| self.refused(batch, io::ErrorKind::WouldBlock.into()));
        self.clear();
    }

    /// Tries the batches from `first` on that share its socket, and counts them.
    fn send_from(&mut self, first: usize, failures: &mut Vec<(usize, io::Error)>) -> io::Result<usize> {
        let (view, route) = (&*self.view, self.batches[first].route);
        if view.relays(route.destination) {
            return self.relay(&self.batches[first]).map(|()| 1);
        }
        let socket = view.socket_for(&route)?;
        let run = self.batches[first..]
            .iter()
            .take_while(|batch| batch.route.source == route.source && view.reaches(batch.route.destination));
        let parcels = run.take(MAX_BATCHES).map(|batch| batch.parcel(socket));
        Ok(self.outgoing.send(socket.raw(), &self.staging, parcels, failures))
    }

    #[cold]
    fn relay(&self, batch: &Batch) -> io::Result<()> {
        if batch.segment_size > MAX_BATCH_BYTES {
            return Err(io::Error::from_raw_os_error(libc::EMSGSIZE));
        }
        let Route { source, destination, traffic_class, hop_limit } = batch.route;
        let (source, segment_size) = ((source, self.port.udp_port()).into(), batch.segment_size);
        let bytes = &self.staging[batch.bytes.clone()];
        self.port.members.relay(Datagrams {
            source,
            destination,
            traffic_class,
            hop_limit,
            segment_size,
            bytes,
        });
        Ok(())
    }

    #[cold]
    fn wait_for_room(&self) {
        if let Ok(socket) = self.view.socket_for(&self.batches[0].route) {
            let mut fds = [libc::pollfd { fd: socket.raw(), events: libc::POLLOUT, revents: 0 }];
            sys::poll(&mut fds, Some(SEND_BUFFER_WAIT));
        }
    }

    #[cold]
    fn refused(&mut self, batch: usize, mut error: io::Error) {
        let batch = self.batches[batch].clone();
        if batch.tags.len() > 1 && matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EIO)) {
            // On older kernels a segment over the MTU is EINVAL too. The first datagram, whose
            // identification is 0 either way, tells the causes apart.
            match self.send_first_alone(&batch) {
                Ok(()) => self.port.give_up_gso(&error),
                Err(alone) => error = alone,
            }
        }
        if error.raw_os_error() == Some(libc::EMSGSIZE) {
            // A shorter last datagram may have fitted.
            let full = batch.bytes.len() / batch.segment_size.max(1);
            for &tag in &self.tags[batch.tags.clone()][..full] {
                if self.oversized.len() < MAX_OVERSIZED && !self.oversized.contains(&tag) {
                    self.oversized.push_back(tag);
                }
            }
        }
        let Route { source, destination, .. } = batch.route;
        tracing::debug!(%source, %destination, count = batch.tags.len(), %error, "datagrams not sent");
    }

    fn send_first_alone(&self, batch: &Batch) -> io::Result<()> {
        let socket = self.view.socket_for(&batch.route)?;
        socket
            .envelope(&batch.route, None)
            .send(socket.raw(), &self.staging[batch.bytes.start..][..batch.segment_size])
    }
}
