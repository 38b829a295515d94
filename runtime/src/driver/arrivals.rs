//! Passes received datagrams from the sockets to the adapter.

use std::sync::atomic::Ordering::Relaxed;

use rxe_core::fault::Parcel;
use rxe_core::wire::{Envelope, Segments};
use rxe_core::{Instant, Interval, Qpn, Route};
use urxe_net::{Datagrams, Sink};

use super::Engine;
use crate::adapter::{Poller, Receiving};

/// The sink for the datagrams of one read of the sockets.
pub(super) struct Arrivals<'a> {
    engine: &'a Engine,
    /// `None` for a thread that serves every lane.
    poller: Option<Poller>,
    /// Started by the first datagram, so that its time does not include the wait before it.
    batch: Option<(Instant, Receiving<'a>)>,
    mads: Vec<(Route, Vec<u8>)>,
    has_write: bool,
}

impl<'a> Arrivals<'a> {
    #[inline]
    pub fn new(engine: &'a Engine, poller: Option<Poller>) -> Self {
        Self { engine, poller, batch: None, mads: Vec::new(), has_write: false }
    }

    /// Returns true if the batch has finished an RDMA WRITE that raises no completion.
    pub fn has_write(&self) -> bool {
        self.has_write
    }

    /// Ends the batch, which sends its answers, and handles its MADs. Returns the batch's time.
    #[inline]
    pub fn finish(&mut self) -> Instant {
        let Some((now, has_write)) = self.batch.as_ref().map(|(now, batch)| (*now, batch.has_write())) else {
            return self.engine.now();
        };
        if has_write {
            self.has_write = true;
            self.engine.written_at.store(now, Relaxed);
        }
        self.batch = None;
        if !self.mads.is_empty() {
            self.mads.drain(..).for_each(|(route, mad)| self.engine.gsi.receive(self.engine, route, &mad));
        }
        now
    }

    #[inline]
    fn batch(&mut self) -> &mut (Instant, Receiving<'a>) {
        self.batch.get_or_insert_with(|| {
            let (adapter, now) = (&self.engine.adapter, self.engine.now());
            (
                now,
                self.poller
                    .map_or_else(|| adapter.receiving(now), |poller| adapter.receiving_for(poller, now)),
            )
        })
    }

    #[inline]
    fn deliver(&mut self, envelope: &Envelope, packets: Segments<'_>) {
        let mut mads = std::mem::take(&mut self.mads);
        self.batch().1.packets(envelope, packets, |mad| mads.push((mad.route, mad.bytes.to_vec())));
        self.mads = mads;
    }

    /// Passes `arrivals` through fault injection and capture, and delivers the packets that are due.
    #[inline(never)]
    pub fn deliver_tapped<'p>(&mut self, arrivals: impl Iterator<Item = Parcel<&'p [u8]>>) {
        for parcel in self.engine.tap.receive(arrivals) {
            self.deliver(&parcel.envelope, Segments::one(parcel.identification, &parcel.bytes));
        }
    }
}

impl Sink for Arrivals<'_> {
    #[inline]
    fn receive(&mut self, datagrams: Datagrams<'_>) {
        let Datagrams { source, destination, destination_port, traffic_class, hop_limit, .. } = datagrams;
        let envelope = Envelope {
            route: Route { source: source.ip(), destination, traffic_class, hop_limit, flow_label: 0 },
            source_port: source.port(),
            destination_port,
        };
        // A batch can take longer than a round trip, so read the clock again for each later part.
        let (engine, is_first) = (self.engine, self.batch.is_none());
        let (start, batch) = self.batch();
        let (now, wait) = (if is_first { *start } else { engine.now() }, datagrams.waited.as_nanos() as u64);
        batch.note_socket(now, Interval::from_nanos(wait), datagrams.follows_overflow);
        // GSO numbers a batch's segments from zero.
        let packets = Segments { bytes: datagrams.bytes, size: datagrams.segment_size, identification: 0 };
        if self.engine.tap.sees_arrivals() {
            let parcel =
                |(identification, bytes)| Parcel::new(envelope, identification, Qpn::default(), bytes);
            return self.deliver_tapped(packets.map(parcel));
        }
        self.deliver(&envelope, packets);
    }
}
