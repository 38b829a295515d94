//! The background thread. It watches the sockets when no caller polls, and stands back when one does.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, TryRecvError};
use rxe_core::{EventKind, Instant};
use urxe_net::{Io, Waiter};

use super::handover::{LEASE, share_cpu};
use super::{Engine, Inbox, net_error, os_error, spawn};
use crate::hca::Poller;
use crate::{Config, Error, Result, stat};

/// As it stands back, it looks this often for whether callers still poll: first the one, and in the
/// end the other. After that they hold it off with a lease, which spares them its wake-ups. All this
/// bounds how long a gathered post or a packet can be left waiting.
const FIRST_NAP: Duration = Duration::from_micros(100);
const LONGEST_NAP: Duration = Duration::from_micros(800);
/// The longest that it keeps watch, whatever callers do, after they have left packets waiting.
const LONGEST_DISTRUST: Duration = Duration::from_millis(100);
/// How long it spins for the next packet while the program is away. The count decides on a slow
/// machine, where a sleep costs more too.
const SPIN: Duration = Duration::from_micros(100);
const SPIN_LOOKS: u32 = 64;
/// How long without a poll before the program counts as away.
const AWAY: Duration = Duration::from_millis(1);
/// Enough to empty a socket of one peer's window, and an end if others keep filling it.
const LAST_SWEEPS: usize = 64;

/// An engine with its thread, which ends when this is dropped.
pub(crate) struct Running {
    pub engine: Arc<Engine>,
    pub io: Io,
    /// The thread stops when its channel is closed.
    thread: Option<(Sender<()>, JoinHandle<()>)>,
    stat: Option<stat::Server>,
}

impl Running {
    pub fn start(name: &str, config: &Config, netdev: Option<&str>) -> Result<Self> {
        let engine = Arc::new(Engine::new(config, netdev)?);
        if config.strict {
            crate::leaks::watch(&engine);
        }
        let (report, started) = crossbeam_channel::bounded(1);
        let (stop, stopped) = crossbeam_channel::bounded(1);
        let theirs = engine.clone();
        let thread = spawn("urxe", move || {
            // An io_uring belongs to the thread that makes it.
            let waiter = Waiter::new(theirs.port.clone()).map_err(net_error);
            let _ = report.send(waiter.as_ref().map(Waiter::io).map_err(Error::clone));
            let Ok(waiter) = waiter else { return };
            if catch_unwind(AssertUnwindSafe(|| Background::new(&theirs, waiter).run(&stopped))).is_err() {
                theirs.raise_port_event(EventKind::DeviceFatal);
            }
        });
        let thread = Some((stop, thread.map_err(|error| os_error("start a thread", error))?));
        let mut running = Self { engine, io: config.io, thread, stat: None };
        running.io =
            started.recv().map_err(|_| Error::new(libc::EIO, "the device's thread failed to start"))??;
        running.stat = stat::Server::start(&running.engine, name, running.io)
            .inspect_err(|error| tracing::warn!("urxe stat will not see {name}: {error}"))
            .ok();
        Ok(running)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let Some((stop, thread)) = self.thread.take() else { return };
        drop(stop);
        self.engine.port.wake();
        // It may hold the last reference itself, in the course of handling an event.
        if thread.thread().id() != std::thread::current().id() {
            let _ = thread.join();
        }
    }
}

#[derive(Clone, Copy)]
enum Duty {
    Watch,
    StandBack { nap: Duration },
    Leased,
}

struct Background<'a> {
    engine: &'a Engine,
    waiter: Waiter,
    now: Instant,
    /// When callers were last seen to poll.
    last_poll: Instant,
    last_packet: Option<Instant>,
    /// How often it has found nothing since then.
    vain_looks: u32,
    distrust: Duration,
    distrust_until: Instant,
}

impl<'a> Background<'a> {
    fn new(engine: &'a Engine, waiter: Waiter) -> Self {
        let (now, last_poll, last_packet, vain_looks, distrust, distrust_until) = Default::default();
        Self { engine, waiter, now, last_poll, last_packet, vain_looks, distrust, distrust_until }
    }

    fn run(&mut self, stop: &Receiver<()>) {
        let mut duty = Duty::Watch;
        while stop.try_recv() == Err(TryRecvError::Empty) {
            duty = match duty {
                Duty::Watch => self.watch(),
                Duty::StandBack { nap } => self.stand_back(nap),
                Duty::Leased => self.sleep_on_lease(),
            };
            while let Some(notice) = self.waiter.next_notice() {
                // A dead neighbour's last packets come before the news of its death.
                (0..LAST_SWEEPS).take_while(|_| self.sweep()).for_each(drop);
                self.work_off_backlogs();
                self.engine.on_notice(&notice);
            }
            if self.engine.gsi.deadline() <= self.now {
                self.engine.gsi.expire(self.engine, self.now);
            }
            if self.engine.tap.deadline() <= self.now {
                self.engine.expire_faults();
            }
        }
        self.engine.tap.drain();
    }

    fn watch(&mut self) -> Duty {
        let Engine { hca, handover, receiver, .. } = self.engine;
        let expects_more =
            self.last_packet.is_some_and(|at| self.now - at < SPIN || self.vain_looks < SPIN_LOOKS);
        let spins = expects_more && self.now - self.last_poll > AWAY;
        let mut received = 0;
        let polls_will_linger = self.engine.linger.learn_from(|| {
            let mut inbox = Inbox::new(self.engine);
            if spins {
                received = self.waiter.spin(&mut receiver.lock(), &mut inbox);
            } else {
                let timeout = self.fall_asleep(|| hca.deadline());
                received = self.waiter.wait(&mut receiver.lock(), timeout, &mut inbox);
                handover.wake_up();
            }
            self.now = inbox.finish();
        });
        self.engine.catch_up(self.now);
        hca.progress(self.now);
        self.vain_looks = self.vain_looks.saturating_add(1);
        if received > 0 {
            (self.last_packet, self.vain_looks) = (Some(self.now), 0);
        }
        if spins {
            share_cpu(received > 0);
        }
        let trusts = polls_will_linger || self.now >= self.distrust_until;
        if self.callers_have_polled() && trusts && handover.try_stand_back() {
            return Duty::StandBack { nap: FIRST_NAP };
        }
        Duty::Watch
    }

    /// Announces a sleep that ends by `deadline` and by the deadlines that only this thread keeps.
    fn fall_asleep(&self, deadline: impl FnOnce() -> Instant) -> Option<Duration> {
        let Engine { gsi, tap, handover, .. } = self.engine;
        let deadline = handover.fall_asleep(|| deadline().min(gsi.deadline()).min(tap.deadline()));
        (deadline != Instant::NEVER).then(|| deadline - self.engine.now())
    }

    fn stand_back(&mut self, nap: Duration) -> Duty {
        let Engine { hca, handover, port, .. } = self.engine;
        self.waiter.nap(nap.min(self.engine.tap.deadline() - self.now));
        self.now = self.engine.now();
        // A poller may be filling its queue just now. That will do for these few naps, and not for the lease.
        let is_posting = handover.take_posts() || hca.is_busy();
        if !((self.callers_have_polled() || is_posting) && handover.callers_poll()) {
            return self.step_in();
        }
        // Callers may poll just often enough to keep it away, and too seldom to do the work.
        self.engine.catch_up(self.now);
        hca.progress_for(Poller::BYSTANDER, self.now);
        if nap < LONGEST_NAP {
            return Duty::StandBack { nap: nap * 2 };
        }
        self.distrust = Duration::ZERO;
        port.renew_lease(LEASE / 2);
        handover.ask_for_renewal();
        Duty::Leased
    }

    fn sleep_on_lease(&mut self) -> Duty {
        let handover = &self.engine.handover;
        let timeout = self.fall_asleep(|| Instant::NEVER);
        let has_run_out = self.waiter.nap_on_lease(timeout);
        handover.wake_up();
        self.now = self.engine.now();
        if handover.callers_poll() && (!has_run_out || handover.ask_for_renewal()) {
            return Duty::Leased;
        }
        self.callers_have_polled();
        self.step_in()
    }

    fn step_in(&mut self) -> Duty {
        let was_called_back = !self.engine.handover.callers_poll();
        self.engine.handover.step_in();
        let left_waiting = self.sweep();
        if left_waiting && !was_called_back {
            self.distrust = (self.distrust * 2).clamp(FIRST_NAP, LONGEST_DISTRUST);
            self.distrust_until = self.now + self.distrust;
        }
        Duty::Watch
    }

    /// Takes some of what waits in the sockets, and gives whether there was any.
    fn sweep(&mut self) -> bool {
        let mut inbox = Inbox::new(self.engine);
        let received = self.engine.receiver.lock().sweep(&mut inbox);
        self.now = inbox.finish();
        received > 0
    }

    fn work_off_backlogs(&self) {
        let _alone = self.engine.receiver.lock();
        // A batch begins with them.
        drop(self.engine.hca.receiving(self.now));
    }

    fn callers_have_polled(&mut self) -> bool {
        let have_polled = self.engine.handover.take_polls();
        if have_polled {
            self.last_poll = self.now;
        }
        have_polled
    }
}
