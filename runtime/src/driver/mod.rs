//! Carries out the [`policy`](crate::policy): the adapter, joined to its sockets, its threads and a clock.
//!
//! Posting, polling and waiting do the protocol's work on the caller's thread. The background thread does it
//! when the program makes no calls.

mod arrivals;
mod background;
mod callers;
mod channel;
mod delays;
pub mod event_loop;
pub mod exit;
mod faults;
pub mod gsi;
mod identity;
mod polling;
mod port_checks;
mod posting;
mod quota;
mod rounds;
mod running;
mod stat_server;
mod tap;
mod timer;
mod waiting;
mod wire;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};

use arrivals::Arrivals;
use background::Command;
use callers::Callers;
pub use channel::CompletionChannel;
use crossbeam_channel::Sender;
use crossbeam_utils::CachePadded;
use gsi::Gsi;
pub use identity::Identity;
pub use posting::LockedSendQueue;
use quota::Quotas;
pub use quota::{Quota, Ticket};
pub use running::Running;
use rxe_core::{EventKind, Instant, Mtu, PortView};
use tap::Tap;
use timer::{Kernel, WakeTimer};
use urxe_net::{Clock, Notice, Port, QP_RANGE, Receiver};
pub use waiting::{Enter, Served};

use crate::adapter::{Adapter, Census, Settings};
use crate::observe::journal::Journal;
use crate::os::sync::Mutex;
use crate::os::{AsyncEvent, AtomicInstant, EventQueue, RestartWatches, SourceId, net_error, os_error};
use crate::{Config, Result};

pub struct Engine {
    pub identity: Arc<Identity>,
    pub adapter: Adapter,
    pub port: Arc<Port>,
    pub config: Config,
    pub quotas: Quotas,
    pub gsi: Gsi,
    pub tap: Arc<Tap>,
    pub census: Census,
    journal: Option<Journal>,
    /// The device's number in the flight recorder.
    pub recorded_as: u8,
    /// Serialises atomics on guarded memory, where each is a separate read and write.
    pub atomics: Arc<Mutex<()>>,
    /// Only the holder of this lock reads the sockets, which keeps packets in order.
    receiver: CachePadded<Mutex<Receiver>>,
    callers: Callers,
    timer: WakeTimer,
    /// When an RDMA WRITE that raises no completion last finished. The next field counts only those that the
    /// background thread placed.
    written_at: CachePadded<AtomicInstant>,
    written_in_background_at: AtomicInstant,
    /// How many events wait in all completion channels.
    unread_events: Arc<AtomicUsize>,
    restart_watches: RestartWatches,
    commands: Sender<Command>,
    unused_qp_range: Mutex<Option<u32>>,
    /// Where the port's events go: one queue for each context.
    listeners: Mutex<Vec<Weak<EventQueue<AsyncEvent>>>>,
    pub clock: Clock,
}

impl Engine {
    fn new(identity: &Arc<Identity>, config: &Config, commands: Sender<Command>) -> Result<Self> {
        let (port, receiver) = Port::open(&identity.port).map_err(net_error)?;
        let mut seed = [0; 16];
        rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty())
            .map_err(|error| os_error("draw keys", error))?;
        let clock = Clock::start();
        let tap = Tap::new(config, &identity.name, &port, clock)?;
        let limits = config.limits(tap.stream);
        if config.worst_case {
            tracing::info!("the worst case has the seed {}", tap.seed);
        }
        let settings = Settings {
            seed: u128::from_ne_bytes(seed),
            window: Settings::window_for(port.receive_buffer()),
            lanes: std::thread::available_parallelism().map_or(1, usize::from).saturating_mul(2).min(16),
            limits,
        };
        let adapter = Adapter::new(settings, || tap.wire());
        let journal =
            config.journal.as_deref().and_then(|directory| Journal::open(directory, &identity.name));
        if let Some(journal) = &journal {
            adapter.set_journal(journal.lanes());
            tap.set_journal(journal.faults());
        }
        Ok(Self {
            identity: identity.clone(),
            adapter,
            journal,
            recorded_as: crate::observe::recorder::start(config.recorder(), &identity.name),
            tap,
            census: Census::default(),
            config: config.clone(),
            quotas: Quotas::new(&limits),
            gsi: Gsi::default(),
            atomics: Arc::default(),
            receiver: Mutex::new(receiver).into(),
            callers: Callers::new(),
            timer: WakeTimer::new(),
            written_at: CachePadded::default(),
            written_in_background_at: AtomicInstant::default(),
            unread_events: Arc::default(),
            restart_watches: RestartWatches::default(),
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
        look(PortView { gids: &link.addresses, mtu: Mtu::for_link(link.mtu), subnet: link.subnet })
    }

    /// Wakes the background thread or advances its timer. Call this after anything that may have brought the
    /// protocol's deadline closer.
    #[inline]
    pub fn wake_if_due(&self) {
        self.timer.note_change(|| self.adapter.deadline(), self);
    }

    /// Sends the posts that are held for batching. A verb calls this before it removes something that they
    /// may need.
    pub fn send_held(&self) {
        self.adapter.run_all(self.now());
        self.wake_if_due();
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
        crate::observe::recorder::note_event(kind, Default::default(), Default::default());
        let listeners = self.listeners.lock();
        listeners
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|events| events.push(SourceId::NONE, AsyncEvent { kind, tag: None }));
    }

    fn on_notice(&self, notice: &Notice) {
        if let Notice::LinkChanged { before, after } = notice {
            if before.addresses != after.addresses {
                self.raise_port_event(EventKind::GidChange);
            }
            if before.lid() != after.lid() {
                self.raise_port_event(EventKind::LidChange);
            }
            if before.up != after.up {
                self.adapter.count(|counters| counters.link_downed += u64::from(before.up));
                self.raise_port_event(if after.up { EventKind::PortActive } else { EventKind::PortError });
            }
        }
        self.gsi.notice(self, notice);
    }
}

impl Kernel for Engine {
    fn wake(&self) {
        self.port.wake();
    }

    fn wake_at(&self, at: Instant) {
        self.port.wake_after(at - self.now());
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if let Some(journal) = self.journal.take() {
            journal.close();
        }
    }
}
