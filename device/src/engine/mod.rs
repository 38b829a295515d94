//! The running device: the protocol, joined to its sockets and a clock.
//!
//! Posting and polling do the work on the caller's thread. The background thread serves when
//! nobody calls.

mod background;
mod faults;
mod handover;
mod inbox;
mod linger;
mod spawn;
mod wire;

use std::ops::Range;
use std::sync::{Arc, Weak};

use crate::sync::Mutex;
pub(crate) use background::Running;
use crossbeam_utils::CachePadded;
use handover::Handover;
use inbox::Inbox;
use linger::Linger;
use rxe_core::inspect::Census;
use rxe_core::{Cq, EventKind, Instant, Limits, Mtu, PortView};
pub(crate) use spawn::spawn;
use urxe_net::{Notice, Port, QP_RANGE, Receiver};
pub(crate) use wire::SocketWire;

use crate::gsi::Gsi;
use crate::hca::{Hca, Poller, Settings};
use crate::quota::Quotas;
use crate::tap::Tap;
use crate::verbs::events::{AsyncEvent, EventQueue};
use crate::{Config, Error, Result};

/// More in flight than this gains nothing on a LAN, and makes each loss dearer.
const MOST_WINDOW: usize = 1 << 20;

pub(crate) struct Engine {
    pub hca: Hca,
    pub port: Arc<Port>,
    pub config: Config,
    pub quotas: Quotas,
    pub gsi: Gsi,
    pub tap: Arc<Tap>,
    pub census: Census,
    pub handover: Handover,
    pub linger: CachePadded<Linger>,
    /// Makes the atomics on guarded memory atomic.
    pub atomics: Arc<Mutex<()>>,
    /// Whoever holds it takes packets from the sockets for all, which keeps packets in order.
    receiver: CachePadded<Mutex<Receiver>>,
    unused_qp_range: Mutex<Option<u32>>,
    /// Where the port's events go: one queue for each context.
    listeners: Mutex<Vec<Weak<EventQueue<AsyncEvent>>>>,
    pub started: std::time::Instant,
}

pub(crate) fn net_error(error: urxe_net::Error) -> Error {
    Error::new(error.errno(), error.to_string())
}

pub(crate) fn os_error(doing: &str, error: impl Into<std::io::Error>) -> Error {
    let error = error.into();
    Error::new(error.raw_os_error().unwrap_or(libc::EIO), format!("cannot {doing}: {error}"))
}

impl Engine {
    fn new(config: &Config, netdev: Option<&str>) -> Result<Self> {
        let (udp_port, io) = (config.udp_port, config.io);
        let (port, receiver) =
            Port::open(&urxe_net::Config { netdev: netdev.map(String::from), udp_port, io })
                .map_err(net_error)?;
        let mut seed = [0; 16];
        rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty())
            .map_err(|error| os_error("draw keys", error))?;
        let limits = if config.strict { Limits::strict() } else { Limits::default() };
        let settings = Settings {
            seed: u128::from_ne_bytes(seed),
            udp_port,
            // The peer's buffer is likely as large as ours, and the kernel's overhead counts against it too.
            window: (port.receive_buffer() / 3).min(MOST_WINDOW) as u64,
            lanes: std::thread::available_parallelism().map_or(1, usize::from).saturating_mul(2).min(16),
            limits,
        };
        let started = std::time::Instant::now();
        let tap = Tap::new(config, &port, started)?;
        Ok(Self {
            hca: Hca::new(settings, || tap.wire()),
            tap,
            census: Census::default(),
            config: config.clone(),
            quotas: Quotas::new(&limits),
            gsi: Gsi::default(),
            handover: Handover::default(),
            linger: CachePadded::default(),
            atomics: Arc::default(),
            receiver: Mutex::new(receiver).into(),
            unused_qp_range: Mutex::new(Some(port.first_qp_range())),
            listeners: Mutex::default(),
            started,
            port,
        })
    }

    #[inline]
    pub fn now(&self) -> Instant {
        Instant::default() + self.started.elapsed()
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

    /// One round of work on a polling caller's thread.
    #[inline]
    pub fn poll(&self, cq: &Cq) {
        let round = self.handover.begin_round();
        let poller = Poller::new(handover::this_thread(), cq);
        let mut inbox = Inbox::for_poller(self, poller);
        let received = self.receiver.try_lock().map_or(0, |mut receiver| receiver.poll(&mut inbox));
        let now = inbox.finish();
        self.catch_up(now);
        if self.hca.progress_for(poller, now) {
            self.linger.note_write(now);
        }
        if self.handover.end_round(round, now) {
            self.port.renew_lease(handover::LEASE);
        }
        self.wake_if_due();
        handover::share_cpu(received > 0);
    }

    /// If a timer is due, first reads all that had arrived by `now`: its answer may be among that.
    #[inline]
    fn catch_up(&self, now: Instant) {
        if self.hca.needs_catch_up(now)
            && let Some(mut receiver) = self.receiver.try_lock()
        {
            let mut inbox = Inbox::new(self);
            // A socket that others keep filling is never empty, but it cannot have held more than this.
            while receiver.sweep(&mut inbox) > 0 && inbox.bytes < self.port.receive_buffer() {}
            drop(receiver);
            inbox.finish();
            self.hca.caught_up(now);
        }
    }

    /// For a poll that found completions waiting. A program that always does must not starve the rest.
    #[inline]
    pub fn poll_if_overdue(&self, cq: &Cq) {
        if self.handover.is_work_overdue(self.now()) { self.poll(cq) } else { self.handover.note_poll() }
    }

    /// To be called after anything that may have brought the protocol's deadline closer.
    #[inline]
    pub fn wake_if_due(&self) {
        if self.handover.is_asleep_on_watch() {
            self.wake_by(self.hca.deadline());
        }
    }

    /// Makes sure that the background thread looks at its deadlines by then.
    pub fn wake_by(&self, deadline: Instant) {
        if self.handover.would_oversleep(deadline) {
            self.port.wake();
        }
    }

    /// A caller is about to sleep until an event, so the background thread must watch the sockets.
    pub fn expect_sleep(&self) {
        if self.handover.note_arm() {
            self.port.wake();
        }
    }

    pub fn listen(&self, events: &Arc<EventQueue<AsyncEvent>>) {
        let mut listeners = self.listeners.lock();
        listeners.retain(|listener| listener.strong_count() > 0);
        listeners.push(Arc::downgrade(events));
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
