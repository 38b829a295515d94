//! QP 1: where the engine meets the connection manager.

use std::any::Any;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering::SeqCst;

use rxe_core::cm::{Mad, Manager, is_ready_to_use};
use rxe_core::worst_case::Delay;
use rxe_core::{Instant, Mtu, Route};
use urxe_net::{Notice, Port, QP_RANGE};

use super::Engine;
use super::port_probes::Probes;
use crate::observe::stat::IdSnapshot;
use crate::os::sync::Mutex;
use crate::os::{AtomicInstant, checkers};

/// The program's ids on one device, which the connection manager serves.
pub trait Ids: Any + Send {
    /// Takes the manager's events to their channels.
    fn deliver_events(&mut self, manager: &mut Manager);

    /// Releases every connection.
    fn release_all(&mut self, manager: &mut Manager, now: Instant);

    fn device_removed(&mut self);

    fn inspect(&self, manager: &Manager) -> Vec<IdSnapshot>;
}

/// The connection manager of one running device.
pub struct Agent {
    pub manager: Manager,
    /// Set by the program's first id. Until then, the manager rejects every request.
    pub ids: Option<Box<dyn Ids>>,
    probes: Probes,
    /// In the worst case: an RTU that messages of its connection may overtake, and until when.
    late: Option<(Instant, Route, Mad)>,
}

/// The engine calls all of these with none of its locks held.
pub struct Gsi {
    /// Made by the first id or the first MAD.
    agent: Mutex<Option<Agent>>,
    deadline: AtomicInstant,
}

impl Default for Gsi {
    fn default() -> Self {
        Self { agent: Mutex::default(), deadline: Instant::NEVER.into() }
    }
}

impl Gsi {
    /// A management datagram has come, on whichever thread was receiving.
    pub(super) fn receive(&self, engine: &Engine, route: Route, mad: &[u8]) {
        let Ok(mad) = <&Mad>::try_from(mad) else {
            return tracing::debug!("a management datagram from {} has {} bytes", route.source, mad.len());
        };
        let delay = is_ready_to_use(mad).then(|| engine.hca.delay(Delay::Establishment)).flatten();
        engine.with_agent(|agent, now| {
            agent.take_late_mad(now);
            match delay {
                Some(delay) => agent.late = Some((now + delay, route, *mad)),
                None => agent.manager.handle_mad(now, route.destination, route.source, mad),
            }
        });
    }

    /// None while another thread is in the connection manager.
    pub(super) fn inspect(&self) -> Option<Vec<IdSnapshot>> {
        let inspect = |agent: &Agent| Some(agent.ids.as_ref()?.inspect(&agent.manager));
        Some(self.agent.try_lock()?.as_ref().and_then(inspect).unwrap_or_default())
    }

    /// When [`Self::expire`] is next needed.
    pub(super) fn deadline(&self) -> Instant {
        self.deadline.load(SeqCst)
    }

    /// Called on the background thread once the deadline has passed.
    pub(super) fn expire(&self, engine: &Engine, now: Instant) {
        engine.with_agent(|agent, _| {
            if agent.late.is_some_and(|(until, ..)| until <= now) {
                agent.take_late_mad(now);
            }
            let Agent { manager, probes, .. } = agent;
            manager.handle_timeout(now);
            manager.keep_alive(now);
            probes.handle_timeout(now, &engine.port, manager);
        });
    }

    /// A neighbour has died or the link has changed. Called on the background thread.
    pub(super) fn notice(&self, engine: &Engine, notice: &Notice) {
        engine.with_agent(|agent, now| match notice {
            Notice::NeighbourGone { qp_range } => {
                agent.take_late_mad(now);
                agent.manager.peer_died(now, |address| engine.port.is_local(address), *qp_range);
            }
            // As on Linux, an id gets no event when its address goes, and works again when the address returns.
            Notice::LinkChanged { after, .. } => agent.manager.set_mtu(Mtu::for_link(after.mtu)),
        });
    }
}

impl Agent {
    fn new(port: &Port) -> Self {
        // The standard library keys its hashes from the system's source of randomness.
        let half = || u128::from(RandomState::new().hash_one(()));
        let (link, qps) = (port.link(), port.first_qp_range());
        let manager =
            Manager::new(link.guid(), Mtu::for_link(link.mtu), qps..qps + QP_RANGE, half() << 64 | half());
        Self { manager, ids: None, probes: Probes::default(), late: None }
    }

    /// Nothing else of the connection manager's overtakes it.
    fn take_late_mad(&mut self, now: Instant) {
        if let Some((_, route, mad)) = self.late.take() {
            self.manager.handle_mad(now, route.destination, route.source, &mad);
        }
    }

    /// Tells every peer that this side has gone, and turns new ones away.
    pub(super) fn leave(&mut self, now: Instant) {
        self.manager.stop_all_listening();
        if let Some(ids) = &mut self.ids {
            ids.release_all(&mut self.manager, now);
        }
    }

    pub(super) fn device_removed(&mut self) {
        if let Some(ids) = &mut self.ids {
            ids.device_removed();
        }
    }

    /// Has the death of a peer on this host reported, and another host that stays silent probed for whether any
    /// device runs there.
    fn watch_peers(&mut self, now: Instant, port: &Port) {
        while let Some((address, qp_range)) = self.manager.poll_new_peer() {
            port.watch_neighbour(address, qp_range);
        }
        while let Some(connection) = self.manager.poll_asker() {
            self.probes.watch(now, connection, &self.manager, port);
        }
    }
}

impl Engine {
    /// Lets `work` at the connection manager, and then carries out what follows from it.
    pub fn with_agent<T>(&self, work: impl FnOnce(&mut Agent, Instant) -> T) -> T {
        checkers::thread::release();
        let mut agent = self.gsi.agent.lock();
        let (agent, now) = (agent.get_or_insert_with(|| Agent::new(&self.port)), self.now());
        let outcome = work(agent, now);
        agent.watch_peers(now, &self.port);
        let Agent { manager, ids, probes, late } = agent;
        // MADs go before events, so that a program may exit on any event.
        while let Some(transmit) = manager.poll_transmit() {
            let route = Route {
                traffic_class: transmit.traffic_class,
                ..Route::new(transmit.local, transmit.remote)
            };
            self.hca.send_mad(&route, &transmit.mad);
        }
        if let Some(ids) = ids {
            ids.deliver_events(manager);
        }
        let deadline = manager.deadline().min(manager.keepalive_deadline()).min(probes.deadline);
        let deadline = late.map_or(deadline, |(until, ..)| until.min(deadline));
        if deadline < self.gsi.deadline.swap(deadline, SeqCst) {
            self.port.wake();
        }
        outcome
    }
}
