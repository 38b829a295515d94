//! Where the background thread sleeps, and does the housekeeping.

use std::io;
use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use crate::receiver::LARGE;
use crate::uring::Uring;
use crate::{Datagrams, Doorbell, Error, Io, Notice, Port, Readiness, Receiver, Sink, sys};

/// By default the kernel lets a timer of this thread run 50 µs late.
const TIMER_SLACK_NANOS: u64 = 1000;

const PEEKS_BETWEEN_CHORES: u32 = 64;
/// The ring hands over a packet a microsecond later than `recvmsg`, which only bulk or an event to signal makes
/// up for. So after this many deliveries in a row with neither, peeks do without it.
const SMALL_DELIVERIES: u32 = 16;

/// The descriptors that end a sleep, apart from the UDP sockets.
pub(crate) struct Chores {
    pub fds: [libc::pollfd; Chores::COUNT],
}

impl Chores {
    pub const COUNT: usize = 4;

    fn of(port: &Port) -> Chores {
        let fds = [port.alarm.raw(), port.timer.raw(), port.monitor.raw(), port.member.raw()];
        Chores { fds: fds.map(sys::readable) }
    }

    fn run(self, port: &Port) {
        let [alarm, timer, link, neighbours] = self.fds.map(|fd| fd.revents != 0);
        if link {
            port.monitor.clear();
            port.follow_link();
        }
        if neighbours {
            port.member.serve(&port.view());
        }
        if timer {
            port.timer.take_expiry();
        }
        if alarm {
            port.alarm.clear();
        }
    }
}

/// Made and used on the background thread only. Any sleep may end early.
///
/// On io_uring, [`Self::sleep`] and [`Self::peek`] take datagrams from the sockets. To keep them in
/// order, no other thread may read from then until [`Self::deliver`].
pub struct Waiter {
    /// `None` on plain sockets.
    uring: Option<Uring>,
    sockets: Readiness,
    port: Arc<Port>,
    /// Calls of [`Self::peek`] that have not used the ring, since the last look at the chores.
    peeks: u32,
    /// Since the last sleep, event or large delivery.
    small_deliveries: u32,
}

impl Waiter {
    /// Picks the back end.
    pub fn new(port: Arc<Port>) -> Result<Waiter, Error> {
        let uring = match port.config.io {
            Io::Sockets => None,
            Io::Uring => Some(Uring::new(&port).map_err(Error::UringRefused)?),
            Io::Auto => Uring::new(&port)
                .inspect_err(|error| tracing::info!(%error, "no io_uring: using sockets"))
                .ok(),
        };
        if let Err(error) = rustix::thread::set_current_timer_slack(NonZero::new(TIMER_SLACK_NANOS)) {
            tracing::debug!(%error, "timers keep their default slack");
        }
        Ok(Waiter { uring, sockets: Readiness::new(port.clone()), port, peeks: 0, small_deliveries: 0 })
    }

    /// The back end in use. Never [`Io::Auto`].
    pub fn io(&self) -> Io {
        if self.uring.is_some() { Io::Uring } else { Io::Sockets }
    }

    /// [`Self::sleep`] and [`Self::deliver`], for a program with one thread.
    pub fn wait(
        &mut self,
        receiver: &mut Receiver,
        timeout: Option<Duration>,
        sink: &mut impl Sink,
    ) -> usize {
        self.sleep(timeout);
        self.deliver(receiver, sink)
    }

    /// Sleeps until datagrams, [`Port::wake`], [`Port::wake_after`], housekeeping or the timeout.
    pub fn sleep(&mut self, timeout: Option<Duration>) {
        self.small_deliveries = 0;
        self.wait_for_any(timeout);
    }

    fn wait_for_any(&mut self, timeout: Option<Duration>) {
        self.peeks = 0;
        let mut chores = Chores::of(&self.port);
        if self.receives_by_ring() {
            self.on_ring(|uring| uring.sleep(&mut chores, timeout));
        } else {
            self.sockets.wait_for_any(&mut chores.fds, timeout);
        }
        chores.run(&self.port);
    }

    fn receives_by_ring(&self) -> bool {
        self.uring.is_some() && self.small_deliveries < SMALL_DELIVERIES
    }

    /// As [`Self::sleep`] with no timeout left, but cheaper, for a thread that spins.
    pub fn peek(&mut self) {
        if self.receives_by_ring() || self.peeks == PEEKS_BETWEEN_CHORES {
            return self.wait_for_any(Some(Duration::ZERO));
        }
        if self.peeks == 0 {
            let mut chores = Chores::of(&self.port);
            self.on_ring(|uring| uring.stop_receiving(&mut chores));
            chores.run(&self.port);
        }
        self.peeks += 1;
    }

    /// Delivers what ended the last sleep: a bounded number of [`Datagrams`](crate::Datagrams),
    /// which it returns.
    pub fn deliver(&mut self, receiver: &mut Receiver, sink: &mut impl Sink) -> usize {
        // A small answer leaves sooner by a plain call too.
        self.uring.iter().for_each(|uring| uring.set_bypassed(!self.receives_by_ring()));
        let mut has_large = false;
        let sink = &mut |datagrams: Datagrams<'_>| {
            has_large |= datagrams.bytes.len() > LARGE;
            sink.receive(datagrams);
        };
        let mut delivered = self.uring.as_mut().map_or(0, |uring| uring.deliver(receiver, sink));
        if self.peeks > 0 {
            delivered += receiver.poll(sink);
        } else if !self.receives_by_ring() {
            delivered += receiver.read_ready(&self.sockets, sink);
        }
        self.small_deliveries =
            if has_large { 0 } else { self.small_deliveries.saturating_add((delivered > 0).into()) };
        delivered
    }

    /// Sleeps as [`Self::sleep`] does, but leaves datagrams to other threads and is not woken by one.
    pub fn stand_by(&mut self, timeout: Option<Duration>) {
        let mut chores = Chores::of(&self.port);
        self.on_ring(|uring| uring.stop_receiving(&mut chores));
        let is_ready = chores.fds.iter().any(|fd| fd.revents != 0);
        sys::poll(&mut chores.fds, if is_ready { Some(Duration::ZERO) } else { timeout });
        chores.run(&self.port);
        self.port.update(&mut self.sockets.view);
    }

    /// Rings `doorbell` no later than the next sleep or peek. On io_uring that shares its system call.
    pub fn ring(&mut self, doorbell: Arc<Doorbell>) {
        self.small_deliveries = 0;
        match &mut self.uring {
            Some(uring) if doorbell.may_be_nonblocking() => uring.doorbells.push(doorbell),
            _ => doorbell.ring(),
        }
    }

    /// Does now what [`Self::ring`] has put off.
    pub fn ring_now(&mut self) {
        self.uring.iter_mut().for_each(Uring::ring_now);
    }

    fn on_ring(&mut self, work: impl FnOnce(&mut Uring) -> io::Result<()>) {
        if let Some(Err(error)) = self.uring.as_mut().map(work) {
            tracing::warn!(%error, "io_uring failed: going on with sockets");
            self.ring_now();
            self.uring = None;
        }
    }

    pub fn next_notice(&mut self) -> Option<Notice> {
        self.port.alarm.next_notice()
    }
}
