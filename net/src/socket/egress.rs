//! Tells a send buffer that is full of packets for dead hosts from one that waits for the NIC.
//!
//! A packet that waits for ARP stays charged to its socket for seconds, and two dead hosts can hold all of a stock
//! buffer. Nothing takes such packets back, so the socket is replaced by a new one on the same port. A buffer that
//! waits for the NIC must not be replaced, since it is what keeps senders from overflowing the NIC's queue.

use std::time::{Duration, Instant};

use super::flows::Flows;
use super::resolution::Unresolved;
use crate::netlink::Address;

/// How long the finding that a buffer waits for the NIC is trusted. Reading the neighbour table takes tens of
/// microseconds, and a busy link fills the buffer thousands of times a second.
const FINDING_LIFETIME: Duration = Duration::from_millis(10);
/// With more destinations than this, those with no packets waiting for ARP are forgotten.
const MAX_DESTINATIONS: usize = 4096;

/// The state of a socket that sends to other hosts.
#[derive(Debug)]
pub(crate) struct Egress {
    pub flows: Flows,
    source: Address,
    /// `SO_SNDBUF` as the kernel reports it.
    buffer: usize,
    /// When the buffer was last found to wait for the NIC.
    cleared_at: Option<Instant>,
}

impl Egress {
    pub(super) fn new(source: Address, buffer: usize) -> Egress {
        Egress { flows: Flows::default(), source, buffer, cleared_at: None }
    }

    /// Whether packets that wait for address resolution may hold more than half of the buffer.
    pub(super) fn is_held_by_dead_hosts(&mut self) -> bool {
        let is_known = self.cleared_at.is_some_and(|at| at.elapsed() < FINDING_LIFETIME);
        if is_known || self.flows.total_charge() <= self.buffer / 2 {
            return false;
        }
        self.clear_resolved();
        let is_held = self.flows.total_charge() > self.buffer / 2;
        self.cleared_at = (!is_held).then(Instant::now);
        is_held
    }

    /// Keeps the table of destinations from growing for ever.
    #[inline]
    pub fn prune(&mut self) {
        if self.flows.destinations() > MAX_DESTINATIONS {
            self.clear_resolved();
            self.flows.forget_uncharged();
            if self.flows.destinations() > MAX_DESTINATIONS / 2 {
                self.flows = Flows::default();
            }
        }
    }

    #[cold]
    fn clear_resolved(&mut self) {
        match Unresolved::on_interface_of(self.source) {
            Ok(mut unresolved) => self.flows.keep_charges(|destination| unresolved.holds_up(destination)),
            Err(error) => {
                tracing::debug!(%error, "cannot read the neighbour table");
                self.flows.keep_charges(|_| false);
            }
        }
    }
}
