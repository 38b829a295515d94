//! Sleeping until a socket is readable, without the right to read it.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use crate::port::{Port, View};
use crate::sys;

/// Which of a port's sockets had datagrams at the last [`Self::wait`].
/// [`Receiver::read_ready`](crate::Receiver::read_ready) takes them.
pub struct Readiness {
    pub(crate) port: Arc<Port>,
    pub(crate) view: Arc<View>,
    /// The view's sockets, then those of the caller.
    fds: Vec<libc::pollfd>,
}

impl Readiness {
    pub fn new(port: Arc<Port>) -> Readiness {
        Readiness { view: port.view(), port, fds: Vec::new() }
    }

    /// Sleeps until a datagram comes, `other` is readable, a signal is handled or the timeout passes.
    pub fn wait(&mut self, other: BorrowedFd<'_>, timeout: Duration) {
        self.wait_for_any(&mut [sys::readable(other.as_raw_fd())], Some(timeout));
    }

    pub(crate) fn wait_for_any(&mut self, others: &mut [libc::pollfd], timeout: Option<Duration>) {
        self.port.update(&mut self.view);
        let sockets = self.view.sockets.len();
        self.fds.clear();
        self.fds.extend(self.view.sockets.iter().map(|socket| sys::readable(socket.raw())));
        self.fds.extend_from_slice(others);
        sys::poll(&mut self.fds, timeout);
        others.copy_from_slice(&self.fds[sockets..]);
    }

    /// `index` is a place in the view's sockets.
    #[inline]
    pub(crate) fn is_ready(&self, index: usize) -> bool {
        self.fds.get(index).is_some_and(|fd| fd.revents != 0)
    }
}
