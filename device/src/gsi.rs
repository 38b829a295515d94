//! QP 1: where the engine meets the connection manager.

use rxe_core::{Instant, Qpn, Route};
use urxe_net::Notice;

use crate::engine::Engine;

/// The engine calls all of these with none of its locks held, except where said.
#[derive(Default)]
pub(crate) struct Gsi {}

impl Gsi {
    /// A management datagram has come, on whichever thread was receiving.
    pub fn receive(&self, _engine: &Engine, route: Route, _mad: &[u8]) {
        tracing::debug!("a management datagram from {} is dropped", route.source);
    }

    /// When [`Self::expire`] is next needed. After moving it closer, call [`Engine::wake_by`].
    pub fn deadline(&self) -> Instant {
        Instant::NEVER
    }

    /// Called on the background thread once the deadline has passed.
    pub fn expire(&self, _engine: &Engine, _now: Instant) {}

    /// A neighbour has died or the link has changed. Called on the background thread.
    pub fn notice(&self, _engine: &Engine, _notice: &Notice) {}

    /// A QP got its first packet in RTR. Its lane is locked, so only take note here.
    pub fn established(&self, _qpn: Qpn) {}
}
