//! A peer is one receiving process. All QPs to it, in every lane, share its window and round trip.
//!
//! Plain Ethernet has no flow control, and the peer has one socket buffer for all its QPs. So every
//! request takes room in the window first, be it new, a probe or a retry. The one exception is a
//! single packet now and then while the window is full and nothing is answered.

mod buffer;
mod flights;
mod path;
mod ping;
mod round_trip;
mod silence;
mod window;

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;

use buffer::{BufferShare, Sharers};
use flights::Flights;
pub(crate) use flights::{FlightId, Load};
pub use path::PathId;
pub(crate) use path::{Class, Path};
pub use ping::Ping;
use round_trip::RoundTrip;
use silence::Silence;
use urxe_route::QP_RANGE;
use window::Window;
pub(crate) use window::{gso_send, packet_cost};

use crate::{Instant, Interval, Qpn, Share, Shared, WeakMap};

/// Retries that have failed before go in bursts of this many, this far apart: 10,000 a second.
const RETRY_BURST: u32 = 8;
const RETRY_BURST_INTERVAL: Interval = Interval::from_micros(800);
/// What a ping takes of the window.
const PING_COST: u32 = 1024;

/// Tells peers apart: an address, and a range of QP numbers there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct PeerId(IpAddr, u32);

impl PeerId {
    pub fn of(address: IpAddr, qpn: Qpn) -> Self {
        Self(address, qpn.get() / QP_RANGE)
    }
}

/// All peers of a device.
pub struct Peers {
    peers: WeakMap<PeerId, dyn Shared<Peer>>,
    hosts: WeakMap<IpAddr, Sharers>,
    own_socket: Arc<Sharers>,
    most_window: u64,
    share: Share<Peer>,
}

impl Peers {
    pub fn new(most_window: u64, share: Share<Peer>) -> Self {
        let (peers, hosts, own_socket) = Default::default();
        Self { peers, hosts, own_socket, most_window, share }
    }

    pub(crate) fn get(&mut self, id: PeerId) -> Arc<dyn Shared<Peer>> {
        let new = || {
            let (host, ()) = self.hosts.get_or_insert(id.0, Arc::default);
            (self.share)(Peer::new(self.most_window, host, self.own_socket.clone())).into()
        };
        self.peers.get_or_insert(id, new).0
    }
}

/// What a QP would send if it had the turn.
#[derive(Clone, Copy)]
pub(crate) struct Demand {
    pub cost: u64,
    /// What a full GSO send of such packets would cost.
    pub gso_send: u32,
    pub load: Load,
}

impl Demand {
    /// A probe's or a retry's.
    pub fn one_packet(cost: u32) -> Self {
        Self { cost: cost.into(), gso_send: window::GSO_SEND, load: Load::Requests }
    }
}

/// Leave to send one flight.
#[derive(Clone, Copy, Default)]
pub(crate) struct Grant {
    pub flight: FlightId,
    /// What the flight has been charged.
    pub cost: u32,
    /// How much it may send. It may overshoot to end a message, and always gets one packet.
    pub turn: u32,
    /// Whether the window is so full that an ACK is needed soon.
    pub is_crowded: bool,
    /// A ping is to follow it.
    pub ping: Option<FlightId>,
}

pub struct Peer {
    window: Window,
    flights: Flights,
    round_trip: RoundTrip,
    silence: Silence,
    /// A process with very many QPs has several ranges, and nothing on the wire tells which. So the
    /// peers at one address divide a buffer's worth among those in use.
    host: BufferShare,
    /// Likewise, the responses to READs from all peers come to our one socket.
    own_socket: BufferShare,
    /// The lanes' paths that wait for room, in order, each with its [`Demand::gso_send`].
    waiting: VecDeque<(PathId, u32)>,
    /// Room that is set aside for paths whose wait is over.
    set_aside: Vec<(PathId, u32)>,
    next_retry_burst: Instant,
    qps: u32,
}

/// Sending.
impl Peer {
    fn new(most_window: u64, host: Arc<Sharers>, own_socket: Arc<Sharers>) -> Self {
        let (flights, round_trip, silence, waiting, set_aside, next_retry_burst, qps) = Default::default();
        let (window, host, own_socket) =
            (Window::new(most_window), BufferShare::new(host), BufferShare::new(own_socket));
        Self {
            window,
            flights,
            round_trip,
            silence,
            host,
            own_socket,
            waiting,
            set_aside,
            next_retry_burst,
            qps,
        }
    }

    /// Gives `path` a turn. Without one it is woken when there is room, or may ask again at the time given.
    /// `timeout` is the shortest of its QPs'.
    #[inline]
    fn take(
        &mut self,
        path: PathId,
        class: Class,
        demand: Demand,
        timeout: Interval,
        now: Instant,
    ) -> Result<Grant, Instant> {
        let size = self.size(demand.load == Load::Responses);
        let mut turn = window::turn(size, demand.gso_send);
        let has_room =
            self.take_set_aside(path, demand.cost) || self.waiting.is_empty() && self.used() < size;
        let mut pings = false;
        if !has_room || class.is_paced() {
            let next_probe = self.silence.next_probe(self.round_trip.probe_delay(now, timeout), timeout);
            // A peer's only QP asks better with a packet of its own.
            pings = next_probe <= now && self.qps > 1;
            if next_probe <= now {
                self.silence.probed(now);
            } else if !has_room {
                let is_new = self.waiting.iter().all(|&(other, _)| other != path);
                self.waiting.extend(is_new.then_some((path, demand.gso_send)));
                return Err(next_probe);
            }
            turn = if has_room { turn } else { 1 };
        }
        self.silence.sent(now, timeout);
        let cost = demand.cost.min(turn.into()) as u32;
        let flight = self.flights.add(cost, demand.load);
        let is_crowded = 2 * self.used() > size || !self.waiting.is_empty();
        Ok(Grant {
            flight,
            cost,
            turn,
            is_crowded,
            ping: pings.then(|| self.flights.add(PING_COST, Load::Unclaimed)),
        })
    }

    #[inline]
    fn size(&self, is_reading: bool) -> u64 {
        self.window.size(self.host.sharers().max(if is_reading { self.own_socket.sharers() } else { 1 }))
    }

    #[inline]
    fn used(&self) -> u64 {
        self.flights.cost() + self.set_aside.iter().map(|&(_, room)| u64::from(room)).sum::<u64>()
    }

    #[inline]
    fn take_set_aside(&mut self, path: PathId, cost: u64) -> bool {
        let Some(place) = self.set_aside.iter().position(|&(owner, _)| owner == path) else { return false };
        match u64::from(self.set_aside[place].1).saturating_sub(cost) {
            0 => _ = self.set_aside.swap_remove(place),
            left => self.set_aside[place].1 = left as u32,
        }
        true
    }

    /// `path` has no more to send.
    fn leave(&mut self, path: PathId) {
        self.waiting.retain(|&(other, _)| other != path);
        self.set_aside.retain(|&(other, _)| other != path);
    }

    /// Gives the time from which a lane may send a burst of retries. Lanes get theirs in turn.
    fn reserve_retry_burst(&mut self, now: Instant) -> Instant {
        let start = self.next_retry_burst.max(now);
        self.next_retry_burst = start + RETRY_BURST_INTERVAL;
        start
    }

    /// Follows every change: hands what room there is to those that wait, and adds them to `woken`.
    #[inline]
    fn hand_out(&mut self, woken: &mut Vec<PathId>) {
        let is_reading = self.flights.has(Load::Responses);
        self.host.set(is_reading || self.flights.has(Load::Requests));
        self.own_socket.set(is_reading);
        while let Some(&(path, gso_send)) = self.waiting.front()
            && self.used() < self.size(is_reading)
        {
            self.waiting.pop_front();
            self.set_aside.push((path, window::turn(self.size(is_reading), gso_send)));
            woken.push(path);
        }
    }
}

/// What answers, and their absence, tell.
impl Peer {
    #[inline]
    pub(crate) fn answered(&mut self, now: Instant) {
        self.silence.answered(now);
    }

    /// The peer has read a flight, and so all that was sent before it.
    #[inline]
    pub(crate) fn has_read(&mut self, flight: FlightId) {
        self.flights.remove_through(flight);
    }

    /// A flight needs its room no longer, which says nothing of others.
    pub(crate) fn release(&mut self, flight: FlightId) {
        self.flights.remove(flight);
    }

    pub(crate) fn disown(&mut self, flight: FlightId) {
        self.flights.disown(flight);
    }

    pub(crate) fn set_cost(&mut self, flight: FlightId, cost: u32) {
        self.flights.set_cost(flight, cost);
    }

    #[inline]
    pub(crate) fn acknowledged(&mut self, cost: u64, round_trip: Option<Interval>) {
        self.window.grow(cost);
        round_trip.into_iter().for_each(|sample| self.round_trip.sample(sample));
    }

    pub(crate) fn ping_answered(&mut self, ping: FlightId, now: Instant) {
        self.answered(now);
        // What it has read and left unanswered is no sign of congestion, but more of the kind may follow.
        if self.flights.remove_through(ping) > 1 {
            self.round_trip.note_loss(now);
        }
    }

    pub(crate) fn congested(&mut self, now: Instant) {
        self.window.cut(now, self.round_trip.smoothed());
    }

    pub(crate) fn lost(&mut self, now: Instant) {
        self.round_trip.note_loss(now);
        self.congested(now);
    }

    pub(crate) fn silent_for(&self, now: Instant) -> Interval {
        self.silence.length(now)
    }
}
