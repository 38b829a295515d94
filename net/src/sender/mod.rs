//! Gathers datagrams into GSO batches, and batches into system calls.

mod batch;
mod refusal;

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use batch::{Batch, BatchLimit, MAX_BATCH_BYTES};

use crate::port::Port;
use crate::sharing::range::{is_ownable, range_of};
use crate::sharing::tunnel;
use crate::socket::{SOURCE_PORTS, UdpSocket};
use crate::sys::{self, Outgoing};
use crate::view::View;
use crate::{Datagrams, GSI, Route};

/// The sender flushes once it has queued this much: four full batches, so that one system call takes a QP's whole turn.
/// With half that, RDMA READs were slower.
const FLUSH_BYTES: usize = 264 << 10;
/// The usual size of the staging buffer, with room for an open batch on each source port. Its pages become resident
/// only as they are used.
const STAGING: usize = FLUSH_BYTES + SOURCE_PORTS * MAX_BATCH_BYTES;
const MAX_BATCHES: usize = 64;
const MAX_OVERSIZED: usize = 1024;
/// How far the staging buffer grows while the send buffer is full. Past that, what it holds is lost.
const MAX_STAGING: usize = 3 * STAGING;
/// A send buffer that takes nothing for this long is stalled. A link of 3 Mb/s frees the room of a full batch sooner,
/// and a QP with the usual timeout lasts longer.
const STALL: Duration = Duration::from_millis(200);
/// How long [`Sender::flush`] sleeps before it tries a full send buffer again.
const FLUSH_RETRY: Duration = Duration::from_millis(5);
/// When more routes than this refuse GSO, the cause is taken to be the interface.
const MAX_UNBATCHED: usize = 4;

/// Space at the end of a batch that the caller is writing datagrams into, and has yet to commit.
struct Reserved {
    batch: usize,
    bytes: Range<usize>,
    count: u16,
    source_qp: u32,
}

/// Where to write a datagram, and the fields of its headers that the ICRC covers and the sender chooses.
pub struct Room<'a> {
    /// The space for the datagrams, which is not zeroed.
    pub bytes: &'a mut [u8],
    /// The IPv4 identification of the first datagram. Zero on IPv6.
    pub identification: u16,
    pub source_port: u16,
    pub destination_port: u16,
}

/// Queues datagrams and sends them in batches. Each QP's datagrams stay in order, and none passes a MAD or is passed by
/// one. Datagrams that are still queued when the sender is dropped are lost.
pub struct Sender {
    view: Arc<View>,
    port: Arc<Port>,
    staging: Vec<u8>,
    /// Where in the staging buffer the newest batch starts.
    used: usize,
    /// The bytes committed since the last flush.
    queued: usize,
    batches: Vec<Batch>,
    /// Where each run of datagrams starts in the staging buffer, and the QP that sends it.
    datagrams: Vec<(usize, u32)>,
    /// The index of the source port for this sender's QPs that begin with a small packet.
    shared_port: usize,
    reserved: Option<Reserved>,
    outgoing: Outgoing,
    /// The batches that the last system call did not send, each with its position in that call.
    failures: Vec<(usize, io::Error)>,
    /// When the full send buffer last took a batch.
    blocked_since: Option<Instant>,
    /// The QPs that have had a datagram refused as too large for the path.
    oversized: VecDeque<u32>,
    /// How many datagrams the kernel has refused for any other reason, since the last [`Self::take_refused`].
    refused: u64,
    batch_limit: BatchLimit,
    /// Destinations whose route refuses GSO, as one through IPsec does.
    unbatched: Vec<IpAddr>,
}

impl Port {
    pub fn sender(self: &Arc<Self>) -> Sender {
        Sender::new(self.clone())
    }
}

impl Sender {
    pub(crate) fn new(port: Arc<Port>) -> Sender {
        Sender {
            view: port.view(),
            shared_port: port.source_ports.next_shared(),
            port,
            staging: Vec::new(),
            used: 0,
            queued: 0,
            batches: Vec::new(),
            datagrams: Vec::new(),
            reserved: None,
            outgoing: Outgoing::default(),
            failures: Vec::new(),
            blocked_since: None,
            oversized: VecDeque::new(),
            refused: 0,
            batch_limit: BatchLimit::of_this_kernel(),
            unbatched: Vec::new(),
        }
    }

    /// Returns room for one datagram of `len` bytes. Flushes first if the staging buffer is full.
    ///
    /// For a MAD, `source_qp` is [`GSI`], and `dest_qp` is what [`Addressee::qp`](crate::Addressee::qp) returns.
    #[inline]
    pub fn reserve(&mut self, route: &Route, dest_qp: u32, len: usize, source_qp: u32) -> Room<'_> {
        self.reserve_run(route, dest_qp, len, 1, source_qp)
    }

    /// As [`Self::reserve`], for as many datagrams, up to `most`, as fit the batch of the first.
    #[inline]
    pub fn reserve_run(
        &mut self,
        route: &Route,
        dest_qp: u32,
        len: usize,
        most: u16,
        source_qp: u32,
    ) -> Room<'_> {
        self.discard_reserved();
        let range = range_of(dest_qp);
        let ports @ (source_port, destination_port) = match self.batches.last() {
            Some(last) if last.source_qp == source_qp && last.leads_to(route, range) => {
                (last.source_port, last.destination_port)
            }
            _ => self.ports(route, range, len, source_qp),
        };
        // A datagram may pass what leaves from other ports, but not a MAD.
        let cannot_pass = |batch: &Batch| batch.source_port == source_port || batch.source_qp == GSI;
        let index = match self.batches.iter().rposition(cannot_pass) {
            Some(index) if source_qp != GSI && self.batches[index].admits(route, range, len) => index,
            _ => self.start_batch(route, ports, source_qp, range, len),
        };
        let batch = &self.batches[index];
        let count = batch.room_for(len, most);
        let bytes = batch.bytes.end..batch.bytes.end + len * usize::from(count);
        self.reserved = Some(Reserved { batch: index, bytes: bytes.clone(), count, source_qp });
        let identification = if route.destination.is_ipv4() { batch.count } else { 0 };
        Room { bytes: &mut self.staging[bytes], identification, source_port, destination_port }
    }

    #[inline]
    fn discard_reserved(&mut self) {
        if self.reserved.take().is_some() {
            self.batches.pop_if(|batch| batch.count == 0);
        }
    }

    /// The source port and the destination port of a datagram of `len` bytes for a QP in `range`.
    #[inline]
    fn ports(&mut self, route: &Route, range: u16, len: usize, source_qp: u32) -> (u16, u16) {
        self.port.update(&mut self.view);
        let (view, member, shared) = (&*self.view, &*self.port.member, self.port.udp_port());
        let own = member.ports.of(member.first_range);
        if route.destination == route.source || view.is_local(route.destination) {
            return match is_ownable(range) {
                true => (own, member.ports.of(range)),
                // A connection request goes to this device itself, which finds its listener.
                false if view.socket_at(route.destination, own).is_some() => (own, own),
                false => (own, shared),
            };
        }
        match view.shared_socket(route.source).filter(|_| !view.link.loopback_only) {
            Some(_) if route.destination.is_multicast() => (shared, shared),
            Some(socket) => {
                let index = self.port.source_ports.index(source_qp, route.flow_label, len, self.shared_port);
                (socket.sender(index, self.port.has_gso()).local.port(), shared)
            }
            None => (own, shared),
        }
    }

    /// Adds an empty batch, and returns its index.
    #[inline]
    fn start_batch(
        &mut self,
        route: &Route,
        ports: (u16, u16),
        source_qp: u32,
        range: u16,
        len: usize,
    ) -> usize {
        let (source_port, destination_port) = ports;
        // Each batch is given room to grow to its full size, since short ones cost as much to send.
        let may_grow = source_qp != GSI && self.takes_gso(route, source_port);
        let room = if may_grow { self.batch_limit.bytes(len) } else { len };
        // A batch keeps that room until the next batch from its port, since QPs of several ports send in turn.
        if let Some(last) = self.batches.last_mut() {
            if last.source_port == source_port {
                last.close();
            }
            self.used = last.limit;
        }
        let is_full = self.queued + room > FLUSH_BYTES || self.batches.len() == MAX_BATCHES;
        if is_full || self.used + room > self.staging.len() {
            self.make_room(room);
        }
        self.batches.push(Batch {
            route: *route,
            source_port,
            destination_port,
            source_qp,
            range,
            segment_size: len,
            count: 0,
            bytes: self.used..self.used,
            limit: self.used + room,
            has_final_hop_limit: false,
        });
        self.batches.len() - 1
    }

    #[inline]
    fn takes_gso(&self, route: &Route, source_port: u16) -> bool {
        // The socket on RoCEv2's own port sends no checksum, which GSO needs.
        self.port.has_gso()
            && source_port != self.port.udp_port()
            && !route.destination.is_multicast()
            && !self.unbatched.contains(&route.destination)
    }

    #[inline(never)]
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

    /// The datagram last reserved, as it has been written.
    pub fn reserved(&self) -> &[u8] {
        self.reserved.as_ref().map_or(&[], |reserved| &self.staging[reserved.bytes.clone()])
    }

    /// Queues what was last reserved. Without this, the next `reserve` or `flush` discards it.
    #[inline]
    pub fn commit(&mut self) {
        let Some(Reserved { batch, bytes, count, source_qp }) = self.reserved.take() else { return };
        self.queued += bytes.len();
        self.datagrams.push((bytes.start, source_qp));
        let batch = &mut self.batches[batch];
        (batch.bytes.end, batch.count) = (bytes.end, batch.count + count);
        if bytes.len() < batch.segment_size {
            batch.close();
        }
    }

    /// Hands everything to the kernel, in order. What the kernel refuses is lost, counted and logged.
    ///
    /// Returns false if the send buffer is full. The rest is then kept for a later call, for a while.
    #[inline]
    pub fn try_flush(&mut self) -> bool {
        self.discard_reserved();
        self.batches.is_empty() || self.send_all()
    }

    /// As [`Self::try_flush`], but sleeps while the send buffer is full.
    #[inline]
    pub fn flush(&mut self) {
        while !self.try_flush() {
            self.wait_for_room();
        }
    }

    /// Returns the next QP that has had a datagram refused as too large for the path MTU.
    #[inline]
    pub fn take_oversized(&mut self) -> Option<u32> {
        self.oversized.pop_front()
    }

    /// How many datagrams the kernel has refused since the last call, apart from oversized ones.
    #[inline]
    pub fn take_refused(&mut self) -> u64 {
        std::mem::take(&mut self.refused)
    }

    fn send_all(&mut self) -> bool {
        self.port.update(&mut self.view);
        self.queued = 0;
        let mut next = 0;
        while next < self.batches.len() {
            let tried = self.send_from(next).unwrap_or_else(|error| {
                self.failures.push((0, error));
                1
            });
            if self.failures.is_empty() || !self.is_blocked(next..next + tried) {
                next += tried;
            } else if self.unblock() {
                next = 0;
            } else {
                return false;
            }
        }
        self.clear();
        true
    }

    /// Handles the failures among the batches just `tried`. Returns whether the send buffer is full, and then
    /// keeps only the batches that have yet to go.
    #[cold]
    fn is_blocked(&mut self, tried: Range<usize>) -> bool {
        let mut blocked = Vec::new();
        for (place, error) in std::mem::take(&mut self.failures) {
            match error.kind() {
                io::ErrorKind::WouldBlock => blocked.push(tried.start + place),
                _ => self.on_refusal(tried.start + place, error),
            }
        }
        if !blocked.is_empty() {
            self.keep(|batch| batch >= tried.end || blocked.contains(&batch));
        }
        !blocked.is_empty()
    }

    #[inline]
    fn clear(&mut self) {
        self.batches.clear();
        self.datagrams.clear();
        if self.blocked_since.take().is_some() {
            self.staging.truncate(STAGING);
        }
        self.used = 0;
    }

    #[cold]
    fn keep(&mut self, is_unsent: impl Fn(usize) -> bool) {
        let (before, mut places) = (self.batches.len(), 0..);
        self.batches.retain_mut(|batch| {
            batch.close();
            places.next().is_some_and(&is_unsent)
        });
        self.used = self.batches.last().map_or(0, |last| last.limit);
        self.datagrams.retain(|&(start, _)| start < self.used);
        if self.batches.len() < before {
            self.blocked_since = None;
        }
    }

    /// Acts on the full send buffer that blocks the first batch: replaces its socket, or after a stall drops all
    /// batches. Returns false if there is nothing to do but wait.
    #[cold]
    fn unblock(&mut self) -> bool {
        let is_stalled = self.blocked_since.get_or_insert_with(Instant::now).elapsed() >= STALL;
        let Batch { route, source_port, .. } = &self.batches[0];
        if self.view.socket_for(route, *source_port).is_ok_and(|socket| socket.unblock(is_stalled)) {
            self.blocked_since = Some(Instant::now());
            return true;
        }
        if is_stalled {
            self.give_up();
        }
        is_stalled
    }

    #[cold]
    fn give_up(&mut self) {
        for batch in 0..self.batches.len() {
            self.on_refusal(batch, io::Error::from_raw_os_error(libc::EAGAIN));
        }
        self.clear();
    }

    /// Sends the batch `first` and those after it that use the same socket. Returns how many it has tried.
    #[inline]
    fn send_from(&mut self, first: usize) -> io::Result<usize> {
        let (view, Batch { route, source_port, .. }) = (&*self.view, &self.batches[first]);
        if view.needs_tunnel(route.destination) {
            return self.send_in_tunnel(&self.batches[first]).map(|()| 1);
        }
        let socket = view.socket_for(route, *source_port)?;
        let shares_socket = |batch: &&Batch| {
            (batch.route.source, batch.source_port) == (route.source, *source_port)
                && view.reaches(batch.route.destination)
        };
        let count =
            1 + self.batches[first + 1..].iter().take(MAX_BATCHES - 1).take_while(shares_socket).count();
        let run = &mut self.batches[first..first + count];
        prevent_gro_merging(socket, run);
        let tried = match &*run {
            [batch] if !sys::has_ring() => batch
                .message_header(socket)
                .send(socket.raw(), &self.staging[batch.bytes.clone()])
                .map(|()| 1),
            run => {
                let messages = run.iter().map(|batch| (batch.message_header(socket), batch.bytes.clone()));
                self.outgoing.send(socket.raw(), &self.staging, messages, &mut self.failures)
            }
        }?;
        if let Some(mut egress) = socket.egress() {
            for (place, batch) in run[..tried].iter().enumerate() {
                if !self.failures.iter().any(|&(failed, _)| failed == place) {
                    egress.flows.charge(batch.route.destination, batch.bytes.len());
                }
            }
            egress.prune();
        }
        Ok(tried)
    }

    #[cold]
    fn send_in_tunnel(&self, batch: &Batch) -> io::Result<()> {
        let Batch { route, source_port, destination_port, segment_size, .. } = *batch;
        let Route { source, destination, traffic_class, hop_limit, .. } = route;
        let (source, bytes) = ((source, source_port).into(), &self.staging[batch.bytes.clone()]);
        let packet = Datagrams {
            source,
            destination,
            destination_port,
            traffic_class,
            hop_limit,
            segment_size,
            bytes,
            waited: Duration::ZERO,
            follows_overflow: false,
        };
        let outer = Route::new(Ipv4Addr::LOCALHOST.into(), tunnel::outer_group_of(destination));
        let socket = self.view.socket_for(&outer, source_port)?;
        socket
            .message_header(&outer, self.port.tunnel_port(), None)
            .send(socket.raw(), &tunnel::wrap(&packet))
    }

    #[cold]
    fn wait_for_room(&self) {
        if let Ok(socket) = self.view.socket_for(&self.batches[0].route, self.batches[0].source_port) {
            let mut fds = [libc::pollfd { fd: socket.raw(), events: libc::POLLOUT, revents: 0 }];
            sys::poll(&mut fds, Some(FLUSH_RETRY));
        }
    }

    #[cold]
    fn on_refusal(&mut self, batch: usize, mut error: io::Error) {
        let batch = self.batches[batch].clone();
        let Route { source, destination, .. } = batch.route;
        tracing::debug!(%source, %destination, count = batch.count, %error, "datagrams not sent");
        if batch.count > 1 && matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EIO)) {
            // On older kernels a segment over the MTU is EINVAL too. The first datagram, whose
            // identification is 0 either way, tells the causes apart.
            match self.send_first_alone(&batch) {
                Ok(()) => {
                    self.refused += u64::from(batch.count - 1);
                    if !self.batch_limit.learn_from(&batch) {
                        self.stop_batching(destination, &error);
                    }
                    return;
                }
                Err(alone) => error = alone,
            }
        }
        if error.raw_os_error() == Some(libc::EMSGSIZE) {
            // A shorter last datagram may have fitted.
            let full = batch.bytes.start..batch.bytes.end - batch.bytes.len() % batch.segment_size.max(1);
            for (_, qp) in self.datagrams.iter().filter(|(start, _)| full.contains(start)) {
                if self.oversized.len() < MAX_OVERSIZED && !self.oversized.contains(qp) {
                    self.oversized.push_back(*qp);
                }
            }
            return;
        }
        self.refused += u64::from(batch.count);
        // Two causes need no line here. A lost source address raises a GID change event, and a peer that the default
        // device cannot reach was warned of when its address was given.
        let has_lost_source = matches!(error.raw_os_error(), Some(libc::EADDRNOTAVAIL | libc::ENOTSOCK));
        if !has_lost_source && (self.view.reaches(destination) || destination.is_multicast()) {
            refusal::report(&batch.route, batch.destination_port, &error);
        }
    }

    fn stop_batching(&mut self, destination: IpAddr, error: &io::Error) {
        if self.unbatched.contains(&destination) {
            return;
        }
        if self.unbatched.len() == MAX_UNBATCHED {
            return self.port.give_up_gso(error);
        }
        self.unbatched.push(destination);
        refusal::report_gso(destination, error);
    }

    fn send_first_alone(&self, batch: &Batch) -> io::Result<()> {
        let socket = self.view.socket_for(&batch.route, batch.source_port)?;
        socket
            .message_header(&batch.route, batch.destination_port, None)
            .send(socket.raw(), &self.staging[batch.bytes.start..][..batch.segment_size])
    }
}

/// Chooses hop limits with which no GRO on the path renumbers the datagrams of `batches`.
#[inline]
fn prevent_gro_merging(socket: &UdpSocket, batches: &mut [Batch]) {
    if socket.local.is_ipv4()
        && socket.has_checksum()
        && let Some(mut egress) = socket.egress()
    {
        for batch in batches.iter_mut().filter(|batch| !batch.has_final_hop_limit) {
            let Route { destination, hop_limit, .. } = batch.route;
            batch.route.hop_limit =
                egress.flows.hop_limit(destination, hop_limit, batch.segment_size, batch.count);
            batch.has_final_hop_limit = true;
        }
    }
}
