//! Infers loss from the answer to a probe, as TCP's tail loss probe does (RFC 8985, section 7.4).
//!
//! If the answer is for the probe, the original packet was lost. But the peer may only have been slow, and
//! the answer is then for the original. In that case a duplicate answer follows, before that of any later
//! flight. So a loss is concluded only once a later flight is answered with no duplicate before it.

use crate::Instant;
use crate::peer::{Cause, Feedback, FlightId, Load, Loss, RoundTrip};

#[derive(Clone, Copy)]
struct Episode {
    /// The flight of the latest probe.
    probe: FlightId,
    sent_at: Instant,
    /// The oldest flight that was unanswered when the probe was sent.
    suspect: Option<(Load, FlightId)>,
}

#[derive(Default)]
pub(super) struct Probes {
    /// The probes since the last progress.
    flights: Vec<FlightId>,
    unanswered: Option<Episode>,
    /// Probes that have been followed by progress, and by no duplicate so far.
    answered: Option<Episode>,
}

impl Probes {
    pub fn sent(&mut self, probe: FlightId, suspect: Option<(Load, FlightId)>, now: Instant) {
        self.flights.push(probe);
        self.unanswered = Some(Episode { probe, sent_at: now, suspect });
    }

    #[inline]
    pub fn unanswered(&self) -> Option<FlightId> {
        self.unanswered.map(|episode| episode.probe)
    }

    /// Handles an answer that made progress. `latest` is the latest flight known to have arrived.
    #[inline]
    pub fn progress(
        &mut self,
        latest: FlightId,
        round_trip: &RoundTrip,
        feedback: &mut Feedback,
        now: Instant,
    ) {
        if let Some(Episode { suspect: Some((load, flight)), .. }) =
            self.answered.take_if(|episode| episode.probe < latest)
        {
            feedback.lose(load, Loss { flight, cause: Cause::Packets });
        }
        let Some(episode) = self.unanswered.take() else { return };
        self.answered = Some(episode);
        feedback.released.append(&mut self.flights);
        let elapsed = now.since(episode.sent_at);
        // Karn's rule forbids a sample here, unless the answer came too soon to be the probe's.
        if elapsed < round_trip.least() {
            return;
        }
        let since_first_copy = feedback.sample.take().map(|sample| sample.round_trip);
        feedback.needed_probe = elapsed < round_trip.rto();
        feedback.estimate = match since_first_copy {
            _ if feedback.needed_probe => None,
            Some(time) if !round_trip.is_known() => Some(time),
            _ => Some(elapsed),
        };
    }

    /// Cancels the pending inference of a loss. Either a duplicate showed that the probe was needless, or the
    /// loss has been reported directly.
    pub fn note_explained(&mut self) {
        self.answered = None;
    }

    pub fn abandon(&mut self) -> impl Iterator<Item = FlightId> {
        self.flights.drain(..)
    }
}
