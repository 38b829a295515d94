//! The calls that unmap memory, which tell the device so that no peer reaches those addresses through an old region.
//!
//! In a process that has no region, each is a jump to the C library's.

use std::ffi::{c_int, c_void};
use std::fs;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use libc::{MAP_FAILED, off_t};
use rustix::mm::{MsyncFlags, msync};
use urxe_runtime::os::memory::Unmapping;

use crate::unnoticed;

type Pointer = *mut c_void;

const PAGE: usize = 4096;
/// Freeing a smaller block of the heap takes no lock of ours. From this size on, glibc looks for pages to give back.
const LARGE_BLOCK: usize = 64 << 10;

unsafe extern "C" {
    /// The end of glibc's main heap, as `sbrk(0)` would return it.
    safe static __curbrk: AtomicUsize;
}

// The pass-through must compile to a tail call: sanitizers take their caller for the program's code.
// The optional last argument of `mremap` is passed on as it is: on Linux it travels like any other.
interpose! {
    munmap: fn(start: Pointer, len: usize) -> c_int = |next| match Unmapping::is_needed() {
        true => unmap(range(start, len), move || next(start, len)),
        false => next(start, len),
    };
    mmap | mmap64: fn(start: Pointer, len: usize, protection: c_int, flags: c_int, fd: c_int, offset: off_t) -> Pointer =
        |next| match Unmapping::is_needed() {
            true => map(start, len, flags, move || next(start, len, protection, flags, fd, offset)),
            false => next(start, len, protection, flags, fd, offset),
        };
    mremap: fn(start: Pointer, old_len: usize, len: usize, flags: c_int, to: Pointer) -> Pointer =
        |next| match Unmapping::is_needed() {
            true => remap(start, old_len, len, flags, to, move || next(start, old_len, len, flags, to)),
            false => next(start, old_len, len, flags, to),
        };
    shmdt: fn(start: Pointer) -> c_int = |next| match Unmapping::is_needed() {
        true => unmap(segment_at(start), move || next(start)),
        false => next(start),
    };
    // glibc's allocator unmaps by internal calls. Any other allocator calls the functions above.
    free: fn(block: Pointer) -> () = |next| match Unmapping::is_needed() && NEXT.is_in_c_library() {
        true => reallocate(block, move || next(block), |()| 0),
        false => next(block),
    };
    realloc: fn(block: Pointer, size: usize) -> Pointer = |next| match Unmapping::is_needed() && NEXT.is_in_c_library() {
        true => {
            let stays = move |resized: Pointer| resized == block || resized.is_null() && size > 0;
            let kept = move |&resized: &_| if stays(resized) { libc::malloc_usable_size(block) } else { 0 };
            reallocate(block, move || next(block, size), kept)
        }
        false => next(block, size),
    };
}

fn range(start: Pointer, len: usize) -> Range<usize> {
    start.addr()..start.addr().saturating_add(len)
}

/// The pages that lie wholly after `address`, up to `end`.
fn pages_after(address: usize, end: usize) -> Range<usize> {
    address.checked_next_multiple_of(PAGE).unwrap_or(end)..end
}

#[inline(never)]
fn unmap(range: Range<usize>, next: impl FnOnce() -> c_int) -> c_int {
    let mut call = Unmapping::begin();
    let is_registered = call.suspend(range.clone());
    let result = next();
    if result == 0 && is_registered {
        call.note_gone(range);
    }
    result
}

#[inline(never)]
fn map(start: Pointer, len: usize, flags: c_int, next: impl FnOnce() -> Pointer) -> Pointer {
    let mut call = Unmapping::begin();
    if flags & (libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE) == libc::MAP_FIXED {
        call.suspend(range(start, len));
    }
    let mapped = next();
    // A mapping that is not fixed can only cover a region whose unmapping was not seen.
    if mapped != MAP_FAILED {
        call.note_gone(range(mapped, len));
    }
    mapped
}

#[inline(never)]
fn remap(
    start: Pointer,
    old_len: usize,
    len: usize,
    flags: c_int,
    to: Pointer,
    next: impl FnOnce() -> Pointer,
) -> Pointer {
    let (mut call, mut target) = (Unmapping::begin(), Unmapping::begin());
    let old = range(start, old_len);
    let cut_off = pages_after(range(start, len).end, old.end);
    let may_move = flags & !libc::MREMAP_MAYMOVE != 0 || flags != 0 && len > old_len;
    call.suspend(if may_move { old.clone() } else { cut_off.clone() });
    if flags & libc::MREMAP_FIXED != 0 {
        target.suspend(range(to, len));
    }
    let mapped = next();
    if mapped == start {
        call.note_gone(cut_off);
    } else if mapped != MAP_FAILED {
        call.note_gone(old);
        call.note_gone(range(mapped, len));
    }
    mapped
}

/// `shmdt` is given no length, and only the kernel knows it.
fn segment_at(start: Pointer) -> Range<usize> {
    let len =
        unnoticed(|| segment_len(&String::from_utf8_lossy(&fs::read("/proc/self/maps").ok()?), start.addr()));
    range(start, len.flatten().unwrap_or(0))
}

/// Returns how far the System V segment that is attached at `start` reaches. `mprotect` may have split its mapping.
fn segment_len(maps: &str, start: usize) -> Option<usize> {
    let end_of_part = |line: &str| {
        let [addresses, _, offset, _, _, path, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let (from, end) = addresses.split_once('-')?;
        let number = |text| usize::from_str_radix(text, 16).ok();
        (path.starts_with("/SYSV") && number(from)?.checked_sub(number(offset)?)? == start)
            .then(|| number(end))?
    };
    maps.lines().filter_map(end_of_part).next_back()?.checked_sub(start)
}

/// Calls `next`, which frees or resizes `block`. `kept` tells from its result how many bytes are still in place.
///
/// A block that stays in the heap keeps its pages, and a registration cache relies on that: it uses the old region
/// when `malloc` returns the block again. So only the pages that really go are marked.
///
/// # Safety
/// `block` must be null or a block of glibc's allocator.
#[inline(never)]
unsafe fn reallocate<T>(block: Pointer, next: impl FnOnce() -> T, kept: impl FnOnce(&T) -> usize) -> T {
    // SAFETY: the caller's promise.
    let Range { start, end } = range(block, unsafe { libc::malloc_usable_size(block) });
    // A block with a mapping of its own ends with it. One in a heap ends 8 bytes into the next block's header.
    let has_own_mapping = start < end && end % PAGE == 0;
    let pages = if has_own_mapping { start..end } else { pages_after(start, end - end % PAGE) };
    let mut call = Unmapping::begin();
    let is_registered = (has_own_mapping || end - start >= LARGE_BLOCK) && call.suspend(pages.clone());
    let heap_end = __curbrk.load(SeqCst);
    let result = next();
    let trimmed_to = __curbrk.load(SeqCst);
    if trimmed_to < heap_end {
        call.note_gone(pages_after(trimmed_to, heap_end));
    }
    if is_registered && has_own_mapping {
        let kept = kept(&result);
        call.note_gone(if kept == 0 { pages } else { pages_after(start + kept, end) });
    } else if is_registered && is_unmapped(pages.start) {
        // The heap of a thread's arena goes as a whole once it is empty.
        call.note_gone(start..end);
    }
    result
}

fn is_unmapped(page: usize) -> bool {
    // SAFETY: the call changes no memory.
    let synced = unsafe { msync(std::ptr::without_provenance_mut(page), 1, MsyncFlags::ASYNC) };
    synced == Err(rustix::io::Errno::NOMEM)
}

#[test]
fn a_segment_reaches_to_the_end_of_its_last_part() {
    let maps = "1000-3000 rw-s 00000000 00:01 7 /SYSV00000000 (deleted)\n\
                3000-4000 r--s 00002000 00:01 7 /SYSV00000000 (deleted)\n\
                4000-9000 rw-s 00000000 00:01 8 /SYSV00000000 (deleted)\n\
                9000-a000 rw-p 00000000 00:00 0\n";
    assert_eq!(
        [0x1000, 0x4000, 0x3000, 0x9000].map(|start| segment_len(maps, start)),
        [Some(0x3000), Some(0x5000), None, None]
    );
}
