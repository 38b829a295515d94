//! Where a lane's packets go: sockets, or a simulated network.

use rxe_core::Qpn;
use rxe_core::wire::Wire;

pub trait Link: Wire {
    /// Sends all that is queued, in order. Returns false if some has to wait for room in a send buffer.
    fn flush(&mut self) -> bool;

    /// Returns a QP that has sent a packet too large for its path, if there is one.
    fn take_oversized(&mut self) -> Option<Qpn>;

    /// Returns how many packets the host has refused to send since the last call, apart from oversized ones.
    fn take_refused(&mut self) -> u64 {
        0
    }
}
