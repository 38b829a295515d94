//! Passes a lane's outgoing packets to the sockets.

use std::sync::Arc;

use rxe_core::wire::{Header, Room, Wire};
use rxe_core::{Qpn, Route};
use urxe_net::{Port, Sender};

use crate::adapter::Link;

pub struct SocketWire {
    sender: Sender,
}

impl SocketWire {
    pub fn new(port: &Arc<Port>) -> Self {
        Self { sender: port.sender() }
    }

    pub fn reserved(&self) -> &[u8] {
        self.sender.reserved()
    }
}

#[inline]
fn room(
    urxe_net::Room { bytes, identification, source_port, destination_port }: urxe_net::Room<'_>,
) -> Room<'_> {
    Room { bytes, identification, source_port, destination_port }
}

impl Wire for SocketWire {
    fn reserve(&mut self, route: &Route, dest_qp: Qpn, len: usize, sender: Qpn) -> Room<'_> {
        room(self.sender.reserve(route, dest_qp.get(), len, sender.get()))
    }

    fn reserve_run(&mut self, route: &Route, first: &Header, len: usize, most: u32, sender: Qpn) -> Room<'_> {
        room(self.sender.reserve_run(route, first.dest_qp.get(), len, most as u16, sender.get()))
    }

    fn commit(&mut self) {
        self.sender.commit();
    }
}

impl Link for SocketWire {
    fn flush(&mut self) -> bool {
        self.sender.try_flush()
    }

    fn take_oversized(&mut self) -> Option<Qpn> {
        self.sender.take_oversized().map(Qpn::new)
    }

    fn take_refused(&mut self) -> u64 {
        self.sender.take_refused()
    }
}
