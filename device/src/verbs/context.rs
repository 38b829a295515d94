//! An open device.

use std::any::Any;
use std::io;
use std::net::IpAddr;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, Weak};

use rxe_core::history::CqId;
use rxe_core::{EventHandler, Qpn, ensure};
use urxe_net::ProcessLocal;
use urxe_runtime::observe::recorder;

use super::{AsyncEvent, Buffer, Counters, Device, Limits, Mtu};
use crate::{Config, Error, Faults, Io, Result};
use urxe_runtime::driver::Engine;
use urxe_runtime::driver::exit::Registered;
use urxe_runtime::driver::{Quota, Ticket};
use urxe_runtime::os::sync::Mutex;
use urxe_runtime::os::{Doorbell, EventChannel, SourceId};

const FREE_PORT_TRIES: u32 = 8;

/// An open device. Its descriptor is readable while an asynchronous event is pending.
#[derive(Clone)]
pub struct Context(Arc<Inner>);

struct Inner {
    device: Device,
    /// Every verb goes through this, so it is the one place where a forked child is turned away.
    running: ProcessLocal<Arc<Registered>>,
    events: EventChannel<AsyncEvent>,
    monitor: ProcessLocal<Mutex<Option<Weak<dyn Any + Send + Sync>>>>,
    // Copies of what never changes, so that a forked child can still ask for it.
    io: Io,
    udp_port: u16,
    limits: Limits,
    fault_seed: u64,
    clock: urxe_net::Clock,
    device_memory: Quota,
}

impl Drop for Inner {
    fn drop(&mut self) {
        if let Some(running) = self.running.get() {
            self.device.keep_if_removed(running);
        }
    }
}

/// The state of a device's one port.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortAttr {
    /// True while the link is up.
    pub active: bool,
    /// The largest MTU that the link carries.
    pub active_mtu: Mtu,
    /// The GID table. Index 1 is the IPv4 address, and index 0 the link-local IPv6 one, unless
    /// [`Config::ipv4_gid0`] is set.
    /// An address keeps its index while others come and go, and an index that has none holds `::`.
    pub gids: Vec<IpAddr>,
    /// The network interface's name.
    pub netdev: String,
    /// The network interface's index.
    pub ifindex: u32,
    /// The port's LID, or 0 if it has none.
    #[doc(hidden)]
    pub lid: u16,
}

/// Memory that belongs to the device.
pub struct DeviceMemory {
    buffer: Buffer,
    _ticket: Ticket,
}

impl Deref for DeviceMemory {
    type Target = Buffer;

    fn deref(&self) -> &Buffer {
        &self.buffer
    }
}

impl Context {
    /// Starts and opens the first device of `config`. Each call starts a separate instance.
    pub fn open(config: &Config) -> Result<Self> {
        let open = || Device::list(config)?[0].open();
        // Another socket may take a free port before the device has bound it.
        let tries = if config.udp_port == 0 { FREE_PORT_TRIES } else { 1 };
        let is_final =
            |opened: &Result<Self>| !matches!(opened, Err(error) if error.errno() == libc::EADDRINUSE);
        (1..tries).map(|_| open()).find(is_final).unwrap_or_else(open)
    }

    pub(super) fn new(device: Device, running: Arc<Registered>) -> Result<Self> {
        let events = EventChannel::new()?;
        let (engine, io) = (&running.engine, running.io);
        engine.listen(&events.queue);
        let (limits, fault_seed, clock) = (*engine.adapter.limits(), engine.tap.seed, engine.clock);
        let (udp_port, monitor) = (engine.config.udp_port, ProcessLocal::default());
        let device_memory = engine.quotas.device_memory.clone();
        let running = ProcessLocal::new(running);
        Ok(Self(Arc::new(Inner {
            device,
            running,
            events,
            monitor,
            io,
            udp_port,
            limits,
            fault_seed,
            clock,
            device_memory,
        })))
    }

    /// Returns the device that this context was opened from.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The I/O back end in use, which is never [`Io::Auto`].
    pub fn io(&self) -> Io {
        self.0.io
    }

    /// The UDP port in use, which is never 0.
    pub fn udp_port(&self) -> u16 {
        self.0.udp_port
    }

    /// Returns the device's resource limits.
    pub fn limits(&self) -> &Limits {
        &self.0.limits
    }

    /// Returns the port's current state.
    pub fn port(&self) -> Result<PortAttr> {
        let (link, is_cut) = match self.0.running.get() {
            Some(running) => (running.engine.port.link(), running.engine.tap.link_is_cut()),
            None => (self.device().link()?.into(), false),
        };
        let (gids, netdev) = (link.addresses.clone(), link.name.clone());
        Ok(PortAttr {
            active: link.up && !is_cut,
            active_mtu: Mtu::for_link(link.mtu),
            gids,
            netdev,
            ifindex: link.ifindex,
            lid: link.lid(),
        })
    }

    /// Returns the device's counters, which cover all its contexts.
    pub fn counters(&self) -> Result<Counters> {
        Ok(self.engine()?.adapter.counters())
    }

    /// Replaces the faults that the device injects, in all its contexts. Their times and counts start now.
    pub fn set_faults(&self, faults: &Faults) -> Result<()> {
        self.engine().map(|engine| engine.set_faults(faults))
    }

    /// Returns the seed of the fault injector: [`Config::seed`], or a random one if that was unset.
    pub fn fault_seed(&self) -> u64 {
        self.0.fault_seed
    }

    /// The clock of completion timestamps, in nanoseconds.
    pub fn clock(&self) -> u64 {
        self.0.clock.nanos()
    }

    /// Returns true if the context was opened before this process was forked.
    pub fn is_inherited(&self) -> bool {
        self.0.running.get().is_none()
    }

    /// Waits for an asynchronous event, unless the descriptor has been made non-blocking.
    pub fn next_event(&self) -> io::Result<AsyncEvent> {
        loop {
            // Only the sleep is outside the call, since `pthread_cancel` may unwind from there.
            let pop = || {
                let _call = urxe_runtime::os::calls::Call::begin();
                self.engine().map(|_| self.0.events.queue.pop()).map_err(|error| error.errno())
            };
            if let Some(event) = pop().map_err(io::Error::from_raw_os_error)? {
                return Ok(event);
            }
            Doorbell::wait(self.0.events.doorbell.as_raw_fd())?;
        }
    }

    /// Allocates `len` bytes of device memory.
    pub fn allocate_device_memory(&self, len: usize) -> Result<DeviceMemory> {
        let most = self.limits().device_memory;
        ensure!(
            (1..=most).contains(&(len as u64)),
            EINVAL,
            "device memory comes in 1 to {most} bytes, not {len}"
        );
        let ticket = self.0.device_memory.take(len as u64)?;
        Ok(DeviceMemory { buffer: Buffer::new(len)?, _ticket: ticket })
    }

    /// Returns the engine. Fails in a forked child.
    #[inline]
    pub(crate) fn engine(&self) -> Result<&Arc<Engine>> {
        self.running().map(|running| &running.engine)
    }

    /// Like [`Self::engine`], but also fails once the device has been removed. For verbs that create or
    /// change an object.
    pub(crate) fn present(&self) -> Result<&Arc<Engine>> {
        ensure!(
            !self.device().is_removed(),
            EIO,
            "{} has been removed; destroy its objects",
            self.device().name()
        );
        self.engine()
    }

    #[inline]
    pub(crate) fn running(&self) -> Result<&Arc<Registered>> {
        self.0.running.get().ok_or_else(inherited)
    }

    /// Returns the one monitor that this context's connections share, starting it if need be. It runs for as
    /// long as any of them holds it.
    pub(crate) fn monitor<T: Any + Send + Sync>(&self, start: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let mut current = self.0.monitor.get().ok_or_else(inherited)?.lock();
        let running = current.as_ref().and_then(|monitor| monitor.upgrade()?.downcast().ok());
        let monitor = running.map_or_else(|| start().map(Arc::new), Ok)?;
        *current = Some(Arc::<T>::downgrade(&monitor));
        Ok(monitor)
    }

    /// Fails unless an object of `other` may be used together with one of this context.
    pub(super) fn ensure_same(&self, other: &Self, what: &str) -> Result<()> {
        ensure!(Arc::ptr_eq(self.engine()?, other.engine()?), EINVAL, "the {what} belongs to another device");
        Ok(())
    }

    pub(super) fn event_handler(&self, source: SourceId, tag: u64) -> EventHandler {
        let events = self.0.events.queue.clone();
        Box::new(move |kind| events.push(source, AsyncEvent::new(kind, Some(tag))))
    }

    /// Like [`Self::event_handler`], but also records each event. For CQs and SRQs; an SRQ passes a zero
    /// `cq`.
    pub(super) fn recording_event_handler(&self, source: SourceId, tag: u64, cq: CqId) -> EventHandler {
        let raise = self.event_handler(source, tag);
        Box::new(move |kind| {
            recorder::note_event(kind, Qpn::default(), cq);
            raise(kind);
        })
    }

    pub(super) fn withdraw_events(&self, source: SourceId) {
        self.0.events.queue.withdraw(source);
    }
}

#[cold]
pub(crate) fn inherited() -> Error {
    Error::new(
        libc::EIO,
        "the device was opened before a fork, or its descriptors were closed; open it again",
    )
}

impl AsFd for Context {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.events.as_fd()
    }
}
