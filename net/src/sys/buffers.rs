//! The buffers that a ring's multishot receives fill.

use std::io;
use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use io_uring::cqueue;
use io_uring::types::{BufRingEntry, RecvMsgOut};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::message::{self, SLOT};
use super::ring::{Completion, Ring, RingState};
use crate::datagram::Received;

pub(super) const GROUP: u16 = 0;
const COUNT: u16 = Buffers::COUNT as u16;
/// The table of buffers comes first in the mapping, since it must start on a page.
const TABLE: usize = 4096;
const MAPPING: usize = TABLE + Buffers::COUNT * SLOT;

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
        self.0.wrapping_add(TABLE + usize::from(id % COUNT) * SLOT)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and the kernel has been made to let go of it.
        let _ = unsafe { mm::munmap(self.0.cast(), MAPPING) };
    }
}

pub(crate) struct Buffers {
    state: Rc<RingState>,
    memory: ManuallyDrop<Mapping>,
    tail: u16,
    /// The buffers that the kernel does not have. The last was used most recently, so is likeliest in the cache.
    free: Vec<u16>,
}

impl Buffers {
    pub const COUNT: usize = 16;

    pub fn new(ring: &Ring) -> io::Result<Buffers> {
        let (state, memory) = (ring.0.clone(), Mapping::new()?);
        // SAFETY: the table stays mapped until `drop` has unregistered it.
        unsafe {
            state.ring.borrow().submitter().register_buf_ring_with_flags(memory.0 as u64, COUNT, GROUP, 0)
        }?;
        Ok(Buffers { state, memory: ManuallyDrop::new(memory), tail: 0, free: (0..COUNT).collect() })
    }

    /// Gives the kernel buffers until it has `count`, which bounds what one `io_uring_enter` receives.
    #[inline]
    pub fn provide(&mut self, count: usize) {
        let table = self.memory.0.cast::<BufRingEntry>();
        while Self::COUNT - self.free.len() < count
            && let Some(id) = self.free.pop()
        {
            // SAFETY: the entry is within the table. The kernel reads the table only while this thread
            // is in a call on the ring.
            let entry = unsafe { &mut *table.add(usize::from(self.tail % COUNT)) };
            entry.set_addr(self.memory.buffer(id) as u64);
            entry.set_len(SLOT as u32);
            entry.set_bid(id);
            self.tail = self.tail.wrapping_add(1);
            // SAFETY: `table` is the start of the registered table.
            unsafe { BufRingEntry::publish_tail(table, self.tail) };
        }
    }

    /// Calls `look` with the datagrams of a completed receive on a socket bound to `destination`, and frees their
    /// buffer.
    #[inline]
    pub fn take(&mut self, completion: Completion, destination: SocketAddr, look: impl FnOnce(Received<'_>)) {
        let Some(id) = cqueue::buffer_select(completion.0.flags()) else { return };
        let len = usize::try_from(completion.0.result()).unwrap_or(0).min(SLOT);
        // SAFETY: the buffer is mapped, and ours until it is provided again.
        let bytes = unsafe { std::slice::from_raw_parts(self.memory.buffer(id), len) };
        if let Ok(got) = RecvMsgOut::parse(bytes, &self.state.layout)
            && let Some(received) =
                message::parse(got.name_data(), got.control_data(), got.payload_data(), &destination)
        {
            look(received);
        }
        self.free.push(id);
    }
}

impl Drop for Buffers {
    fn drop(&mut self) {
        let unregistered = self.state.ring.borrow().submitter().unregister_buf_ring(GROUP);
        if unregistered.and_then(|()| self.state.enter(Some(Duration::ZERO))).is_ok() {
            // SAFETY: neither the kernel nor `self` uses the memory again.
            unsafe { ManuallyDrop::drop(&mut self.memory) };
        }
    }
}
