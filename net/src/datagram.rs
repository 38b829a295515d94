//! What crosses the boundary between this crate and the device.

use std::net::{IpAddr, SocketAddr};

/// One datagram, or a GRO batch of them.
#[derive(Clone, Copy, Debug)]
pub struct Datagrams<'a> {
    pub source: SocketAddr,
    pub destination: IpAddr,
    pub destination_port: u16,
    pub traffic_class: u8,
    pub hop_limit: u8,
    /// The length of each datagram but the last, which may be shorter. Never zero.
    pub segment_size: usize,
    pub bytes: &'a [u8],
}

impl<'a> Datagrams<'a> {
    #[inline]
    pub fn segments(&self) -> std::slice::Chunks<'a, u8> {
        self.bytes.chunks(self.segment_size)
    }
}

pub trait Sink {
    fn receive(&mut self, datagrams: Datagrams<'_>);
}

impl<F: FnMut(Datagrams<'_>)> Sink for F {
    #[inline]
    fn receive(&mut self, datagrams: Datagrams<'_>) {
        self(datagrams)
    }
}
