//! Finding and opening devices.

use std::sync::{Arc, Weak};

use rxe_core::ensure;
use urxe_net::{Link, ProcessLocal};
use urxe_runtime::os::sync::Mutex;

use super::Context;
use crate::{Config, Error, Result};
use urxe_runtime::driver::Identity;
use urxe_runtime::driver::Running;
use urxe_runtime::driver::exit::Registered;
use urxe_runtime::os::{os_error, spawn};

/// A device that can be opened. No thread or socket exists until then.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    identity: Arc<Identity>,
    guid: u64,
    config: Config,
    /// Shared by all its contexts.
    running: ProcessLocal<Mutex<Weak<Registered>>>,
    /// Keeps a removed device running while it has no context, so that the `plug` fault can bring it back.
    unplugged: ProcessLocal<Mutex<Option<Arc<Registered>>>>,
}

impl Device {
    /// Returns the devices that `config` asks for: `rxe0`, `rxe1` and so on, unless it names them. There is
    /// at least one.
    pub fn list(config: &Config) -> Result<Vec<Self>> {
        let config = &config.with_a_port()?;
        Identity::all(config)?.into_iter().map(|identity| Self::new(identity.into(), config)).collect()
    }

    fn new(identity: Arc<Identity>, config: &Config) -> Result<Self> {
        let (guid, config, running) = (identity.link()?.guid(), config.clone(), ProcessLocal::default());
        Ok(Self(Arc::new(Inner { identity, guid, config, running, unplugged: ProcessLocal::default() })))
    }

    /// Returns the device's name, such as `rxe0`.
    pub fn name(&self) -> &str {
        &self.0.identity.name
    }

    /// Returns the device's network interface, or `None` for a default device.
    pub fn netdev(&self) -> Option<&str> {
        self.0.identity.port.netdev.as_deref()
    }

    /// Returns the node GUID.
    pub fn guid(&self) -> u64 {
        self.0.guid
    }

    /// Returns true if the `remove` fault has taken the device from this process, and no `plug` has brought
    /// it back.
    pub fn is_removed(&self) -> bool {
        self.0.identity.is_removed()
    }

    /// Returns the current state of the device's link.
    #[doc(hidden)]
    pub fn link(&self) -> Result<Link> {
        self.0.identity.link()
    }

    /// Returns a new context. The first one starts the device, and dropping the last one stops it.
    pub fn open(&self) -> Result<Context> {
        let Inner { identity, config, running, .. } = &*self.0;
        ensure!(!self.is_removed(), ENODEV, "{} has been removed", self.name());
        let Some(running) = running.get() else {
            return Self::new(identity.clone(), config)?.open();
        };
        let mut shared = running.lock();
        if let Some(running) = shared.upgrade() {
            self.keep_if_removed(&running);
            return Context::new(self.clone(), running);
        }
        let running = Arc::new(Registered::new(self.start()?)?);
        *shared = Arc::downgrade(&running);
        let context = Context::new(self.clone(), running)?;
        // Faults start last, since their events need the context's event queue.
        context.set_faults(&config.fault).map(|()| context)
    }

    /// Updates [`Inner::unplugged`]. Called whenever a context is opened or closed.
    pub(super) fn keep_if_removed(&self, running: &Arc<Registered>) {
        if let Some(unplugged) = self.0.unplugged.get() {
            *unplugged.lock() = self.is_removed().then(|| running.clone());
        }
    }

    /// Starts the engine on a temporary thread, since building one takes more stack than a caller may have.
    fn start(&self) -> Result<Running> {
        let (device, (sender, outcome)) = (self.0.clone(), crossbeam_channel::bounded(1));
        let start = move || _ = sender.send(Running::start(&device.identity, &device.config));
        let _ = spawn("urxe-open", start).map_err(|error| os_error("start a thread", error))?.join();
        outcome.recv().map_err(|_| Error::new(libc::EIO, "the device failed to start"))?
    }
}
