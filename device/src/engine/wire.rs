//! From the protocol to the sockets.

use std::sync::Arc;

use rxe_core::wire::Wire;
use rxe_core::{Qpn, Route};
use urxe_net::{Port, Sender};

pub(crate) struct SocketWire(Sender);

impl SocketWire {
    pub fn new(port: &Arc<Port>) -> Self {
        Self(port.sender())
    }
}

impl Wire for SocketWire {
    fn reserve(&mut self, route: &Route, dest_qp: Qpn, len: usize, sender: Qpn) -> (&mut [u8], u16) {
        let &Route { source, destination, traffic_class, hop_limit } = route;
        self.0.reserve(
            &urxe_net::Route { source, destination, traffic_class, hop_limit },
            dest_qp.get(),
            len,
            sender.get(),
        )
    }

    fn commit(&mut self) {
        self.0.commit();
    }

    fn flush(&mut self) {
        self.0.flush();
    }

    fn take_oversized(&mut self) -> Option<Qpn> {
        self.0.take_oversized().map(Qpn::new)
    }
}
