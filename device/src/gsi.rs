//! QP 1: where the engine meets the connection manager.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::sync::Mutex;
use rxe_core::{Instant, Route};
use urxe_net::Notice;

use crate::cm::Agent;
use crate::engine::Engine;
use crate::stat::IdSnapshot;

/// The engine calls all of these with none of its locks held.
pub(crate) struct Gsi {
    /// Made by the first id or the first MAD.
    agent: Mutex<Option<Agent>>,
    deadline: AtomicU64,
}

impl Default for Gsi {
    fn default() -> Self {
        Self { agent: Mutex::default(), deadline: Instant::NEVER.as_nanos().into() }
    }
}

impl Gsi {
    /// A management datagram has come, on whichever thread was receiving.
    pub fn receive(&self, engine: &Engine, route: Route, mad: &[u8]) {
        let Ok(mad) = mad.try_into() else {
            return tracing::debug!("a management datagram from {} has {} bytes", route.source, mad.len());
        };
        engine.with_agent(|agent, now| agent.manager.handle_mad(now, route.destination, route.source, mad));
    }

    /// None while another thread is in the connection manager.
    pub fn inspect(&self) -> Option<Vec<IdSnapshot>> {
        Some(self.agent.try_lock()?.as_ref().map(Agent::inspect).unwrap_or_default())
    }

    /// When [`Self::expire`] is next needed.
    pub fn deadline(&self) -> Instant {
        Instant::from_nanos(self.deadline.load(SeqCst))
    }

    /// Called on the background thread once the deadline has passed.
    pub fn expire(&self, engine: &Engine, now: Instant) {
        engine.with_agent(|agent, _| agent.handle_timeout(now, &engine.port));
    }

    /// A neighbour has died or the link has changed. Called on the background thread.
    pub fn notice(&self, engine: &Engine, notice: &Notice) {
        engine.with_agent(|agent, now| match notice {
            Notice::NeighbourGone { qp_range } => agent.neighbour_gone(now, &engine.port, *qp_range),
            Notice::LinkChanged { after, .. } => agent.link_changed(after),
        });
    }
}

impl Engine {
    /// Lets `work` at the connection manager, and then carries out what follows from it.
    pub fn with_agent<T>(&self, work: impl FnOnce(&mut Agent, Instant) -> T) -> T {
        let mut agent = self.gsi.agent.lock();
        let agent = agent.get_or_insert_with(|| {
            // The standard library keys its hashes from the system's source of randomness.
            let half = || u128::from(RandomState::new().hash_one(()));
            Agent::new(&self.port.link(), self.port.first_qp_range(), half() << 64 | half())
        });
        let now = self.now();
        let outcome = work(agent, now);
        agent.watch_peers(now, &self.port);
        // MADs go before events, so that a program may exit on any event.
        while let Some(transmit) = agent.manager.poll_transmit() {
            let route = Route {
                traffic_class: transmit.traffic_class,
                ..Route::new(transmit.local, transmit.remote)
            };
            self.hca.send_mad(&route, &transmit.mad);
        }
        agent.deliver_events();
        self.gsi.deadline.store(agent.deadline().as_nanos(), SeqCst);
        self.wake_by(agent.deadline());
        outcome
    }
}
