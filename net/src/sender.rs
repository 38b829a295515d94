//! Gathers datagrams into GSO batches, and batches into system calls.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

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
/// How long a full send buffer is waited on.
const PATIENCE: Duration = Duration::from_millis(5);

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
        self.flush();
        if self.staging.len() < room {
            self.staging = vec![0; room.max(STAGING)];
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
    #[inline]
    pub fn flush(&mut self) {
        self.reserved = None;
        if !self.batches.is_empty() {
            self.send_all();
        }
    }

    /// The tag of a datagram that was too large for the path MTU.
    #[inline]
    pub fn take_oversized(&mut self) -> Option<u32> {
        self.oversized.pop_front()
    }

    fn send_all(&mut self) {
        self.port.update(&mut self.view);
        let (mut next, mut patient) = (0, true);
        while next < self.batches.len() {
            next += match self.send_from(next) {
                Ok(sent) => sent,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && patient => {
                    patient = self.wait_for_room(next);
                    0
                }
                Err(error) => {
                    self.refused(next, error);
                    1
                }
            };
        }
        self.batches.clear();
        self.tags.clear();
        self.used = 0;
    }

    /// Sends the batches from `first` on that share its socket, and returns how many went.
    fn send_from(&mut self, first: usize) -> io::Result<usize> {
        let (view, route) = (&*self.view, self.batches[first].route);
        if view.relays(route.destination) {
            return self.relay(&self.batches[first]).map(|()| 1);
        }
        let socket = view.socket_for(&route)?;
        let run = self.batches[first..]
            .iter()
            .take_while(|batch| batch.route.source == route.source && view.reaches(batch.route.destination));
        self.outgoing.send(socket.raw(), &self.staging, run.map(|batch| batch.parcel(socket)))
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
    fn wait_for_room(&self, batch: usize) -> bool {
        self.view.socket_for(&self.batches[batch].route).is_ok_and(|socket| {
            sys::poll(
                &mut [libc::pollfd { fd: socket.raw(), events: libc::POLLOUT, revents: 0 }],
                Some(PATIENCE),
            )
        })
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
