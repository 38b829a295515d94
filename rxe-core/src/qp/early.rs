//! Buffers out-of-order packets in bounded memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{Cx, Packet, SocketState};
use crate::wire::Header;
use crate::{Instant, Route};

/// The most memory for all of a device's out-of-order packets. Two paths' worth of packets arrive behind a
/// gap before it is filled, so this suffices for 10 Gb/s over 25 ms, or 100 Gb/s over 2.5 ms. What does not
/// fit is resent.
pub(super) const SELECTIVE_BYTES: usize = 64 << 20;
/// The lower limit for a go-back-N sender. It resends these packets anyway, so they only help against
/// reordering.
pub(super) const GO_BACK_BYTES: usize = 2 << 20;

pub(super) struct Early {
    route: Route,
    pub header: Header,
    payload: Box<[u8]>,
    pub arrival: Instant,
    /// The device's total of such memory, which is reduced when this is dropped.
    bytes: Arc<AtomicUsize>,
}

impl Early {
    /// Copies `packet`, unless that would take the device's out-of-order packets past `most_bytes`.
    pub fn hold(packet: &Packet<'_>, most_bytes: usize, cx: &Cx<'_>) -> Option<Self> {
        let (bytes, size) = (&cx.path.early_bytes, Self::size(packet.payload));
        bytes
            .fetch_update(Relaxed, Relaxed, |used| Some(used + size).filter(|&used| used <= most_bytes))
            .ok()?;
        let (route, header, payload) = (*packet.route, packet.header, packet.payload.into());
        Some(Self { route, header, payload, arrival: cx.now, bytes: bytes.clone() })
    }

    fn size(payload: &[u8]) -> usize {
        size_of::<Self>() + payload.len()
    }

    pub fn packet(&self) -> Packet<'_> {
        let (route, socket) = (&self.route, SocketState::default());
        Packet { route, identification: 0, len: 0, header: self.header, payload: &self.payload, socket }
    }
}

impl Drop for Early {
    fn drop(&mut self) {
        self.bytes.fetch_sub(Self::size(&self.payload), Relaxed);
    }
}
