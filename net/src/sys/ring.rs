//! An io_uring that belongs to the thread which made it.
//!
//! With `DEFER_TASKRUN` the kernel takes a datagram from a socket only inside [`Ring::enter`].

use std::cell::{Cell, RefCell, RefMut};
use std::collections::VecDeque;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::RawFd;
use std::rc::Rc;
use std::time::Duration;

use io_uring::types::{CancelBuilder, Fd, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};

use super::buffers::GROUP;
use super::message::{self, CONTROL, NAME};
use crate::fork::descriptor::Private;

const ENTRIES: u32 = 128;
/// Marks the tokens of sends. The other bits are the message's place in its call.
const SEND: u64 = 1 << 63;

thread_local! {
    /// No destructor, so that other threads pay nothing to find it empty.
    static OF_THIS_THREAD: Cell<Option<ManuallyDrop<Rc<RingState>>>> = const { Cell::new(None) };
}

/// An io_uring. While it lives, all datagrams that its thread sends go through it.
pub(crate) struct Ring(pub(super) Rc<RingState>);

pub(super) struct RingState {
    pub ring: RefCell<Private<IoUring>>,
    /// Completions of receives that a send came across while it waited for its own.
    set_aside: RefCell<VecDeque<Completion>>,
    /// A call has failed with entries queued, which may point at memory that has gone since.
    is_broken: Cell<bool>,
    /// Tells a multishot receive how much room to leave for the name and the control messages.
    pub layout: libc::msghdr,
}

pub(crate) struct Completion(pub(super) cqueue::Entry);

impl Completion {
    pub fn token(&self) -> u64 {
        self.0.user_data()
    }

    /// No more completions come for this token.
    pub fn is_last(&self) -> bool {
        !cqueue::more(self.0.flags())
    }

    pub fn errno(&self) -> Option<i32> {
        (self.0.result() < 0).then(|| -self.0.result())
    }
}

impl Ring {
    /// Needs Linux 6.1.
    pub fn new() -> io::Result<Ring> {
        let mut builder = IoUring::builder();
        builder.dontfork().setup_single_issuer().setup_submit_all();
        builder.setup_defer_taskrun().setup_taskrun_flag();
        let ring = Private::open(|| builder.build(ENTRIES))?.into();
        let mut layout = message::empty_header();
        (layout.msg_namelen, layout.msg_controllen) = (NAME as _, CONTROL as _);
        let state =
            Rc::new(RingState { ring, set_aside: RefCell::default(), is_broken: Cell::new(false), layout });
        drop(OF_THIS_THREAD.replace(Some(ManuallyDrop::new(state.clone()))).map(ManuallyDrop::into_inner));
        Ok(Ring(state))
    }

    /// Receives into [`Buffers`](super::Buffers) until they run out or it is cancelled.
    pub fn receive(&self, fd: RawFd, token: u64) -> io::Result<()> {
        let entry = opcode::RecvMsgMulti::new(Fd(fd), &raw const self.0.layout, GROUP).build();
        // SAFETY: `layout` lives as long as the ring.
        unsafe { self.0.push(entry.user_data(token)) }
    }

    pub fn cancel(&self, target: u64, token: u64) -> io::Result<()> {
        // SAFETY: the entry points at nothing.
        unsafe { self.0.push(opcode::AsyncCancel::new(target).build().user_data(token)) }
    }

    /// Whether [`Self::enter`] has anything to submit or to complete. It takes no system call.
    #[inline]
    pub fn has_work(&self) -> bool {
        let mut ring = self.0.ring.borrow_mut();
        let queue = ring.submission();
        !queue.is_empty() || queue.taskrun() || queue.cq_overflow() || !self.0.set_aside.borrow().is_empty()
    }

    /// Submits what is queued, and waits for a completion.
    pub fn enter(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.0.enter(if self.0.set_aside.borrow().is_empty() { timeout } else { Some(Duration::ZERO) })
    }

    #[inline]
    pub fn next_completion(&self) -> Option<Completion> {
        self.0.set_aside.borrow_mut().pop_front().or_else(|| self.0.next_completion())
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        let current = OF_THIS_THREAD.take().map(ManuallyDrop::into_inner);
        OF_THIS_THREAD.set(current.filter(|other| !Rc::ptr_eq(other, &self.0)).map(ManuallyDrop::new));
        // A closed ring lets go of its sockets only later, and they would hold the port meanwhile.
        // This fails if nothing is armed.
        let (timeout, all) = (Some(Timespec::new().sec(1)), CancelBuilder::any());
        let _ = self.0.ring.borrow().submitter().register_sync_cancel(timeout, all);
    }
}

/// Whether the calling thread sends through a ring.
#[inline]
pub(crate) fn has_ring() -> bool {
    of_this_thread().is_some()
}

/// The ring that the calling thread sends through.
#[inline]
pub(super) fn of_this_thread() -> Option<Rc<RingState>> {
    let current = OF_THIS_THREAD.take()?;
    let state = (!current.is_broken.get()).then(|| Rc::clone(&current));
    OF_THIS_THREAD.set(Some(current));
    state
}

impl RingState {
    /// # Safety
    ///
    /// What the entry points at must stay valid until it completes.
    unsafe fn push(&self, entry: squeue::Entry) -> io::Result<()> {
        if self.ring.borrow_mut().submission().is_full() {
            self.submit()?;
        }
        let mut ring = self.ring.borrow_mut();
        // SAFETY: the caller's promise.
        unsafe { ring.submission().push(&entry) }.map_err(io::Error::other)
    }

    fn usable(&self) -> io::Result<RefMut<'_, Private<IoUring>>> {
        if self.is_broken.get() {
            Err(io::Error::other("a send through it failed"))
        } else {
            Ok(self.ring.borrow_mut())
        }
    }

    /// Submits what is queued. Without `GETEVENTS`, which the crate's `submit` may add, armed receives take nothing.
    fn submit(&self) -> io::Result<()> {
        let mut ring = self.usable()?;
        let queued = ring.submission().len() as u32;
        // SAFETY: there is no argument.
        unsafe { ring.submitter().enter::<libc::sigset_t>(queued, 0, 0, None) }.map(drop)
    }

    pub fn enter(&self, timeout: Option<Duration>) -> io::Result<()> {
        let mut ring = self.usable()?;
        let queued = ring.submission().len() as u32;
        let mut flags = EnterFlags::GETEVENTS | EnterFlags::EXT_ARG;
        // Otherwise an idle device shows as a CPU that waits for I/O.
        flags.set(EnterFlags::NO_IOWAIT, ring.params().is_feature_no_iowait());
        let wanted = u32::from(timeout != Some(Duration::ZERO));
        let time = timeout.map(|timeout| Timespec::from(timeout.min(super::FOR_EVER)));
        let arguments = match &time {
            Some(time) => SubmitArgs::new().timespec(time),
            None => SubmitArgs::new(),
        };
        // SAFETY: `SubmitArgs` is the argument that `EXT_ARG` announces.
        match unsafe { ring.submitter().enter(queued, wanted, flags.bits(), Some(&arguments)) } {
            Err(error) if !matches!(error.raw_os_error(), Some(libc::ETIME | libc::EINTR | libc::EBUSY)) => {
                Err(error)
            }
            _ => Ok(()),
        }
    }

    #[inline]
    fn next_completion(&self) -> Option<Completion> {
        self.ring.borrow_mut().completion().next().map(Completion)
    }

    /// Sends each message in order, whatever becomes of those before it, and calls `failed` with the position and the
    /// error of each that the kernel refuses. This takes one `io_uring_enter`, in which armed receives take nothing.
    ///
    /// # Safety
    ///
    /// The headers must be valid for `sendmsg`.
    pub unsafe fn send(
        &self,
        fd: RawFd,
        headers: &[libc::mmsghdr],
        failed: impl FnMut(usize, i32),
    ) -> io::Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.try_send(fd, headers, failed) }.inspect_err(|_| self.is_broken.set(true))
    }

    /// # Safety
    ///
    /// As for [`Self::send`]. After an error the ring must not be entered again.
    unsafe fn try_send(
        &self,
        fd: RawFd,
        headers: &[libc::mmsghdr],
        mut failed: impl FnMut(usize, i32),
    ) -> io::Result<()> {
        for (place, header) in (SEND..).zip(headers) {
            let entry = opcode::SendMsg::new(Fd(fd), &header.msg_hdr).flags(libc::MSG_DONTWAIT as u32);
            // SAFETY: it completes before this call returns.
            unsafe { self.push(entry.build().user_data(place)) }?;
        }
        self.submit()?;
        let mut left = headers.len();
        while left > 0 {
            match self.next_completion() {
                // A send that may not wait completes as it is submitted, unless the kernel is short of memory.
                None => self.enter(None)?,
                Some(other) if other.token() < SEND => self.set_aside.borrow_mut().push_back(other),
                Some(sent) => {
                    left -= 1;
                    sent.errno().into_iter().for_each(|errno| failed((sent.token() - SEND) as usize, errno));
                }
            }
        }
        Ok(())
    }
}
