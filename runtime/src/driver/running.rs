//! Starting and stopping an engine's threads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;

use rxe_core::EventKind;
use urxe_net::{Io, StoppedNeighbours, Waiter};

use super::background::{Background, Command};
use super::{Engine, stat_server};
use crate::driver::identity::Identity;
use crate::os::{net_error, os_error, spawn};
use crate::{Config, Error, Result};

/// An engine with its thread, which ends when this is dropped.
pub struct Running {
    pub engine: Arc<Engine>,
    pub io: Io,
    thread: Option<JoinHandle<()>>,
    stat: Option<stat_server::Server>,
}

impl Running {
    pub fn start(identity: &Arc<Identity>, config: &Config) -> Result<Self> {
        let (sender, commands) = crossbeam_channel::unbounded();
        let engine = Arc::new(Engine::new(identity, config, sender)?);
        let stopped = StoppedNeighbours::new(engine.port.clone());
        engine
            .adapter
            .wait_for_stopped_peers(Arc::new(move |address, qpn| stopped.contains(address, qpn.get())));
        let (report, started) = crossbeam_channel::bounded(1);
        let theirs = engine.clone();
        let thread = spawn("urxe", move || {
            // Create the io_uring here, since it belongs to the thread that creates it.
            let waiter = Waiter::new(theirs.port.clone()).map_err(net_error);
            let _ = report.send(waiter.as_ref().map(Waiter::io).map_err(Error::clone));
            let Ok(waiter) = waiter else { return };
            if catch_unwind(AssertUnwindSafe(|| Background::new(&theirs, waiter).run(&commands))).is_err() {
                theirs.raise_port_event(EventKind::DeviceFatal);
            }
        });
        let thread = Some(thread.map_err(|error| os_error("start a thread", error))?);
        let mut running = Self { engine, io: config.io, thread, stat: None };
        running.io =
            started.recv().map_err(|_| Error::new(libc::EIO, "the device's thread failed to start"))??;
        running.stat = stat_server::Server::start(&running.engine, running.io)
            .inspect_err(|error| tracing::warn!("urxe stat will not see {}: {error}", identity.name))
            .ok();
        Ok(running)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        self.engine.command(Command::Stop);
        // The background thread itself may drop the last reference while it handles an event, and must not
        // join itself.
        if thread.thread().id() != std::thread::current().id() {
            let _ = thread.join();
        }
    }
}
