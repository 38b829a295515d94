//! Finding a socket's index in its `SO_REUSEPORT` group, which the kernel does not tell.
//!
//! The steering program sends a probe to the index that it names. A socket sends probes to its own
//! address for 0, 1, 2... and the first to come back names its index. Later ones may come back too,
//! since the kernel hashes an index beyond the end of the group.

use std::sync::Arc;

use super::steering::{PROBE_INDEX, word};
use crate::Route;
use crate::socket::UdpSocket;
use crate::sys::Envelope;

/// A BTH opcode left to manufacturers.
const OPCODE: u8 = 0xff;
const SECRET: usize = PROBE_INDEX + 4;
const ROUND: usize = SECRET + 4;
const LEN: usize = ROUND + 4;

pub(super) struct Prober {
    pub socket: Arc<UdpSocket>,
    /// Tells this socket's probes from its neighbours', and from forged ones.
    secret: u32,
    sent: u32,
    answered: u32,
}

impl Prober {
    pub fn new(socket: Arc<UdpSocket>) -> Prober {
        Prober { socket, secret: super::random() as u32, sent: 0, answered: 0 }
    }

    /// Tries the indexes below `expected`, and more after each round that got no answer.
    pub fn send(&mut self, expected: usize) {
        let count = (expected << (self.sent - self.answered).min(4)) as u32;
        self.sent = self.sent.saturating_add(1);
        let local = self.socket.local;
        // Any hop limit will do, so the socket's is left for real traffic to choose.
        let route = Route::new(local.ip(), local.ip());
        let envelope = Envelope::new(&route, local.port(), self.socket.ifindex, route.hop_limit, None);
        let mut probe = [0; LEN];
        probe[0] = OPCODE;
        for index in 0..count {
            for (at, value) in [(PROBE_INDEX, index), (SECRET, self.secret), (ROUND, self.sent)] {
                probe[at..][..4].copy_from_slice(&value.to_be_bytes());
            }
            if let Err(error) = envelope.send(self.socket.raw(), &probe) {
                return tracing::debug!(%local, %error, "cannot probe");
            }
        }
    }

    /// The socket's index, if `probe` is the first of its round to come back.
    pub fn index_from(&mut self, probe: &[u8]) -> Option<u16> {
        let round = word(probe, ROUND)?;
        if word(probe, SECRET)? != self.secret || round <= self.answered || round > self.sent {
            return None;
        }
        self.answered = round;
        word(probe, PROBE_INDEX)?.try_into().ok()
    }
}
