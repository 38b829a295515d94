//! An allocator that keeps address space in reserve, so that work which the device has accepted can always finish.
//!
//! `malloc` fails under `RLIMIT_AS`, `RLIMIT_DATA` or strict overcommit. An untouched mapping counts against each of
//! them and takes no RAM. The reserve is such a mapping. When `malloc` fails, a part is unmapped for it to use, and
//! verbs that would take on more work fail with `ENOMEM` until the reserve is whole again.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use urxe_net::ProcessStatic;

use crate::os::sync::Mutex;

/// The reserve changes by multiples of this. It is also the least that glibc maps once its heap cannot grow.
const STEP: usize = 1 << 20;
/// The reserve for an empty heap.
const LEAST: usize = 4 * STEP;
/// The reserve is this many times the heap. The worst case is a full receive queue that is flushed into a full CQ: a
/// receive takes 24 bytes, and its completion up to 192 on the way.
const TIMES_THE_HEAP: usize = 8;
/// Smaller allocations are not counted, which spares them a shared cache line. None of them can grow by much.
const LEAST_COUNTED: usize = 1024;

static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);
static RESERVE: ProcessStatic<Reserve> = ProcessStatic::new();

#[derive(Default)]
struct Reserve {
    /// The mapping's address, or zero. Nothing is allocated while it is locked.
    start: Mutex<usize>,
    /// Changed only under that lock.
    len: AtomicUsize,
}

impl Reserve {
    /// Returns whether the mapping now has `len` bytes, which are at least a [`STEP`].
    fn resize(&self, start: &mut usize, len: usize) -> bool {
        if *start == 0 {
            let Ok(first) = map_first_step() else { return false };
            *start = first.addr();
            self.len.store(STEP, Relaxed);
        }
        let old = ptr::without_provenance_mut(*start);
        // SAFETY: the mapping is ours, and nothing points into it.
        let moved = unsafe { mm::mremap(old, self.len.load(Relaxed), len, MremapFlags::MAYMOVE) };
        let Ok(moved) = moved else { return false };
        *start = moved.addr();
        self.len.store(len, Relaxed);
        true
    }

    /// Gives the system enough back for an allocation of `bytes`. Returns false if the reserve has too little.
    fn release(&self, bytes: usize) -> bool {
        let mut start = self.start.lock();
        let left =
            self.len.load(Relaxed).checked_sub(bytes.div_ceil(STEP).saturating_add(1).saturating_mul(STEP));
        left.is_some_and(|left| left > 0 && self.resize(&mut start, left))
    }
}

fn map_first_step() -> rustix::io::Result<*mut c_void> {
    let (protection, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
    // SAFETY: the calls touch only a new mapping.
    unsafe {
        let start = mm::mmap_anonymous(ptr::null_mut(), STEP, protection, flags)?;
        // After `mlockall` its growth would take RAM. A forked child makes a reserve of its own.
        let _ = (mm::munlock(start, STEP), mm::madvise(start, STEP, Advice::LinuxDontFork));
        Ok(start)
    }
}

/// Fits the reserve to a heap that is to grow by `bytes`, and returns whether it could.
fn cover_growth(bytes: usize) -> bool {
    let heap = HEAP_BYTES.load(Relaxed).saturating_add(bytes);
    let wanted = (heap.saturating_mul(TIMES_THE_HEAP) / STEP * STEP).saturating_add(LEAST);
    let reserve = RESERVE.get();
    (wanted..wanted.saturating_mul(2)).contains(&reserve.len.load(Relaxed))
        || reserve.resize(&mut reserve.start.lock(), wanted)
}

/// The C library's allocator, with the reserve behind it.
pub struct ReservingAllocator;

impl ReservingAllocator {
    /// Has verbs keep the reserve filled, from the first that makes an object. The
    /// process's global allocator must be of this type.
    pub fn enable() {
        rxe_core::allocation::set_reserve(cover_growth);
    }
}

#[inline]
fn count(old_size: usize, new_size: usize) {
    let [old, new] = [old_size, new_size].map(|size| if size < LEAST_COUNTED { 0 } else { size });
    if old != new {
        HEAP_BYTES.fetch_add(new.wrapping_sub(old), Relaxed);
    }
}

/// Repeats `attempt`, which replaces `old_size` bytes by `new_size`, for as long as the reserve can make room for it.
#[inline]
fn allocate(old_size: usize, new_size: usize, attempt: impl Fn() -> *mut u8) -> *mut u8 {
    loop {
        let block = attempt();
        if !block.is_null() {
            count(old_size, new_size);
            return block;
        }
        // Another thread may take what is released, so once need not be enough.
        if !RESERVE.existing().is_some_and(|reserve| reserve.release(new_size.saturating_sub(old_size))) {
            return block;
        }
    }
}

// SAFETY: every block comes from `System` and goes back there, with the caller's layout.
unsafe impl GlobalAlloc for ReservingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        allocate(0, layout.size(), || unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        allocate(0, layout.size(), || unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promise. A failed attempt leaves the block as it was.
        allocate(layout.size(), size, || unsafe { System.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(layout.size(), 0);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}
