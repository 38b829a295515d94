//! Passes each packet through fault injection and packet capture, while either is on.
//!
//! The capture is next to the sockets, so it shows what is on the wire: sent packets after their
//! faults, and received ones before.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::os::sync::{Mutex, MutexGuard};
use rxe_core::fault::{Direction, FaultAction, Injector, Parcel};
use rxe_core::wire::{Envelope, Header, Room, Wire};
use rxe_core::{Instant, Qpn, Route};
use urxe_net::{Addressee, Clock, Port};

use super::wire::SocketWire;
use crate::adapter::Link;
use crate::observe::journal::Slot;
use crate::observe::pcap::Capture;
use crate::os::AtomicInstant;
use crate::{Config, Faults, Result, streams};

/// The tap's state is locked after a lane, and nothing under that lock takes a lane's lock.
pub struct Tap {
    state: Mutex<State>,
    /// The run's seed, which the user passes to reproduce it.
    pub seed: u64,
    /// The seed of this opening of the device, derived from the run's.
    pub stream: u64,
    /// Held during a removal or a re-plugging, so that two threads cannot reorder them. Lock this first.
    pub plugging: Mutex<()>,
    is_on: AtomicBool,
    sees_arrivals: AtomicBool,
    link_is_cut: AtomicBool,
    /// Never later than the injector's deadline. Written only while `state` is locked.
    deadline: AtomicInstant,
    port: Arc<Port>,
    clock: Clock,
}

pub struct State {
    pub injector: Injector,
    capture: Option<Capture>,
    /// Sends the delayed packets. All lanes share it, so that those packets keep their order.
    wire: SocketWire,
    journal: Option<Slot>,
}

impl Tap {
    /// Creates a tap, which is off until [`Self::set`] is called. `clock` is the engine's.
    pub fn new(config: &Config, device: &str, port: &Arc<Port>, clock: Clock) -> Result<Arc<Self>> {
        let seed = config.seed.unwrap_or_else(|| fastrand::u32(..).into());
        let stream = config.streams.as_deref().map_or(seed, |file| streams::draw(file, seed, device));
        let capture = config.pcap.as_deref().map(|path| Capture::open(path, port.udp_port())).transpose()?;
        let state =
            State { injector: Injector::new(stream), capture, wire: SocketWire::new(port), journal: None };
        Ok(Arc::new(Self {
            state: Mutex::new(state),
            seed,
            stream,
            plugging: Mutex::default(),
            is_on: false.into(),
            sees_arrivals: false.into(),
            link_is_cut: false.into(),
            deadline: Instant::NEVER.into(),
            port: port.clone(),
            clock,
        }))
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    #[inline]
    pub fn sees_arrivals(&self) -> bool {
        self.sees_arrivals.load(Relaxed)
    }

    pub fn link_is_cut(&self) -> bool {
        self.link_is_cut.load(SeqCst)
    }

    /// Returns when the background thread must next release delayed packets or apply a scheduled fault.
    ///
    /// The deadline moves later only once it has passed. Most reordered packets are overtaken at once, and
    /// each would otherwise wake the background thread.
    #[inline]
    pub fn deadline(&self, now: Instant) -> Instant {
        if self.deadline.load(SeqCst) <= now {
            let state = self.lock();
            self.deadline.store(state.injector.deadline(), SeqCst);
        }
        self.deadline.load(SeqCst)
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Locks the state for `work` that may move the deadline. The clock is read under the lock, so that time
    /// never goes back.
    fn with<R>(&self, work: impl FnOnce(&mut State, Instant) -> R) -> R {
        let mut state = self.lock();
        let result = work(&mut state, Instant::from_nanos(self.clock.nanos()));
        state.update_journal();
        let deadline = state.injector.deadline();
        if deadline < self.deadline.load(Relaxed) {
            self.deadline.store(deadline, SeqCst);
            self.port.wake();
        }
        result
    }

    pub fn set_journal(&self, slot: Slot) {
        self.lock().journal = Some(slot);
    }

    /// Counts a send request, and returns true if a fault makes it fail.
    pub fn posted(&self, qpn: Qpn) -> bool {
        let mut state = self.lock();
        let fails = state.injector.posted(qpn);
        state.update_journal();
        fails
    }

    /// Replaces the faults. Afterwards each lane must be given a new [`Self::wire`].
    pub fn set(&self, faults: &Faults) {
        self.with(|state, now| {
            state.injector.set(faults, now);
            let sees_all = state.injector.injected().removals > 0 || state.capture.is_some();
            self.is_on.store(sees_all || !faults.is_empty(), Relaxed);
            self.sees_arrivals.store(sees_all || faults.may_befall_arrivals(), Relaxed);
        });
    }

    /// Returns a link for a lane. While the tap is off, the link goes straight to the sockets.
    pub fn wire(self: &Arc<Self>) -> Box<dyn Link> {
        match self.is_on() {
            true => {
                Box::new(TappedWire { tap: self.clone(), wire: SocketWire::new(&self.port), reserved: None })
            }
            false => Box::new(SocketWire::new(&self.port)),
        }
    }

    /// Applies the faults to received packets, and returns every packet that is now due for delivery.
    pub fn receive<'a>(&self, parcels: impl Iterator<Item = Parcel<&'a [u8]>>) -> Vec<Parcel<Cow<'a, [u8]>>> {
        let owned = |mut parcel: Parcel| {
            parcel.finish(parcel.envelope.source_port, parcel.identification);
            Parcel::new(parcel.envelope, parcel.identification, parcel.sender, parcel.bytes.into())
        };
        self.with(|State { injector, capture, .. }, now| {
            let (mut delivered, mut behind) = (Vec::with_capacity(parcels.size_hint().0), Vec::new());
            for parcel in parcels {
                if let Some(capture) = capture {
                    capture.received(&parcel);
                }
                if injector.admit(Direction::In, &parcel, now, &mut behind) {
                    let Parcel { envelope, identification, sender, bytes, .. } = parcel;
                    delivered.push(Parcel::new(envelope, identification, sender, bytes.into()));
                }
                delivered.extend(behind.drain(..).map(owned));
            }
            delivered.extend(std::iter::from_fn(|| injector.release(Direction::In, now)).map(owned));
            delivered
        })
    }

    /// Sends the delayed packets that are due. Returns true if the kernel had room for them.
    pub fn flush(&self) -> bool {
        self.with(|state, now| state.flush(now))
    }

    /// Sends all delayed packets at once. They count as on the wire, so closing the device must not lose
    /// them.
    pub fn drain(&self) {
        while !self.lock().flush(Instant::NEVER) {
            std::thread::yield_now();
        }
    }

    /// Calls `show` for each port-wide fault that is due. The lock is held so that threads cannot reorder
    /// them.
    pub fn show_actions(&self, mut show: impl FnMut(FaultAction)) {
        self.with(|state, now| {
            while let Some(action) = state.injector.next_action(now) {
                state.update_journal();
                match action {
                    FaultAction::LinkDown | FaultAction::Removal => self.link_is_cut.store(true, SeqCst),
                    FaultAction::LinkUp | FaultAction::Plugging => self.link_is_cut.store(false, SeqCst),
                    FaultAction::Partition | FaultAction::Event(_) => {}
                }
                show(action);
            }
        });
    }
}

impl State {
    #[inline]
    fn update_journal(&self) {
        self.journal.inspect(|journal| journal.store(self.injector.injected().words()));
    }

    fn flush(&mut self, now: Instant) -> bool {
        while let Some(parcel) = self.injector.release(Direction::Out, now) {
            send(parcel, &mut self.wire, &mut self.capture);
        }
        self.wire.flush()
    }
}

fn send(mut parcel: Parcel, wire: &mut SocketWire, capture: &mut Option<Capture>) {
    let addressee = Qpn::new(Addressee::of(&parcel.bytes).qp());
    let room = wire.reserve(&parcel.envelope.route, addressee, parcel.bytes.len(), parcel.sender);
    room.bytes.copy_from_slice(parcel.finish(room.source_port, room.identification));
    // Record the packet before sending it, so that its receiver finds it in the file.
    if let Some(capture) = capture {
        capture.sent(&parcel.borrowed());
    }
    wire.commit();
}

/// A link that applies the faults. Packets are built in the socket's own buffer, and copied only if a fault
/// affects them.
struct TappedWire {
    tap: Arc<Tap>,
    wire: SocketWire,
    /// The addressing of the reserved packet, if the faults must see it at `commit`.
    reserved: Option<(Envelope, u16, Qpn)>,
}

impl Wire for TappedWire {
    fn reserve(&mut self, route: &Route, dest_qp: Qpn, len: usize, sender: Qpn) -> Room<'_> {
        let room = self.wire.reserve(route, dest_qp, len, sender);
        let Room { source_port, destination_port, .. } = room;
        self.reserved =
            Some((Envelope { route: *route, source_port, destination_port }, room.identification, sender));
        room
    }

    fn reserve_run(&mut self, route: &Route, first: &Header, len: usize, most: u32, sender: Qpn) -> Room<'_> {
        let spared =
            self.tap.with(
                |State { injector, capture, .. }, now| {
                    if capture.is_some() { 0 } else { injector.spared(sender, first, most, now) }
                },
            );
        if spared == 0 {
            return self.reserve(route, first.dest_qp, len, sender);
        }
        self.reserved = None;
        self.wire.reserve_run(route, first, len, spared, sender)
    }

    fn commit(&mut self) {
        let Some((envelope, identification, sender)) = self.reserved.take() else {
            return self.wire.commit();
        };
        self.tap.with(|State { injector, capture, .. }, now| {
            let (parcel, mut behind) =
                (Parcel::new(envelope, identification, sender, self.wire.reserved()), Vec::new());
            if injector.admit(Direction::Out, &parcel, now, &mut behind) {
                if let Some(capture) = capture {
                    capture.sent(&parcel);
                }
                self.wire.commit();
            }
            for parcel in behind {
                send(parcel, &mut self.wire, capture);
            }
        });
    }
}

impl Link for TappedWire {
    fn flush(&mut self) -> bool {
        self.wire.flush() & self.tap.flush()
    }

    fn take_oversized(&mut self) -> Option<Qpn> {
        self.wire.take_oversized().or_else(|| self.tap.lock().wire.take_oversized())
    }

    fn take_refused(&mut self) -> u64 {
        self.wire.take_refused() + self.tap.lock().wire.take_refused()
    }
}
