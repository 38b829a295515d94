//! Where the background thread sleeps. When it wakes it follows changes of the link, and answers neighbours.

use std::io;
use std::num::NonZero;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use crate::uring::Uring;
use crate::{Error, Io, Notice, Port, Receiver, Sink, sys};

/// By default the kernel lets a timer of this thread run 50 µs late.
const TIMER_SLACK_NANOS: u64 = 1000;
/// The shortest time slice that the kernel grants. A thread with shorter slices than others gets the same share of a
/// CPU, but sooner after it wakes. Beside Mooncake's spinning threads that is worth a third of the rate.
const TIME_SLICE: Duration = Duration::from_micros(100);
/// A spinning thread checks the link, the timer and its neighbours once in this many calls of [`Waiter::peek`].
const PEEKS_BETWEEN_CHECKS: u32 = 64;

/// The background thread's way to sleep, which no other thread may make or use. Any sleep may end early.
///
/// The waiter takes datagrams from the sockets only in the calls that are given the [`Receiver`]. So another thread
/// can read at any time, without waiting for this one to get a CPU.
pub struct Waiter {
    /// `None` on plain sockets.
    uring: Option<Uring>,
    port: Arc<Port>,
    /// Calls of [`Self::peek`] since the last check for anything but datagrams.
    peeks: u32,
}

impl Waiter {
    /// Picks the I/O back end, and tunes the calling thread's timer slack and time slice.
    pub fn new(port: Arc<Port>) -> Result<Waiter, Error> {
        let uring = match port.config.io {
            Io::Sockets => None,
            Io::Uring => Some(Uring::new().map_err(Error::UringRefused)?),
            Io::Auto => {
                Uring::new().inspect_err(|error| tracing::info!(%error, "no io_uring: using sockets")).ok()
            }
        };
        if let Err(error) = rustix::thread::set_current_timer_slack(NonZero::new(TIMER_SLACK_NANOS)) {
            tracing::debug!(%error, "timers keep their default slack");
        }
        if let Err(error) = sys::set_time_slice(TIME_SLICE) {
            tracing::debug!(%error, "the thread keeps its default time slice");
        }
        Ok(Waiter { uring, port, peeks: 0 })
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
        receiver.update();
        self.sleep(timeout);
        self.deliver(receiver, sink)
    }

    /// Sleeps until datagrams, [`Port::wake`], [`Port::wake_after`], a change of the link, a neighbour or the timeout.
    pub fn sleep(&mut self, timeout: Option<Duration>) {
        let has_work = self.uring.as_ref().is_some_and(Uring::has_work);
        self.wait_and_serve(true, if has_work { Some(Duration::ZERO) } else { timeout });
    }

    /// As [`Self::sleep`] with a timeout of zero, but cheaper, for a thread that spins.
    pub fn peek(&mut self) {
        self.peeks += 1;
        if self.peeks == PEEKS_BETWEEN_CHECKS {
            self.wait_and_serve(false, Some(Duration::ZERO));
        }
    }

    /// Sleeps as [`Self::sleep`] does, but is not woken by a datagram.
    pub fn stand_by(&mut self, timeout: Option<Duration>) {
        self.wait_and_serve(false, timeout);
    }

    /// Delivers a bounded number of [`Datagrams`](crate::Datagrams), and returns how many.
    pub fn deliver(&mut self, receiver: &mut Receiver, sink: &mut impl Sink) -> usize {
        let has_slept = self.peeks == 0;
        self.on_ring(|uring| uring.receive(receiver, has_slept, sink)).unwrap_or_else(|| receiver.poll(sink))
    }

    /// Cancels io_uring's receives before other threads read the sockets for a while. Each datagram would otherwise
    /// cost a needless wake-up of this thread.
    pub fn stop_receiving(&mut self, receiver: &mut Receiver, sink: &mut impl Sink) {
        self.on_ring(|uring| uring.stop_receiving(receiver, sink));
    }

    pub fn next_notice(&mut self) -> Option<Notice> {
        self.port.wakeup.next_notice()
    }

    fn wait_and_serve(&mut self, or_datagrams: bool, timeout: Option<Duration>) {
        let port = &*self.port;
        // `poll` passes over a negative descriptor.
        let sockets = if or_datagrams { port.readiness().as_raw_fd() } else { -1 };
        let mut fds = [port.wakeup.raw(), port.timer.raw(), port.monitor.raw(), port.member.raw(), sockets]
            .map(sys::readable);
        sys::poll(&mut fds, timeout);
        self.peeks = 0;
        let [wakeup, timer, link, neighbours, _] = fds.map(|fd| fd.revents != 0);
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
        if wakeup {
            port.wakeup.clear();
        }
    }

    /// Runs `work` on the io_uring, or returns `None` if there is none. If `work` fails, plain sockets take over for
    /// good.
    fn on_ring<T>(&mut self, work: impl FnOnce(&mut Uring) -> io::Result<T>) -> Option<T> {
        let outcome = work(self.uring.as_mut()?);
        if let Err(error) = &outcome {
            tracing::warn!(%error, "io_uring failed: going on with sockets");
            self.uring = None;
        }
        outcome.ok()
    }
}
