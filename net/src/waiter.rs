//! Where the background thread sleeps, and does the housekeeping.

use std::num::NonZero;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use crate::uring::Uring;
use crate::{Error, Io, Notice, Port, Receiver, Sink, sys};

/// By default the kernel lets a timer of this thread run 50 µs late.
const TIMER_SLACK_NANOS: u64 = 1000;

const SPINS_BETWEEN_CHORES: u32 = 64;

/// The descriptors that end a sleep, apart from the UDP sockets.
pub(crate) struct Chores {
    pub fds: [libc::pollfd; Chores::COUNT],
}

impl Chores {
    pub const COUNT: usize = 3;

    fn of(port: &Port) -> Chores {
        Chores { fds: [port.alarm.raw(), port.monitor.raw(), port.members.raw()].map(sys::readable) }
    }

    /// Those that a [`Receiver`] does not watch by itself.
    fn without_neighbours(&mut self) -> &mut [libc::pollfd] {
        &mut self.fds[..2]
    }

    fn run(self, port: &Port) {
        let [alarm, link, neighbours] = self.fds.map(|fd| fd.revents != 0);
        if link {
            port.monitor.clear();
            port.follow_link();
        }
        if neighbours {
            port.members.serve();
        }
        if alarm {
            port.alarm.clear();
        }
    }
}

/// Made and used on the background thread only. Any sleep may end early.
pub struct Waiter {
    /// `None` on plain sockets.
    uring: Option<Uring>,
    port: Arc<Port>,
    /// The last sleep was a nap.
    napped: bool,
    /// Spins since the last sleep.
    spins: u32,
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
        Ok(Waiter { uring, port, napped: false, spins: 0 })
    }

    /// The back end in use. Never [`Io::Auto`].
    pub fn io(&self) -> Io {
        if self.uring.is_some() { Io::Uring } else { Io::Sockets }
    }

    /// Sleeps until datagrams, [`Port::wake`], housekeeping or the timeout. Delivers a bounded number
    /// of [`Datagrams`](crate::Datagrams), and returns it. Every datagram that it takes from a socket
    /// is delivered, so order holds if another thread polls next.
    pub fn wait(
        &mut self,
        receiver: &mut Receiver,
        timeout: Option<Duration>,
        sink: &mut impl Sink,
    ) -> usize {
        (self.napped, self.spins) = (false, 0);
        let timeout = if self.port.members.has_forwarded() { Some(Duration::ZERO) } else { timeout };
        let mut chores = Chores::of(&self.port);
        let delivered = match &mut self.uring {
            None => receiver.wait(chores.without_neighbours(), timeout, sink),
            Some(uring) => uring.wait(receiver, &mut chores, timeout, sink).unwrap_or_else(|error| {
                self.give_up_uring(&error);
                0
            }),
        };
        chores.run(&self.port);
        delivered + self.port.members.deliver_forwarded(sink)
    }

    /// As [`Self::wait`], with no sleep and without the ring: an armed receive would cost the sender
    /// a wake-up call for each datagram.
    pub fn spin(&mut self, receiver: &mut Receiver, sink: &mut impl Sink) -> usize {
        self.spins = self.spins.wrapping_add(1);
        if self.spins.is_multiple_of(SPINS_BETWEEN_CHORES) {
            self.nap(Duration::ZERO);
        }
        receiver.poll(sink)
    }

    /// Stands back while other threads poll: sleeps until [`Port::wake`], housekeeping or the timeout.
    /// Takes no UDP datagram, and is not woken by one.
    pub fn nap(&mut self, timeout: Duration) {
        self.nap_or_until(None, Some(timeout));
    }

    /// As [`Self::nap`], but it also ends when the last [`Port::renew_lease`] runs out, and says so.
    pub fn nap_on_lease(&mut self, timeout: Option<Duration>) -> bool {
        self.nap_or_until(Some(self.port.lease.raw()), timeout) && self.port.lease.take_expiry()
    }

    /// Gives whether `other` is readable.
    fn nap_or_until(&mut self, other: Option<RawFd>, timeout: Option<Duration>) -> bool {
        let mut chores = Chores::of(&self.port);
        // Arming again would slow a thread that naps and waits by turns.
        if std::mem::replace(&mut self.napped, true)
            && let Some(Err(error)) = self.uring.as_mut().map(|uring| uring.disarm(&mut chores))
        {
            self.give_up_uring(&error);
        }
        let [alarm, link, neighbours] = chores.fds;
        let mut fds = [alarm, link, neighbours, sys::readable(other.unwrap_or(-1))];
        sys::poll(&mut fds, timeout);
        let [fds @ .., other] = fds;
        Chores { fds }.run(&self.port);
        other.revents != 0
    }

    #[cold]
    fn give_up_uring(&mut self, error: &std::io::Error) {
        tracing::warn!(%error, "io_uring failed: going on with sockets");
        self.uring = None;
    }

    pub fn next_notice(&mut self) -> Option<Notice> {
        self.port.alarm.next_notice()
    }
}
