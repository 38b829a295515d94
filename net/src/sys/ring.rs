//! An io_uring with multishot receives into provided buffers.
//!
//! With `DEFER_TASKRUN` the kernel takes a datagram from a socket only inside [`Ring::enter`], so
//! receives can stay armed while other threads read the same sockets.

use std::io;
use std::mem::ManuallyDrop;
use std::net::IpAddr;
use std::os::fd::RawFd;
use std::time::Duration;

use io_uring::types::{BufRingEntry, CancelBuilder, Fd, RecvMsgOut, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::message::{self, CONTROL, NAME, SLOT};
use crate::Datagrams;
use crate::descriptor::Private;

/// Also bounds what one `enter` receives.
const BUFFERS: u16 = 16;
const BUFFER_GROUP: u16 = 0;
const ENTRIES: u32 = 64;
/// The table of buffers comes first in the mapping, since it must start on a page.
const TABLE: usize = 4096;
const MAPPING: usize = TABLE + BUFFERS as usize * SLOT;

struct Mapping(*mut u8);

impl Mapping {
    fn new() -> io::Result<Mapping> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, at an address that the kernel chooses.
        Ok(Mapping(
            unsafe { mm::mmap_anonymous(std::ptr::null_mut(), MAPPING, access, MapFlags::PRIVATE) }?.cast(),
        ))
    }

    fn buffer(&self, id: u16) -> *mut u8 {
        self.0.wrapping_add(TABLE + usize::from(id % BUFFERS) * SLOT)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and the kernel has been made to let go of it.
        let _ = unsafe { mm::munmap(self.0.cast(), MAPPING) };
    }
}

/// Belongs to the thread that made it.
pub(crate) struct Ring {
    ring: Private<IoUring>,
    memory: ManuallyDrop<Mapping>,
    tail: u16,
    /// Tells a multishot receive how much room to leave for the name and the control messages.
    layout: Box<libc::msghdr>,
}

pub(crate) struct Completion<'a> {
    pub token: u64,
    /// No more completions come for this token.
    pub is_last: bool,
    pub result: io::Result<Option<RecvMsgOut<'a>>>,
}

impl Completion<'_> {
    /// What was received, if anything, on a socket bound to `destination`.
    #[inline]
    pub fn datagrams(&self, destination: IpAddr) -> Option<Datagrams<'_>> {
        let received = self.result.as_ref().ok()?.as_ref()?;
        message::parse(received.name_data(), received.control_data(), received.payload_data(), destination)
    }
}

impl Ring {
    /// Needs Linux 6.1.
    pub fn new() -> io::Result<Ring> {
        let mut builder = IoUring::builder();
        builder.dontfork().setup_single_issuer().setup_defer_taskrun().setup_submit_all();
        let ring = Private::open(|| builder.build(ENTRIES))?;
        let mut layout = Box::new(message::empty_header());
        (layout.msg_namelen, layout.msg_controllen) = (NAME as _, CONTROL as _);
        let memory = Mapping::new()?;
        // SAFETY: the table stays mapped until `drop` has unregistered it.
        unsafe { ring.submitter().register_buf_ring_with_flags(memory.0 as u64, BUFFERS, BUFFER_GROUP, 0) }?;
        let mut ring = Ring { ring, memory: ManuallyDrop::new(memory), tail: 0, layout };
        (0..BUFFERS).for_each(|id| ring.provide(id));
        Ok(ring)
    }

    /// Receives until the buffers run out or it is cancelled.
    pub fn receive(&mut self, fd: RawFd, token: u64) -> io::Result<()> {
        self.push(
            opcode::RecvMsgMulti::new(Fd(fd), &raw const *self.layout, BUFFER_GROUP).build().user_data(token),
        )
    }

    /// Completes once, when `fd` is readable.
    pub fn watch(&mut self, fd: RawFd, token: u64) -> io::Result<()> {
        self.push(opcode::PollAdd::new(Fd(fd), libc::POLLIN as u32).build().user_data(token))
    }

    pub fn cancel(&mut self, target: u64, token: u64) -> io::Result<()> {
        self.push(opcode::AsyncCancel::new(target).build().user_data(token))
    }

    fn push(&mut self, entry: squeue::Entry) -> io::Result<()> {
        let ring = &mut self.ring;
        if ring.submission().is_full() {
            ring.submit()?;
        }
        // SAFETY: an entry points at nothing but `layout`, which outlives the ring.
        unsafe { ring.submission().push(&entry) }.map_err(io::Error::other)
    }

    /// Submits what is queued, and waits for a completion.
    pub fn enter(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        let ring = &mut self.ring;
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

    /// Whether completions wait in the kernel for room in the queue. The next `enter` fetches them.
    pub fn has_overflowed(&mut self) -> bool {
        self.ring.submission().cq_overflow()
    }

    /// Hands over every completion, and gives each buffer back afterwards.
    #[inline]
    pub fn reap(&mut self, mut take: impl FnMut(Completion<'_>)) {
        while let Some(entry) = self.next_completion() {
            let buffer = cqueue::buffer_select(entry.flags());
            let result = match usize::try_from(entry.result()) {
                Err(_) => Err(io::Error::from_raw_os_error(-entry.result())),
                Ok(len) => Ok(buffer.and_then(|id| {
                    // SAFETY: the buffer is mapped, and ours until it is provided again.
                    let bytes = unsafe { std::slice::from_raw_parts(self.memory.buffer(id), len.min(SLOT)) };
                    RecvMsgOut::parse(bytes, &self.layout).ok()
                })),
            };
            take(Completion { token: entry.user_data(), is_last: !cqueue::more(entry.flags()), result });
            buffer.into_iter().for_each(|id| self.provide(id));
        }
    }

    #[inline]
    fn next_completion(&mut self) -> Option<cqueue::Entry> {
        self.ring.completion().next()
    }

    #[inline]
    fn provide(&mut self, id: u16) {
        let table = self.memory.0.cast::<BufRingEntry>();
        // SAFETY: the entry is within the table. The kernel reads the table only while this thread
        // is in a call on the ring.
        let entry = unsafe { &mut *table.add(usize::from(self.tail % BUFFERS)) };
        entry.set_addr(self.memory.buffer(id) as u64);
        entry.set_len(SLOT as u32);
        entry.set_bid(id);
        self.tail = self.tail.wrapping_add(1);
        // SAFETY: `table` is the start of the registered table.
        unsafe { BufRingEntry::publish_tail(table, self.tail) };
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        let ring = &self.ring;
        // A closed ring lets go of its sockets only later, and they would hold the port meanwhile.
        // This fails if nothing is armed.
        let _ = ring.submitter().register_sync_cancel(Some(Timespec::new().sec(1)), CancelBuilder::any());
        let unregistered = ring.submitter().unregister_buf_ring(BUFFER_GROUP);
        if unregistered.and_then(|()| self.enter(Some(Duration::ZERO))).is_ok() {
            // SAFETY: neither the kernel nor `self` uses the memory again.
            unsafe { ManuallyDrop::drop(&mut self.memory) };
        }
    }
}
