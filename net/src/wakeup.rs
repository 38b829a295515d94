//! Lets any thread wake the background thread, and leave notices for it.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Arc, Mutex};

use rustix::event::{EventfdFlags, eventfd};

use crate::fork::descriptor::Private;
use crate::{Link, lock};

/// Something outside the device that it has to act on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    /// The interface's state, MTU or addresses have changed.
    LinkChanged { before: Arc<Link>, after: Arc<Link> },
    /// The process that held the range with this first QP number has closed its port or died.
    NeighbourGone { qp_range: u32 },
}

pub(crate) struct Wakeup {
    event: Private<OwnedFd>,
    /// Set while the eventfd is readable, so that further wake-ups need no system call.
    is_pending: AtomicBool,
    notices: Mutex<VecDeque<Notice>>,
    has_notices: AtomicBool,
}

impl Wakeup {
    pub fn new() -> io::Result<Wakeup> {
        let event = Private::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))?;
        Ok(Wakeup { event, is_pending: false.into(), notices: Mutex::default(), has_notices: false.into() })
    }

    pub fn raw(&self) -> RawFd {
        self.event.raw()
    }

    #[inline]
    pub fn wake(&self) {
        if !self.is_pending.swap(true, AcqRel) {
            // The counter cannot overflow, and nothing else makes this fail.
            let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        }
    }

    /// Resets the eventfd. A concurrent [`Self::wake`] may be lost, so the caller must look for work afterwards.
    pub fn clear(&self) {
        if rustix::io::read(&self.event, &mut [0; 8]).is_ok() {
            self.is_pending.swap(false, AcqRel);
        }
    }

    pub fn post(&self, notice: Notice) {
        let mut notices = lock(&self.notices);
        notices.push_back(notice);
        self.has_notices.store(true, Release);
        self.wake();
    }

    pub fn next_notice(&self) -> Option<Notice> {
        if !self.has_notices.load(Acquire) {
            return None;
        }
        let mut notices = lock(&self.notices);
        self.has_notices.store(notices.len() > 1, Release);
        notices.pop_front()
    }
}
