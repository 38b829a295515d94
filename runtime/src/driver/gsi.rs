//! Connects the engine to the connection manager, through QP 1 (the general services interface).

use std::any::Any;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering::SeqCst;

use rxe_core::cm::{Mad, Manager, is_ready_to_use};
use rxe_core::worst_case::Delay;
use rxe_core::{Instant, Mtu, Route};
use urxe_net::{Notice, Port, QP_RANGE};

use super::Engine;
use super::port_checks::PortChecks;
use crate::observe::stat::IdSnapshot;
use crate::os::sync::Mutex;
use crate::os::{AtomicInstant, checkers};

/// The program's ids on one device, which the connection manager serves.
pub trait Ids: Any + Send {
    /// Delivers the manager's events to their channels.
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
    port_checks: PortChecks,
    /// With `--worst-case`, an RTU that is held back until the given time so that data can overtake it.
    late: Option<(Instant, Route, Mad)>,
}

/// The device's QP 1. The engine must hold none of its locks when it calls these methods.
pub struct Gsi {
    /// Created by the first id or the first MAD.
    agent: Mutex<Option<Agent>>,
    deadline: AtomicInstant,
}

impl Default for Gsi {
    fn default() -> Self {
        Self { agent: Mutex::default(), deadline: Instant::NEVER.into() }
    }
}

impl Gsi {
    /// Handles a management datagram, on whichever thread received it.
    pub(super) fn receive(&self, engine: &Engine, route: Route, mad: &[u8]) {
        let Ok(mad) = <&Mad>::try_from(mad) else {
            return tracing::debug!("a management datagram from {} has {} bytes", route.source, mad.len());
        };
        let delay = is_ready_to_use(mad).then(|| engine.adapter.delay(Delay::Establishment)).flatten();
        engine.with_agent(|agent, now| {
            agent.take_late_mad(now);
            match delay {
                Some(delay) => agent.late = Some((now + delay, route, *mad)),
                None => agent.manager.handle_mad(now, route.destination, route.source, mad),
            }
        });
    }

    /// Lists the program's ids. Returns `None` while another thread holds the connection manager's lock.
    pub(super) fn inspect(&self) -> Option<Vec<IdSnapshot>> {
        let inspect = |agent: &Agent| Some(agent.ids.as_ref()?.inspect(&agent.manager));
        Some(self.agent.try_lock()?.as_ref().and_then(inspect).unwrap_or_default())
    }

    /// Returns when [`Self::expire`] is next needed.
    pub(super) fn deadline(&self) -> Instant {
        self.deadline.load(SeqCst)
    }

    /// Called on the background thread once the deadline has passed.
    pub(super) fn expire(&self, engine: &Engine, now: Instant) {
        engine.with_agent(|agent, _| {
            if agent.late.is_some_and(|(until, ..)| until <= now) {
                agent.take_late_mad(now);
            }
            let Agent { manager, port_checks, .. } = agent;
            manager.handle_timeout(now);
            manager.keep_alive(now);
            port_checks.handle_timeout(now, &engine.port, manager);
        });
    }

    /// Handles the death of a process on this host, or a change of the link. Called on the background thread.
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
        Self { manager, ids: None, port_checks: PortChecks::default(), late: None }
    }

    /// Handles the held-back RTU, if there is one. Call this first, so that no other CM message overtakes it.
    fn take_late_mad(&mut self, now: Instant) {
        if let Some((_, route, mad)) = self.late.take() {
            self.manager.handle_mad(now, route.destination, route.source, &mad);
        }
    }

    /// Disconnects every peer, and rejects new requests.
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

    /// Watches new local peers for their death, and starts checking that a device runs on each silent host.
    fn watch_peers(&mut self, now: Instant, port: &Port) {
        while let Some((address, qp_range)) = self.manager.poll_new_peer() {
            port.watch_neighbour(address, qp_range);
        }
        while let Some(connection) = self.manager.poll_awaiting_answer() {
            self.port_checks.watch(now, connection, &self.manager, port);
        }
    }
}

impl Engine {
    /// Calls `work` on the connection manager, and then sends its MADs, delivers its events and sets its
    /// timer.
    pub fn with_agent<T>(&self, work: impl FnOnce(&mut Agent, Instant) -> T) -> T {
        checkers::thread::release();
        let mut agent = self.gsi.agent.lock();
        let (agent, now) = (agent.get_or_insert_with(|| Agent::new(&self.port)), self.now());
        let outcome = work(agent, now);
        agent.watch_peers(now, &self.port);
        let Agent { manager, ids, port_checks, late } = agent;
        // Send MADs before delivering events, since a program may exit as soon as it sees one.
        while let Some(transmit) = manager.poll_transmit() {
            let route = Route {
                traffic_class: transmit.traffic_class,
                ..Route::new(transmit.local, transmit.remote)
            };
            self.adapter.send_mad(&route, &transmit.mad);
        }
        if let Some(ids) = ids {
            ids.deliver_events(manager);
        }
        let deadline = manager.deadline().min(manager.keepalive_deadline()).min(port_checks.deadline);
        let deadline = late.map_or(deadline, |(until, ..)| until.min(deadline));
        if deadline < self.gsi.deadline.swap(deadline, SeqCst) {
            self.port.wake();
        }
        outcome
    }
}
