//! Received datagrams, as this crate hands them to the device.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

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
    /// The time from their arrival at this host to their delivery. Zero if unknown.
    pub waited: Duration,
    /// Whether the socket has dropped something since its last delivery, as it does when its buffer is full.
    pub follows_overflow: bool,
}

/// [`Datagrams`] as a socket hands them over, with `waited` and `follows_overflow` still to be worked out.
#[derive(Clone, Copy)]
pub(crate) struct Received<'a> {
    pub datagrams: Datagrams<'a>,
    /// When the datagrams arrived, in nanoseconds of the wall clock.
    pub stamp: Option<u64>,
    /// How many messages the socket had dropped in all by then.
    pub drops: u32,
}

impl<'a> Datagrams<'a> {
    #[inline]
    pub fn segments(&self) -> std::slice::Chunks<'a, u8> {
        self.bytes.chunks(self.segment_size)
    }
}

/// Takes the datagrams that a port receives.
pub trait Sink {
    fn receive(&mut self, datagrams: Datagrams<'_>);
}

impl<F: FnMut(Datagrams<'_>)> Sink for F {
    #[inline]
    fn receive(&mut self, datagrams: Datagrams<'_>) {
        self(datagrams)
    }
}
