//! Where the background thread sleeps.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use crate::{Error, Io, Notice, Port, Receiver, Sink, sys};

/// Made and used on the background thread only.
pub struct Waiter {
    port: Arc<Port>,
    _one_thread: PhantomData<*const ()>,
}

impl Waiter {
    pub fn new(port: Arc<Port>) -> Result<Waiter, Error> {
        let _ = rustix::thread::set_current_timer_slack(std::num::NonZero::new(1000));
        Ok(Waiter { port, _one_thread: PhantomData })
    }

    pub fn io(&self) -> Io {
        Io::Sockets
    }

    pub fn wait(
        &mut self,
        receiver: &mut Receiver,
        timeout: Option<Duration>,
        sink: &mut impl Sink,
    ) -> usize {
        let mut fds = [self.port.alarm.raw(), self.port.monitor.raw()].map(sys::readable);
        let delivered = receiver.wait(&mut fds, timeout, sink);
        self.chores(&fds);
        delivered
    }

    pub fn nap(&mut self, timeout: Duration) {
        let mut fds = [self.port.alarm.raw(), self.port.monitor.raw()].map(sys::readable);
        sys::poll(&mut fds, Some(timeout));
        self.chores(&fds);
    }

    fn chores(&self, fds: &[libc::pollfd; 2]) {
        if fds[0].revents != 0 {
            self.port.alarm.clear();
        }
        if fds[1].revents != 0 {
            self.port.monitor.clear();
            self.port.follow_link();
        }
    }

    pub fn next_notice(&mut self) -> Option<Notice> {
        self.port.alarm.next_notice()
    }
}
