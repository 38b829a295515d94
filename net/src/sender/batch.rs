//! One GSO send.

use std::ops::Range;

use crate::Route;
use crate::socket::UdpSocket;
use crate::sys::{self, MessageHeader};

/// An IPv6 header and a UDP header.
const HEADERS: usize = 40 + 8;
/// The largest UDP payload that older kernels take on both IPv4 and IPv6.
pub(super) const MAX_BATCH_BYTES: usize = 65_535 - HEADERS;
const MAX_SEGMENTS: usize = 64;

/// How large a batch the kernel takes.
#[derive(Clone, Copy)]
pub(super) struct BatchLimit {
    /// Before Linux 5.16 the headers count towards the size of 64 segments.
    counted_headers: usize,
}

impl BatchLimit {
    pub fn of_this_kernel() -> BatchLimit {
        BatchLimit { counted_headers: if sys::kernel_version() < Some((5, 16)) { HEADERS } else { 0 } }
    }

    /// Adopts the older limit if that explains why `batch` was refused, since a release may not say what a kernel
    /// does. Returns whether it did.
    pub fn learn_from(&mut self, batch: &Batch) -> bool {
        let older = BatchLimit { counted_headers: HEADERS };
        let explains = batch.bytes.len() > older.bytes(batch.segment_size);
        if explains {
            *self = older;
        }
        explains
    }

    #[inline]
    pub fn bytes(self, segment_size: usize) -> usize {
        let segments = segment_size.saturating_mul(MAX_SEGMENTS).saturating_sub(self.counted_headers);
        segments.min(MAX_BATCH_BYTES).max(segment_size)
    }
}

/// Datagrams that leave in one message.
#[derive(Clone)]
pub(super) struct Batch {
    pub route: Route,
    pub source_port: u16,
    pub destination_port: u16,
    /// The QP that sends the batch's first datagram.
    pub source_qp: u32,
    /// The range of the destination QPs' numbers.
    pub range: u16,
    pub segment_size: usize,
    pub count: u16,
    pub bytes: Range<usize>,
    /// The offset in the staging buffer up to which the batch may grow.
    pub limit: usize,
    /// Set once the hop limit in `route` has been adjusted to prevent GRO merging, which a second try must not repeat.
    pub has_final_hop_limit: bool,
}

impl Batch {
    /// Whether a datagram may be added. The receiving kernel steers a batch whole, so all of it must be for one
    /// process.
    #[inline]
    pub fn admits(&self, route: &Route, range: u16, len: usize) -> bool {
        self.bytes.end + len <= self.limit
            && (1..=self.segment_size).contains(&len)
            && self.leads_to(route, range)
    }

    #[inline]
    pub fn leads_to(&self, route: &Route, range: u16) -> bool {
        self.range == range && self.route == *route
    }

    /// Returns how many datagrams of `len` bytes fit, up to `most`. The caller has checked that one does.
    #[inline]
    pub fn room_for(&self, len: usize, most: u16) -> u16 {
        let left = self.limit - self.bytes.end;
        if most > 1 && len == self.segment_size { most.min((left / len) as u16) } else { 1 }
    }

    #[inline]
    pub fn close(&mut self) {
        self.limit = self.bytes.end;
    }

    #[inline]
    pub fn message_header(&self, socket: &UdpSocket) -> MessageHeader {
        let segment_size = (self.count > 1).then_some(self.segment_size as u16);
        socket.message_header(&self.route, self.destination_port, segment_size)
    }
}
