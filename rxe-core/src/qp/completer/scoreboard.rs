//! The PSNs that a QP has sent and that have not arrived: which are in flight, and which are lost.
//!
//! A SEND's or WRITE's PSN has arrived once the responder has it, and a READ's once its response is here.
//! Loss is detected as by TCP's RACK (RFC 8985): what was sent before a packet that has arrived, and
//! is itself still missing, is lost. That finds the loss of a resent packet too.

use std::collections::VecDeque;
use std::ops::Range;

use crate::Instant;
use crate::peer::{Cause, Feedback, FlightId, Load, Loss, RoundTrip, Sample, Size};

/// A packet's place in the order of sending: its flight, and its PSN.
pub(super) type SendOrder = (FlightId, u64);

/// The latest transmission of some PSNs. Probes are not recorded, since it is unknown which copy is answered.
#[derive(Clone, Copy)]
pub(super) struct Transmission {
    pub flight: FlightId,
    pub sent_at: Instant,
    /// The average size of the packets.
    pub packet: Size,
    pub is_resend: bool,
    /// True if these PSNs include the last one of the flight.
    pub ends_flight: bool,
    /// True if the answer to the flight's last PSN is a valid round-trip sample.
    pub is_timed: bool,
}

#[derive(Clone)]
struct Segment {
    psns: Range<u64>,
    load: Load,
    /// `None` once the segment is lost.
    in_flight: Option<Transmission>,
}

impl Segment {
    fn order(&self) -> Option<SendOrder> {
        self.in_flight.map(|sent| (sent.flight, self.psns.start))
    }

    /// Returns a part of the segment that excludes its last PSN.
    fn front_part(&self, psns: Range<u64>) -> Self {
        Self {
            psns,
            load: self.load,
            in_flight: self.in_flight.map(|sent| Transmission { ends_flight: false, ..sent }),
        }
    }
}

/// When an answer arrived, and the delays that are known to be part of its round trip.
pub(super) struct Arrival<'a> {
    pub now: Instant,
    pub round_trip: &'a RoundTrip,
    /// A template for a sample from this answer, with everything but the round trip and the load.
    pub waits: Sample,
}

#[derive(Default)]
pub(super) struct Scoreboard {
    /// Sorted by PSN.
    segments: VecDeque<Segment>,
    /// The number of lost segments. None of them starts before `lost_from`.
    lost: usize,
    lost_from: u64,
    /// The latest packet that is known to have arrived.
    latest: SendOrder,
    pub feedback: Feedback,
}

/// Queries.
impl Scoreboard {
    #[inline]
    pub fn has_in_flight(&self) -> bool {
        self.segments.len() > self.lost
    }

    #[inline]
    pub fn has_lost(&self) -> bool {
        self.lost > 0
    }

    #[inline]
    pub fn latest(&self) -> SendOrder {
        self.latest
    }

    /// Returns the lowest range of lost PSNs.
    #[inline]
    pub fn first_lost(&mut self) -> Option<Range<u64>> {
        if self.lost == 0 {
            return None;
        }
        let lost =
            self.segments.range(self.place(self.lost_from)..).find(|segment| segment.in_flight.is_none())?;
        self.lost_from = lost.psns.start;
        Some(lost.psns.clone())
    }

    /// Returns the most recently sent PSN that is still in flight.
    pub fn newest(&self) -> Option<u64> {
        let newest = self
            .segments
            .iter()
            .filter(|segment| segment.in_flight.is_some())
            .max_by_key(|segment| segment.order());
        newest.map(|segment| segment.psns.end - 1)
    }

    /// Returns the load and the flight of the lowest PSN in flight.
    pub fn oldest(&self) -> Option<(Load, FlightId)> {
        self.segments.iter().find_map(|segment| Some((segment.load, segment.in_flight?.flight)))
    }

    /// Returns true if `psn` has been sent and has not arrived.
    pub fn awaits(&self, psn: u64) -> bool {
        self.segments.get(self.place(psn)).is_some_and(|segment| segment.psns.start <= psn)
    }

    /// Returns true if a response is missing that was requested before the latest packet known to have
    /// arrived.
    #[inline]
    pub fn has_overtaken_responses(&self) -> bool {
        self.overtaken(self.latest).any(|place| self.segments[place].load == Load::Responses)
    }

    /// Returns the indices of the segments in flight that were sent before `order`.
    #[inline]
    fn overtaken(&self, order: SendOrder) -> impl Iterator<Item = usize> {
        // Stop at a later first transmission: all higher PSNs were sent after it.
        let is_later = move |segment: &Segment| {
            segment.in_flight.is_some_and(|sent| !sent.is_resend) && segment.order() >= Some(order)
        };
        let earlier = self.segments.iter().enumerate().take_while(move |(_, segment)| !is_later(segment));
        earlier
            .filter(move |(_, segment)| segment.order().is_some_and(|sent| sent < order))
            .map(|(place, _)| place)
    }

    /// Returns the index of the first segment that contains or follows `psn`.
    #[inline]
    fn place(&self, psn: u64) -> usize {
        match self.segments.front() {
            Some(first) if first.psns.end <= psn => {
                self.segments.partition_point(|segment| segment.psns.end <= psn)
            }
            _ => 0,
        }
    }
}

/// Updates.
impl Scoreboard {
    #[inline]
    pub fn sent(&mut self, psns: Range<u64>, load: Load, transmission: Transmission) {
        if transmission.is_resend {
            self.forget(psns.clone());
            let place = self.place(psns.start);
            self.segments.insert(place, Segment { psns, load, in_flight: Some(transmission) });
        } else {
            self.segments.push_back(Segment { psns, load, in_flight: Some(transmission) });
        }
    }

    /// Removes `psns` without counting them as delivered or lost.
    pub fn forget(&mut self, psns: Range<u64>) {
        self.take_out(psns, None, |this, part| this.release(&part));
    }

    /// Marks `psns` as arrived, or only those with the load `only`. Returns true if any was outstanding.
    #[inline]
    pub fn deliver(&mut self, psns: Range<u64>, only: Option<Load>, arrival: &Arrival<'_>) -> bool {
        self.take_out(psns, only, |this, part| this.count_arrival(&part, arrival))
    }

    #[inline]
    fn count_arrival(&mut self, Segment { psns, load, in_flight }: &Segment, arrival: &Arrival<'_>) {
        let Some(sent) = in_flight else { return };
        let (age, known) = (arrival.now.since(sent.sent_at), arrival.round_trip);
        self.feedback.deliver(*load, sent.packet * (psns.end - psns.start), sent.flight);
        // An answer this early must be for the first copy, and says nothing about what was sent since.
        if sent.is_resend && age < known.least().max(known.smoothed() / 2) {
            return self.feedback.released.extend(sent.ends_flight.then_some(sent.flight));
        }
        let is_latest = (sent.flight, psns.end - 1) >= self.latest;
        self.latest = self.latest.max((sent.flight, psns.end - 1));
        if sent.ends_flight {
            self.feedback.read = self.feedback.read.max(Some(sent.flight));
            if sent.is_timed && is_latest {
                self.feedback.sample = Some(Sample { load: *load, round_trip: age, ..arrival.waits });
            }
        }
    }

    /// Records that `psn` reached its receiver but was not kept, which shows that earlier packets are lost.
    pub fn note_seen(&mut self, psn: u64) {
        let segment = self.segments.get(self.place(psn)).filter(|segment| segment.psns.start <= psn);
        // With a resend, it is unknown which copy the responder means.
        if let Some(sent) = segment.and_then(|segment| segment.in_flight).filter(|sent| !sent.is_resend) {
            self.latest = self.latest.max((sent.flight, psn));
        }
    }

    /// Applies Karn's rule to outstanding READs, whose responses may now be answers to a probe.
    pub fn stop_timing_reads(&mut self) {
        let reads = self.segments.iter_mut().filter(|segment| segment.load == Load::Responses);
        reads.filter_map(|segment| segment.in_flight.as_mut()).for_each(|sent| sent.is_timed = false);
    }

    /// Records that everything sent before `flight` has either arrived or been lost.
    pub fn note_drained(&mut self, flight: FlightId) {
        self.latest = self.latest.max((flight, 0));
    }

    /// Marks as lost each segment that was sent before `order` and that `is_missing` selects by its load and
    /// first PSN. Returns the lowest PSN that it marked.
    #[inline]
    pub fn detect_loss(
        &mut self,
        order: SendOrder,
        is_overflow: bool,
        is_missing: impl Fn(Load, u64) -> bool,
    ) -> Option<u64> {
        let picks = |&place: &usize| is_missing(self.segments[place].load, self.segments[place].psns.start);
        let places: Vec<_> = self.overtaken(order).filter(picks).collect();
        let lowest = self.segments[*places.first()?].psns.start;
        let first_load = self.segments[places[0]].load;
        for place in places {
            let Segment { psns, load, in_flight } = &self.segments[place];
            // READs after a lost SEND or WRITE were dropped by the responder, so they are no sign of
            // congestion.
            if let Some(sent) = in_flight.filter(|_| *load == first_load || *load == Load::Requests) {
                let cause = match psns.end - psns.start {
                    _ if is_overflow => Cause::Overflow,
                    1 => Cause::LonePacket,
                    _ => Cause::Packets,
                };
                self.feedback.lose(*load, Loss { flight: sent.flight, cause });
            }
            self.mark_lost(place);
        }
        Some(lowest)
    }

    /// Marks every READ from `psn` on as lost, since the responder drops READs that follow a missing request.
    pub fn lose_reads_from(&mut self, psn: u64) {
        for place in self.place(psn)..self.segments.len() {
            if self.segments[place].load == Load::Responses {
                self.mark_lost(place);
            }
        }
    }

    fn mark_lost(&mut self, place: usize) {
        let segment = &mut self.segments[place];
        let Some(sent) = segment.in_flight.take() else { return };
        self.feedback.released.extend(sent.ends_flight.then_some(sent.flight));
        self.lost_from = self.lost_from.min(segment.psns.start);
        self.lost += 1;
    }

    /// Go-back-N: marks all of `psns` to be resent, whatever was known about them.
    pub fn go_back(&mut self, psns: Range<u64>) {
        // The peer has read as far as the flight in which it found the gap, or the request that it refused.
        let first = self.segments.get(self.place(psns.start)).and_then(|segment| segment.in_flight);
        self.feedback.read =
            self.feedback.read.max(first.filter(|sent| !sent.is_resend).map(|sent| sent.flight));
        self.forget(psns.clone());
        if !psns.is_empty() {
            (self.lost, self.lost_from) = (self.lost + 1, self.lost_from.min(psns.start));
            // The range may hold READs. Marking it as responses keeps an ACK from counting it as delivered.
            self.segments.push_back(Segment { psns, load: Load::Responses, in_flight: None });
        }
    }

    /// Empties the scoreboard, and returns the flights that have had no answer.
    pub fn abandon(&mut self) -> impl Iterator<Item = FlightId> {
        self.lost = 0;
        self.segments.drain(..).filter_map(|segment| Some(segment.in_flight?.flight))
    }

    fn release(&mut self, part: &Segment) {
        self.feedback.released.extend(part.in_flight.filter(|sent| sent.ends_flight).map(|sent| sent.flight));
    }

    /// Removes the parts of segments within `psns`, and passes each to `take`. Returns true if there were
    /// any.
    #[inline]
    fn take_out(
        &mut self,
        psns: Range<u64>,
        only: Option<Load>,
        mut take: impl FnMut(&mut Self, Segment),
    ) -> bool {
        let (mut place, mut has_any) = (self.place(psns.start), false);
        while let Some(segment) =
            self.segments.get_mut(place).filter(|segment| segment.psns.start < psns.end && !psns.is_empty())
        {
            if only.is_some_and(|load| load != segment.load) {
                place += 1;
                continue;
            }
            let is_lost = usize::from(segment.in_flight.is_none());
            let before =
                (segment.psns.start < psns.start).then(|| segment.front_part(segment.psns.start..psns.start));
            segment.psns.start = segment.psns.start.max(psns.start);
            let part = if psns.end < segment.psns.end {
                let part = segment.front_part(segment.psns.start..psns.end);
                segment.psns.start = psns.end;
                part
            } else {
                let part = segment.clone();
                self.segments.remove(place);
                self.lost -= is_lost;
                part
            };
            if let Some(before) = before {
                self.segments.insert(place, before);
                (place, self.lost) = (place + 1, self.lost + is_lost);
            }
            take(self, part);
            has_any = true;
        }
        has_any
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Interval;

    fn send(board: &mut Scoreboard, flight: u64, psns: Range<u64>, is_resend: bool) {
        let (flight, sent_at) = (FlightId(flight), Instant::default());
        let sent = Transmission {
            flight,
            sent_at,
            packet: Size::LEAST,
            is_resend,
            ends_flight: true,
            is_timed: true,
        };
        board.sent(psns, Load::Requests, sent);
    }

    /// Delivers `psns`, and returns the lowest range that is then lost.
    fn deliver(board: &mut Scoreboard, psns: Range<u64>) -> Option<Range<u64>> {
        let (load, zero) = (Load::Requests, Interval::ZERO);
        let waits = Sample { load, round_trip: zero, peer_wait: zero, own_wait: zero };
        board.deliver(
            psns,
            None,
            &Arrival { now: Instant::default(), round_trip: &RoundTrip::default(), waits },
        );
        board.detect_loss(board.latest(), false, |_, _| true);
        board.first_lost()
    }

    #[test]
    fn only_what_a_later_packet_has_overtaken_is_lost() {
        let mut board = Scoreboard::default();
        send(&mut board, 1, 0..10, false);
        send(&mut board, 2, 10..20, false);
        assert_eq!([deliver(&mut board, 0..3), deliver(&mut board, 5..12)], [None, Some(3..5)]);
        assert_eq!((board.feedback.read, board.newest()), (Some(FlightId(1)), Some(19)));
    }

    #[test]
    fn a_resend_is_lost_once_a_packet_that_left_after_it_has_arrived() {
        let mut board = Scoreboard::default();
        send(&mut board, 1, 0..10, false);
        assert_eq!(deliver(&mut board, 1..5), Some(0..1));
        send(&mut board, 2, 0..1, true);
        send(&mut board, 3, 10..12, false);
        assert_eq!([deliver(&mut board, 5..10), deliver(&mut board, 10..11)], [None, Some(0..1)]);
    }

    #[test]
    fn the_arrival_of_a_resend_shows_a_lost_tail() {
        let mut board = Scoreboard::default();
        send(&mut board, 1, 0..10, false);
        deliver(&mut board, 1..5);
        send(&mut board, 2, 0..1, true);
        assert_eq!(deliver(&mut board, 0..5), Some(5..10));
    }
}
