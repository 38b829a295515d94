//! Which source port a QP sends from.
//!
//! Switches, bonds and NIC queues tell flows apart by their ports, so QPs are spread over several. But one GSO send
//! has one port, and small messages are fast only because many QPs share a send. So a QP's first packet decides:
//! after a large one its number chooses the port, and after a small one it has the port of its [`Sender`].
//! A program that gives a flow label decides for itself: the label alone chooses the port, as on cards and kernel rxe.
//!
//! [`Sender`]: crate::Sender

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicUsize};

use crate::socket::SOURCE_PORTS;
use crate::{GSI, QP_RANGE};

/// A datagram of this many bytes counts as large. A full packet on a 1500-byte Ethernet link is just above it.
const LARGE: usize = 1024;

const FLOW_LABEL_MASK: u32 = 0xf_ffff;

const UNDECIDED: u8 = 0;
const SHARES: u8 = 1;
const SPREADS: u8 = 2;

pub(crate) struct SourcePorts {
    /// What each QP's first packet has decided, indexed by the QP's number within its range. QPs of two ranges may
    /// share an entry, but it never changes, so each still keeps its port.
    decisions: Box<[AtomicU8]>,
    senders: AtomicUsize,
}

impl SourcePorts {
    pub fn new() -> SourcePorts {
        SourcePorts { decisions: (0..QP_RANGE).map(|_| UNDECIDED.into()).collect(), senders: 0.into() }
    }

    /// Returns the index of the port that a new sender's QPs share. Senders get the ports in turn.
    pub fn next_shared(&self) -> usize {
        self.senders.fetch_add(1, Relaxed) % SOURCE_PORTS
    }

    /// Returns the index of the port of `qp`, which is about to send `len` bytes.
    #[inline]
    pub fn index(&self, qp: u32, flow_label: u32, len: usize, shared: usize) -> usize {
        // QP 1 sends the MADs of all connections, and keeps one port for them.
        if flow_label & FLOW_LABEL_MASK != 0 && qp != GSI {
            return index_of_label(flow_label & FLOW_LABEL_MASK);
        }
        let entry = &self.decisions[(qp % QP_RANGE) as usize];
        if entry.load(Relaxed) == UNDECIDED {
            _ = entry.compare_exchange(
                UNDECIDED,
                if len < LARGE && qp != GSI { SHARES } else { SPREADS },
                Relaxed,
                Relaxed,
            );
        }
        if entry.load(Relaxed) == SHARES { shared } else { qp as usize % SOURCE_PORTS }
    }
}

/// Folds a flow label as Linux's `rdma_flow_label_to_udp_sport` does, and then down to our few ports. So labels that
/// share a port on a card share one here, and labels that count up in steps of a power of two get different ones.
#[inline]
fn index_of_label(flow_label: u32) -> usize {
    const PORT_BITS: u32 = 14;
    let port = ((flow_label % (1 << PORT_BITS)) ^ (flow_label >> PORT_BITS)) as usize;
    let shifts = (0..PORT_BITS).step_by(SOURCE_PORTS.ilog2() as usize);
    shifts.fold(0, |index, shift| index ^ (port >> shift)) % SOURCE_PORTS
}
