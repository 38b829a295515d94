//! Updates congestion and flow control from a peer's answers, or from their absence.

use super::response_pacer::ResponsePacer;
use super::{Features, Feedback, FlightId, Load, Peer, Sample, Size};
use crate::{Instant, Interval};

/// The least time between two pings that measure the round trip for a [`ResponsePacer`].
const PING_INTERVAL: Interval = Interval::from_millis(1000);
/// On one host, a longer least round trip only shows that the peer has never caught up with its socket. Taken for the
/// path's, it would widen the flow window, and that would lengthen the peer's backlog until its socket overflows.
const LONGEST_LOCAL_PATH: Interval = Interval::from_micros(100);

impl Peer {
    #[inline]
    pub(crate) fn answered(&mut self, now: Instant) {
        self.silence.answered(now);
        self.hello_timer.heard();
    }

    /// Applies `feedback`, and leaves it empty.
    #[inline]
    pub(crate) fn update(&mut self, feedback: &mut Feedback, now: Instant) {
        if let Some(sample) = feedback.sample.take() {
            self.sample(sample, now);
        }
        if let Some(estimate) = feedback.estimate.take() {
            self.round_trip.estimate(estimate);
        }
        if std::mem::take(&mut feedback.needed_probe) {
            self.round_trip.note_loss(now);
        }
        if std::mem::take(&mut feedback.is_marked) {
            self.marked(Load::Responses);
        }
        let (next, least_path) = (self.flights.next(), self.least_path());
        for load in Load::ALL {
            let direction = &mut self.directions[load];
            if let Some(loss) = feedback.losses[load].take() {
                self.round_trip.note_loss(now);
                direction.lost(loss, next, &self.round_trip);
            }
            if let Some((size, flight)) = feedback.delivered[load].take()
                && direction.delivered(size, flight, &self.round_trip, now)
            {
                // Bound the queueing that the flow window allows for: CUBIC would fill any queue, and a deep
                // one outlasts the QPs' timeouts. Allow none for another stack, where a longer round trip may
                // be its own backlog (unbounded in kernel rxe), nor on this host, where everything in flight
                // lies in the peer's socket.
                let has_link_queue = self.features.get().is_some() && !self.is_on_this_host;
                let most_queueing = if has_link_queue { self.timeout / 3 } else { Interval::ZERO };
                let least = self.round_trip.least();
                direction.end_round(next, least_path..least + most_queueing.max(least), now);
            }
        }
        if let Some(flight) = feedback.read.take() {
            self.flights.remove_through(flight);
        }
        feedback.released.drain(..).for_each(|flight| self.flights.remove(flight));
    }

    #[inline]
    fn sample(&mut self, Sample { load, round_trip, peer_wait, own_wait }: Sample, now: Instant) {
        let direction = &self.directions[load];
        // If the route has grown longer, the old minimum round trip pins the flow window near its buffer
        // share. Let the minimum rise when that is what limits the sender.
        let may_rise =
            direction.is_flow_limited() && self.flights.size(load).buffer <= 2 * direction.flow.share(1);
        self.round_trip.sample(round_trip, may_rise, now);
        // Whatever wait the peer reports, the path is never taken to be shorter than half the minimum round
        // trip.
        let path = (round_trip - peer_wait - own_wait).max(self.least_path().min(round_trip) / 2);
        self.directions[load].sample(path, [peer_wait, own_wait][load]);
    }

    /// The path's round trip is taken to be at least this, whatever waits in sockets are reported.
    #[inline]
    fn least_path(&self) -> Interval {
        let least = self.round_trip.least();
        if self.is_on_this_host { least.min(LONGEST_LOCAL_PATH) } else { least }
    }

    /// Handles an ECN mark on a packet in the direction `load`.
    pub(crate) fn marked(&mut self, load: Load) {
        self.directions[load].marked(self.flights.next(), &self.round_trip);
    }

    pub(crate) fn disown(&mut self, flight: FlightId) {
        self.flights.disown(flight);
    }

    pub(crate) fn ping_answered(&mut self, ping: FlightId, now: Instant) {
        self.answered(now);
        // Only the response pacer's pings yield a sample. Others go to a silent peer, which may answer late
        // for any reason.
        if let Some((_, sent_at)) = self.ping.take_if(|(flight, _)| *flight == ping)
            && self.response_pacer.is_some()
        {
            self.round_trip.sample(now.since(sent_at), true, now);
        }
        // Flights that the peer read and left unanswered are no sign of congestion, but more may follow, so
        // probe sooner.
        if self.flights.remove_through(ping) > 1 {
            self.round_trip.note_loss(now);
        }
    }

    /// Records the features in the peer's hello, or in its reply to ours.
    pub(crate) fn agree(&mut self, features: Features) {
        if self.features.set(features).is_ok() {
            self.directions[Load::Requests].flow.set_buffer(features.receive_window.into());
        }
    }

    /// Returns true if a responder that has just heard from the peer should send it a hello.
    pub(crate) fn take_hello(&mut self, now: Instant) -> bool {
        self.hello_timer.heard();
        self.hello_timer.take(now)
    }

    pub(crate) fn silent_for(&self, now: Instant) -> Interval {
        self.silence.length(now)
    }
}

/// The responses to another stack's READs.
impl Peer {
    /// Handles a lost or ECN-marked response. Returns a ping to send if the round trip needs measuring.
    pub(crate) fn responses_congested(&mut self, now: Instant) -> Option<FlightId> {
        match &mut self.response_pacer {
            Some(pacer) => pacer.congested(&self.round_trip, now),
            None => self.response_pacer = Some(Box::new(ResponsePacer::new(self.segment, now))),
        }
        let is_pinging = self.ping.is_some_and(|(_, sent_at)| now.since(sent_at) < PING_INTERVAL);
        (!is_pinging).then(|| self.add_ping(now))
    }

    /// See [`ResponsePacer::book`].
    pub(crate) fn book_responses(&mut self, packet: Size, most: u32, now: Instant) -> (u32, Option<Instant>) {
        self.response_pacer
            .as_mut()
            .map_or((most, None), |pacer| pacer.book(packet, most, &self.round_trip, now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Mtu;

    const SHARE: u64 = 140_000;

    /// Returns the flow window to a peer on this host after 50 round trips of 3 ms, each of which delivers all of it.
    fn window_after_rounds(peer_wait: Interval) -> u64 {
        let (mut peer, round_trip) =
            (Peer::new(Mtu::Mtu1024, SHARE, Default::default()), Interval::from_millis(3));
        peer.is_on_this_host = true;
        let window = |peer: &Peer| peer.directions[Load::Requests].flow.size(1);
        for round in 1..=50 {
            let sample = Sample { load: Load::Requests, round_trip, peer_wait, own_wait: Interval::ZERO };
            let mut feedback = Feedback { sample: Some(sample), ..Feedback::default() };
            feedback.deliver(Load::Requests, Size::both(window(&peer).min(100 * SHARE)), peer.flights.next());
            peer.update(&mut feedback, Instant::default() + round_trip * round);
        }
        window(&peer)
    }

    #[test]
    fn a_local_peer_that_never_catches_up_gets_no_more_than_its_share_and_a_delayed_one_does() {
        assert!(window_after_rounds(Interval::from_micros(2980)) < SHARE * 11 / 10);
        assert!(window_after_rounds(Interval::ZERO) > 100 * SHARE);
    }
}
