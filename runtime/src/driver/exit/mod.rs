//! Shuts a process's devices down when it exits or closes their descriptors, as the kernel does for a card.
//!
//! A program may exit from a signal handler that has interrupted a verb, or `malloc`. So the exiting
//! thread allocates nothing, only tries locks, and waits for nothing without a limit.

mod last_thread;
mod leaks;
mod worker;

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{panic, process};

pub use last_thread::main_thread_ends;
use rustix::thread::{Timespec, nanosleep};
use urxe_net::ProcessStatic;
use worker::Worker;

use crate::driver::{Engine, Running};
use crate::os::sync::Mutex;
use crate::{Io, Result};

/// How long an exit tries for a lock that is held, perhaps by the very thread that exits.
const LOCK_WAIT: Duration = Duration::from_millis(200);
/// How long an exit waits for disconnections to be sent and leaks reported. It never waits for answers.
const WORKER_WAIT: Duration = Duration::from_secs(1);

static REGISTRY: ProcessStatic<Registry> = ProcessStatic::new();
static SEES_EVERY_EXIT: OnceLock<fn() -> bool> = OnceLock::new();

struct Registry {
    /// The owner of the devices. The child of a `vfork` shares this memory, and runs no fork handler to reset it.
    pid: u32,
    devices: Mutex<Vec<Arc<Device>>>,
}

impl Default for Registry {
    fn default() -> Self {
        Self { pid: process::id(), devices: Mutex::default() }
    }
}

impl Registry {
    fn of_this_process() -> Option<&'static Self> {
        REGISTRY.existing().filter(|registry| registry.pid == process::id())
    }
}

struct Device {
    engine: Arc<Engine>,
    running: Mutex<Option<Running>>,
    worker: Worker,
}

impl Device {
    fn stop_threads(&self) {
        self.worker.stop();
        let running = self.running.lock().take();
        drop(running);
    }
}

/// A running device that an exit will shut down. Dropping this stops the device.
pub struct Registered {
    pub engine: Arc<Engine>,
    pub io: Io,
    device: Arc<Device>,
}

impl Registered {
    pub fn new(running: Running) -> Result<Self> {
        let (engine, io) = (running.engine.clone(), running.io);
        let running = Mutex::new(Some(running));
        let device = Arc::new(Device { engine: engine.clone(), running, worker: Worker::default() });
        REGISTRY.get().devices.lock().push(device.clone());
        let registered = Self { engine, io, device };
        if SEES_EVERY_EXIT.get().is_some_and(|sees_every_exit| sees_every_exit()) {
            registered.engine.adapter.allow_delayed_acks();
        }
        if registered.engine.config.strict {
            registered.start_exit_worker()?;
        }
        last_thread::watch_if_needed();
        Ok(registered)
    }

    /// Starts the thread that, at an exit, disconnects the device's peers and in strict mode reports its leaks.
    pub fn start_exit_worker(&self) -> Result<()> {
        self.device.worker.start(&self.engine)
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        REGISTRY.get().devices.lock().retain(|device| !Arc::ptr_eq(device, &self.device));
        self.device.stop_threads();
    }
}

/// This is a destructor so that it runs after the program's `atexit` handlers, which may still use or destroy objects.
#[allow(unsafe_code)]
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

extern "C" fn at_exit() {
    let _ = panic::catch_unwind(|| notify_peers(true));
}

/// The caller promises to call [`before_immediate_exit`] before `_exit`, `_Exit` and `quick_exit`.
/// Devices then delay their ACKs, since an exit will send those that are owed.
///
/// `has_no_other_exit` returns whether the program ends only through the C library. It is called when a device
/// starts, so a process that opens none pays nothing for the answer.
pub fn promise_every_exit(has_no_other_exit: fn() -> bool) {
    SEES_EVERY_EXIT.get_or_init(|| has_no_other_exit);
}

/// Shuts the devices down before an exit that runs no destructors. This is safe in a signal handler, and in the child
/// of a `fork` or `vfork`.
pub fn before_immediate_exit() {
    notify_peers(false);
}

/// The program is about to close descriptors of the devices, which ends them as an exit would.
/// Their objects then behave as in a forked child, and the devices can be opened afresh.
///
/// # Safety
///
/// Every thread that uses a device must do so within a [`Call`](crate::os::calls::Call), and never keep a reference
/// into one beyond that. Memory of a `Buffer` is no longer guarded by its lock afterwards.
#[allow(unsafe_code)]
pub unsafe fn before_descriptors_close() {
    let Some(registry) = Registry::of_this_process() else { return };
    crate::os::calls::pause(|| {
        notify_peers(false);
        let devices = std::mem::take(&mut *registry.devices.lock());
        if !devices.is_empty() {
            tracing::info!("the program has closed the device's descriptors: it must open the device again");
            devices.iter().for_each(|device| device.stop_threads());
            // SAFETY: our threads have stopped, and the program's are outside all verbs.
            unsafe { urxe_net::Generation::advance() };
        }
    });
}

/// Sends the ACKs that are owed, and then has each device's worker disconnect its peers.
fn notify_peers(report_leaks: bool) {
    let Some(registry) = Registry::of_this_process() else { return };
    let Some(devices) = retry(LOCK_WAIT, || registry.devices.try_lock()) else { return };
    // The ACKs go first, since a peer that has been disconnected would flush the requests that they complete.
    retry(LOCK_WAIT, || {
        let locked_out = devices.iter().filter(|device| !device.engine.adapter.send_owed_acks());
        (locked_out.count() == 0).then_some(())
    });
    devices.iter().for_each(|device| device.worker.request_shutdown(report_leaks));
    retry(WORKER_WAIT, || devices.iter().all(|device| device.worker.is_idle()).then_some(()));
}

/// Calls `attempt` until it returns `Some`, or `limit` has passed.
fn retry<T>(limit: Duration, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let outcome = attempt();
        if outcome.is_some() || start.elapsed() >= limit {
            return outcome;
        }
        // Unlike the C library's, this sleep is no cancellation point.
        let _ = nanosleep(&Timespec { tv_sec: 0, tv_nsec: 200_000 });
    }
}
