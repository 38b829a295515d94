//! A peer is one receiving process. All QPs to it, in every lane, share its windows and its round trip.
//!
//! Plain Ethernet has no flow control, so every request, including a probe or a retry, must first pass three
//! limits:
//!
//! - congestion control ([`cubic`], [`slow_start`]) bounds what is in flight by what the path carries;
//! - flow control ([`flow`]) bounds what may lie unread in the receiver's socket buffer;
//! - the [`pacer`] spreads the window over its round trip.
//!
//! Each [`direction`] has its own set of these. Two things are exempt: one small message at a time, and an
//! occasional single packet while a window is full and nothing is answered.

mod answers;
mod buffer;
mod cubic;
mod direction;
mod feedback;
mod flights;
mod flow;
mod hello;
mod pacer;
mod path;
mod ping;
mod reorder_window;
mod response_pacer;
mod round_trip;
mod rounds;
mod silence;
mod size;
mod slow_start;
mod turns;
mod wait_queue;

use std::net::IpAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};

use buffer::{BufferShare, Sharers};
use direction::Direction;
pub(crate) use feedback::{Cause, Feedback, Loss, Sample};
use flights::Flights;
pub(crate) use flights::{FlightId, Load};
pub(crate) use hello::Features;
pub use hello::Hello;
use hello::HelloTimer;
pub use path::PathId;
pub(crate) use path::{Class, Path};
pub use ping::Ping;
use response_pacer::ResponsePacer;
pub(crate) use round_trip::RoundTrip;
use silence::Silence;
pub(crate) use size::Size;
pub(crate) use turns::{Demand, Grant};
use urxe_route::QP_RANGE;
use wait_queue::WaitQueue;

use crate::inspect::PeerSnapshot;
use crate::{Instant, Interval, Mtu, Qpn, Share, Shared, WeakMap};

/// Identifies a peer by its address and its range of QP numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct PeerId(IpAddr, u32);

impl PeerId {
    pub fn of(address: IpAddr, qpn: Qpn) -> Self {
        Self(address, qpn.get() / QP_RANGE)
    }
}

/// A management datagram that is for the transport, and not for the connection manager.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransportMad {
    Ping(Ping),
    Hello(Hello),
}

impl TransportMad {
    pub fn parse(mad: &[u8]) -> Option<Self> {
        Ping::parse(mad).map(Self::Ping).or_else(|| Hello::parse(mad).map(Self::Hello))
    }

    /// Returns a QP number of the process that the datagram is for.
    pub fn receiver(&self) -> Qpn {
        let (Self::Ping(Ping { receiver, .. }) | Self::Hello(Hello { receiver, .. })) = self;
        *receiver
    }
}

/// All peers of a device.
pub struct Peers {
    peers: WeakMap<PeerId, dyn Shared<Peer>>,
    hosts: WeakMap<IpAddr, Sharers>,
    own_socket: Arc<Sharers>,
    /// The memory used by buffered out-of-order packets from all peers.
    pub(crate) early_bytes: Arc<AtomicUsize>,
    pub(crate) receive_window: u64,
    share: Share<Peer>,
}

impl Peers {
    /// `receive_window` is how much of the device's socket buffer peers may fill. Each peer's own window is
    /// assumed to be the same until its hello says otherwise.
    pub fn new(receive_window: u64, share: Share<Peer>) -> Self {
        Self {
            peers: WeakMap::default(),
            hosts: WeakMap::default(),
            own_socket: Arc::default(),
            early_bytes: Arc::default(),
            receive_window,
            share,
        }
    }

    /// Returns a peer, creating it if needed. `mtu` is the path MTU of the QP that asks.
    pub(crate) fn get(&mut self, id: PeerId, mtu: Mtu) -> Arc<dyn Shared<Peer>> {
        let new = || {
            let (host, ()) = self.hosts.get_or_insert(id.0, Arc::default);
            (self.share)(Peer::new(mtu, self.receive_window, [host, self.own_socket.clone()])).into()
        };
        self.peers.get_or_insert(id, new).0
    }
}

/// The congestion and flow state for one peer process. Each array has an entry for each [`Load`].
pub struct Peer {
    directions: [Direction; 2],
    lines: [WaitQueue; 2],
    /// This peer's share of the two socket buffers. A process with very many QPs has several ranges, and so
    /// looks like several peers. Therefore the active peers at one address divide one buffer between them.
    /// Likewise, all peers' responses share our one socket.
    buffers: [BufferShare; 2],
    flights: Flights,
    /// The latest small message that was sent ahead of the windows and the pacer.
    expedited: [Option<FlightId>; 2],
    round_trip: RoundTrip,
    silence: Silence,
    /// The shortest timeout of the QPs in the lane that sent last.
    timeout: Interval,
    /// Set once the peer has proved to be urxe. Lanes read this without the peer's lock.
    features: Arc<OnceLock<Features>>,
    hello_timer: HelloTimer,
    /// The latest ping, and when it left.
    ping: Option<(FlightId, Instant)>,
    segment: u64,
    /// True if packets to the peer cross no network link.
    pub(crate) is_on_this_host: bool,
    response_pacer: Option<Box<ResponsePacer>>,
    next_retry_burst: Instant,
    qps: u32,
}

impl Peer {
    fn new(mtu: Mtu, receive_window: u64, sharers: [Arc<Sharers>; 2]) -> Self {
        let segment = cubic::segment(mtu);
        Self {
            directions: Load::ALL.map(|_| Direction::new(segment, receive_window)),
            lines: Default::default(),
            buffers: sharers.map(BufferShare::new),
            flights: Flights::default(),
            expedited: [None; 2],
            round_trip: RoundTrip::default(),
            silence: Silence::default(),
            timeout: Interval::ZERO,
            features: Arc::default(),
            hello_timer: HelloTimer::default(),
            ping: None,
            segment,
            is_on_this_host: false,
            response_pacer: None,
            next_retry_burst: Instant::default(),
            qps: 0,
        }
    }

    pub(crate) fn inspect(&self, PeerId(address, range): PeerId, now: Instant) -> PeerSnapshot {
        let micros = |time: Interval| self.round_trip.is_known().then(|| time.as_nanos().div_ceil(1000));
        let [send, read] = Load::ALL.map(|load| {
            self.directions[load].inspect(
                self.flights.size(load),
                self.buffers[load].sharers(),
                &self.round_trip,
                now,
            )
        });
        PeerSnapshot {
            address,
            first_qpn: range * QP_RANGE,
            qps: self.qps,
            selective: self.features.get().is_some(),
            rtt_us: micros(self.round_trip.smoothed()),
            min_rtt_us: micros(self.round_trip.least()),
            send,
            read,
        }
    }
}
