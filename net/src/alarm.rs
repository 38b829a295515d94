//! How other threads get the background thread's attention.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Arc, Mutex};

use rustix::event::{EventfdFlags, eventfd};

use crate::fork::descriptor::Private;
use crate::{Link, lock};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    LinkChanged {
        before: Arc<Link>,
        after: Arc<Link>,
    },
    /// The process that held the range with this first QP number has closed its port or died.
    NeighbourGone {
        qp_range: u32,
    },
}

pub(crate) struct Alarm {
    event: Private<OwnedFd>,
    /// Spares the system call when the alarm is ringing already.
    ringing: AtomicBool,
    notices: Mutex<VecDeque<Notice>>,
    has_notices: AtomicBool,
}

impl Alarm {
    pub fn new() -> io::Result<Alarm> {
        let event = Private::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))?;
        Ok(Alarm { event, ringing: false.into(), notices: Mutex::default(), has_notices: false.into() })
    }

    pub fn raw(&self) -> RawFd {
        self.event.raw()
    }

    #[inline]
    pub fn ring(&self) {
        if !self.ringing.swap(true, AcqRel) {
            // The counter cannot overflow, and nothing else makes this fail.
            let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        }
    }

    /// A `ring` during this call is absorbed by it, so the caller must look for work afterwards.
    pub fn clear(&self) {
        if rustix::io::read(&self.event, &mut [0; 8]).is_ok() {
            self.ringing.swap(false, AcqRel);
        }
    }

    pub fn post(&self, notice: Notice) {
        let mut notices = lock(&self.notices);
        notices.push_back(notice);
        self.has_notices.store(true, Release);
        self.ring();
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
