//! Who may send to a peer, how much, and when.

use super::{Class, FlightId, Load, PathId, Peer, Size};
use crate::inspect::Limit;
use crate::{Instant, Interval, Mtu};

/// Retries that have already failed are sent in bursts of this many, `RETRY_BURST_INTERVAL` apart: 10,000 a
/// second.
pub(super) const RETRY_BURST: u32 = 8;
const RETRY_BURST_INTERVAL: Interval = Interval::from_micros(800);
/// One flight of up to this size, and up to an eighth of the congestion window, may bypass the windows and
/// the pacer. So a lone small message is sent at once.
const EXPEDITED_BYTES: u64 = 1500;
const PING_SIZE: Size = Size { wire: 322, buffer: 1024 };

/// What a QP would send if it had the turn.
#[derive(Clone, Copy)]
pub(crate) struct Demand {
    pub size: Size,
    /// The size of the first packet.
    pub packet: Size,
    pub mtu: Mtu,
}

/// Permission to send one flight.
#[derive(Clone, Copy, Default)]
pub(crate) struct Grant {
    pub flight: FlightId,
    /// The size that has been charged to the window for the flight.
    pub size: Size,
    /// How much the QP may send. It may overshoot to finish a message, and can always send one packet.
    pub turn: Size,
    pub window: Size,
    /// True if the window is so full that an ACK is needed soon.
    pub is_crowded: bool,
    /// A ping to send after the flight.
    pub ping: Option<FlightId>,
    /// True if a hello must be sent after the flight.
    pub hello: bool,
}

impl Peer {
    /// Grants `path` a turn, or returns the time at which it may ask again. A refused path is also woken when
    /// there is room. `timeout` is the shortest of its QPs' timeouts.
    #[inline]
    pub(super) fn take(
        &mut self,
        path: PathId,
        class: Class,
        demand: Demand,
        timeout: Interval,
        now: Instant,
    ) -> Result<Grant, Instant> {
        let load = class.load();
        let (direction, line) = (&mut self.directions[load], &mut self.lines[load]);
        let (sharers, in_flight) = (self.buffers[load].sharers(), self.flights.size(load));
        let (window, gso_send) = (direction.window(sharers), demand.packet.gso_send(demand.mtu));
        let used = in_flight + line.reserved_before(None);
        let mut has_room = line.has_reservation(path) || !line.has_waiting() && used.is_below(window);
        let mut turn = direction.turn(sharers, gso_send);
        let delay =
            has_room.then(|| direction.pacer.delay(line.reserved_before(Some(path)).wire, now)).flatten();
        if (!has_room || delay.is_some())
            && class.is_small()
            && demand.size.wire <= EXPEDITED_BYTES.min(window.wire / 8)
            && self.expedited[load].is_none_or(|flight| !self.flights.contains(flight))
        {
            (has_room, turn, self.expedited[load]) = (true, demand.size, Some(self.flights.next()));
        } else if let Some(at) = delay {
            line.reserve(path, turn);
            direction.note_limit(Limit::Congestion, now);
            return Err(at);
        }
        let mut pings = false;
        if !has_room || class.is_paced() {
            let next_probe = self.silence.next_probe(self.round_trip.probe_delay(now, timeout), timeout);
            // With one QP, its own packet shows whether the peer is alive, so no ping is sent.
            pings = next_probe <= now && self.qps > 1;
            if next_probe <= now {
                self.silence.probed(now);
            } else if !has_room {
                line.wait(path, gso_send);
                direction.pacer.pause();
                direction.note_limit(
                    if used.buffer < window.buffer { Limit::Congestion } else { Limit::Receiver },
                    now,
                );
                return Err(next_probe);
            }
            turn = if has_room { turn } else { Size::LEAST };
        }
        let size = demand.size.min(turn);
        line.draw(path, demand.size);
        direction.sent(size, in_flight, now);
        self.silence.sent(now, timeout);
        self.timeout = timeout;
        Ok(Grant {
            is_crowded: !((used + size) * 2).is_within(window) || line.has_waiting(),
            flight: self.flights.add(size, load),
            size,
            turn,
            window,
            ping: pings.then(|| self.add_ping(now)),
            hello: self.features.get().is_none() && self.hello_timer.take(now),
        })
    }

    /// Corrects a flight to the `size` that was really sent, of which `resent` packets were retransmissions.
    pub(crate) fn correct(&mut self, flight: FlightId, size: Size, resent: u64) {
        if let Some((load, counted)) = self.flights.resize(flight, size) {
            self.directions[load].correct(counted, size, self.flights.size(load), resent);
        }
    }

    /// Called when `path` has no more to send in the direction `load`.
    pub(super) fn leave(&mut self, path: PathId, load: Load) {
        self.lines[load].leave(path);
        self.directions[load].pacer.pause();
    }

    pub(super) fn add_ping(&mut self, now: Instant) -> FlightId {
        let flight = self.flights.add(PING_SIZE, Load::Requests);
        self.flights.disown(flight);
        self.ping = Some((flight, now));
        flight
    }

    /// Returns the time from which a lane may send a burst of retries. Lanes get theirs in turn.
    pub(super) fn reserve_retry_burst(&mut self, now: Instant) -> Instant {
        let start = self.next_retry_burst.max(now);
        self.next_retry_burst = start + RETRY_BURST_INTERVAL;
        start
    }

    /// Reserves any free room for the waiting paths, and adds them to `woken`. Called after every change.
    #[inline]
    pub(super) fn hand_out(&mut self, woken: &mut Vec<PathId>) {
        for load in Load::ALL {
            self.buffers[load].set(self.flights.is_awaited(load));
            let (direction, line, buffer) =
                (&self.directions[load], &mut self.lines[load], &self.buffers[load]);
            while line.has_waiting()
                && (self.flights.size(load) + line.reserved_before(None))
                    .is_below(direction.window(buffer.sharers()))
                && let Some((path, gso_send)) = line.pop_waiting()
            {
                line.reserve(path, direction.turn(buffer.sharers(), gso_send));
                woken.push(path);
            }
        }
    }
}
