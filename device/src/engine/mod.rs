//! The running device: the protocol, joined to its sockets and a clock.
//!
//! Posting, polling and waiting do the work on the caller's thread. The background thread serves when
//! nobody calls. [`ownership`] decides which.

mod arrivals;
mod background;
pub(crate) mod doorbells;
mod faults;
mod instant;
mod linger;
mod ownership;
mod polling;
mod running;
mod schedule;
mod signals;
mod spawn;
mod spin;
mod timing;
mod unread;
mod waiting;
mod wire;

use std::ops::Range;
use std::sync::atomic::AtomicU8;
use std::sync::{Arc, Weak};

use arrivals::Arrivals;
use background::Command;
use crossbeam_channel::Sender;
use crossbeam_utils::CachePadded;
pub(crate) use instant::AtomicInstant;
pub(crate) use linger::Linger;
use linger::Writes;
use ownership::{Input, Ownership};
use polling::Polls;
pub(crate) use running::Running;
use rxe_core::{EventKind, Instant, Limits, Mtu, PortView};
use schedule::Schedule;
pub(crate) use signals::BlockedSignals;
pub(crate) use spawn::own_threads;
pub use spawn::spawn;
pub(crate) use timing::EPOLL_WAITS_AFTER_EVENT;
use urxe_net::{Clock, Notice, Port, QP_RANGE, Receiver};
use waiting::Waits;
pub(crate) use waiting::{Awaited, Departure};
pub(crate) use wire::SocketWire;

use crate::gsi::Gsi;
use crate::hca::{Census, Hca, Settings};
use crate::identity::Identity;
use crate::journal::Journal;
use crate::quota::Quotas;
use crate::sync::{Mutex, MutexGuard};
use crate::tap::Tap;
use crate::verbs::events::{AsyncEvent, EventQueue};
use crate::{Config, Error, Result};

pub(crate) struct Engine {
    pub identity: Arc<Identity>,
    pub hca: Hca,
    pub port: Arc<Port>,
    pub config: Config,
    pub quotas: Quotas,
    pub gsi: Gsi,
    pub tap: Arc<Tap>,
    pub census: Census,
    journal: Option<Journal>,
    /// Makes the atomics on guarded memory atomic.
    pub atomics: Arc<Mutex<()>>,
    ownership: Ownership<Receiver>,
    schedule: Schedule,
    polls: CachePadded<Polls>,
    waits: CachePadded<Waits>,
    writes: CachePadded<Writes>,
    commands: Sender<Command>,
    unused_qp_range: Mutex<Option<u32>>,
    /// Where the port's events go: one queue for each context.
    listeners: Mutex<Vec<Weak<EventQueue<AsyncEvent>>>>,
    pub clock: Clock,
}

pub(crate) fn net_error(error: urxe_net::Error) -> Error {
    Error::new(error.errno(), error.to_string())
}

pub(crate) fn os_error(doing: &str, error: impl Into<std::io::Error>) -> Error {
    let error = error.into();
    Error::new(error.raw_os_error().unwrap_or(libc::EIO), format!("cannot {doing}: {error}"))
}

impl Engine {
    fn new(identity: &Arc<Identity>, config: &Config, commands: Sender<Command>) -> Result<Self> {
        let (port, receiver) = Port::open(&identity.port).map_err(net_error)?;
        let mut seed = [0; 16];
        rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty())
            .map_err(|error| os_error("draw keys", error))?;
        let limits = if config.strict { Limits::strict() } else { Limits::default() };
        let settings = Settings {
            seed: u128::from_ne_bytes(seed),
            window: Settings::window_for(port.receive_buffer()),
            lanes: std::thread::available_parallelism().map_or(1, usize::from).saturating_mul(2).min(16),
            limits,
        };
        let clock = Clock::start();
        let tap = Tap::new(config, &port, clock)?;
        let hca = Hca::new(settings, || tap.wire());
        let journal =
            config.journal.as_deref().and_then(|directory| Journal::open(directory, &identity.name));
        if let Some(journal) = &journal {
            hca.set_journal(journal.lanes());
            tap.set_journal(journal.faults());
        }
        Ok(Self {
            identity: identity.clone(),
            hca,
            journal,
            tap,
            census: Census::default(),
            config: config.clone(),
            quotas: Quotas::new(&limits),
            gsi: Gsi::default(),
            atomics: Arc::default(),
            ownership: Ownership::new(receiver),
            schedule: Schedule::default(),
            polls: CachePadded::default(),
            waits: Waits::new(&port).into(),
            writes: CachePadded::default(),
            commands,
            unused_qp_range: Mutex::new(Some(port.first_qp_range())),
            listeners: Mutex::default(),
            clock,
            port,
        })
    }

    #[inline]
    pub fn now(&self) -> Instant {
        Instant::from_nanos(self.clock.nanos())
    }

    pub fn claim_qp_range(&self) -> Result<Range<u32>> {
        let first = self
            .unused_qp_range
            .lock()
            .take()
            .map_or_else(|| self.port.claim_qp_range().map_err(net_error), Ok)?;
        Ok(first..first + QP_RANGE)
    }

    pub fn with_port<R>(&self, look: impl FnOnce(PortView<'_>) -> R) -> R {
        let link = self.port.link();
        look(PortView { gids: &link.addresses, mtu: Mtu::for_link(link.mtu) })
    }

    #[inline]
    fn apply(&self, input: Input) {
        if self.ownership.apply(input) {
            self.port.wake();
        }
    }

    /// If a timer is due, first reads all that had arrived by `now`: its answer may be among that.
    #[inline]
    fn catch_up<'a>(&self, now: Instant, receiver: impl FnOnce() -> Option<MutexGuard<'a, Receiver>>) {
        if self.hca.needs_catch_up(now)
            && let Some(receiver) = receiver()
        {
            self.drain(receiver);
            self.hca.caught_up(now);
        }
    }

    fn drain(&self, mut receiver: MutexGuard<'_, Receiver>) {
        let mut arrivals = Arrivals::new(self);
        receiver.drain(&mut arrivals);
        drop(receiver);
        arrivals.finish();
    }

    /// Whether work is due that another thread may be keeping this one from, perhaps for want of its CPU.
    fn waits_for_a_lane(&self, now: Instant) -> bool {
        self.hca.deadline() <= now && self.hca.is_busy()
    }

    pub fn listen(&self, events: &Arc<EventQueue<AsyncEvent>>) {
        let mut listeners = self.listeners.lock();
        listeners.retain(|listener| listener.strong_count() > 0);
        listeners.push(Arc::downgrade(events));
    }

    pub fn contexts(&self) -> usize {
        self.listeners.lock().iter().filter(|listener| listener.strong_count() > 0).count()
    }

    pub fn raise_port_event(&self, kind: EventKind) {
        let listeners = self.listeners.lock();
        listeners
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|events| events.push(None, AsyncEvent { kind, tag: None }));
    }

    fn on_notice(&self, notice: &Notice) {
        if let Notice::LinkChanged { before, after } = notice {
            if before.addresses != after.addresses {
                self.raise_port_event(EventKind::GidChange);
            }
            if before.up != after.up {
                self.hca.count(|counters| counters.link_downed += u64::from(before.up));
                self.raise_port_event(if after.up { EventKind::PortActive } else { EventKind::PortError });
            }
        }
        self.gsi.notice(self, notice);
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.journal.take().into_iter().for_each(Journal::close);
    }
}
