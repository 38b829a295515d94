//! Copies that never split an aligned word of the program's memory.
//!
//! Programs poll flags and counters that a peer writes, and change ones that a peer reads. `memcpy`
//! promises them nothing: it may move single bytes, or cut a word with an unaligned vector.

#![allow(unsafe_code)]

use std::sync::atomic::{Ordering::Release, fence};

/// The widest unit. One aligned access to it is whole in each of its 8-byte halves.
#[cfg(target_arch = "x86_64")]
type Block = std::arch::x86_64::__m128i;
#[cfg(not(target_arch = "x86_64"))]
type Block = u64;

const BLOCK: usize = size_of::<Block>();
/// How many blocks one iteration of the loop moves.
const UNROLL: usize = 4;

/// Returns the length of the aligned word that ends a range: 8, 4, 2 or 1, and 0 for an empty range.
#[inline]
pub(super) fn last_word(address: usize, len: usize) -> usize {
    if len == 0 { 0 } else { 1 << (address.wrapping_add(len).trailing_zeros()).min(len.ilog2()).min(3) }
}

/// Copies to the program's memory. The last word is seen only after all the others.
///
/// # Safety
/// `theirs` must be writable for `ours.len()` bytes.
#[inline]
pub(super) unsafe fn store(ours: &[u8], theirs: *mut u8) {
    let last = last_word(theirs.addr(), ours.len());
    let mut cursor = Cursor::<true> { ours: ours.as_ptr().cast_mut(), theirs, left: ours.len() - last };
    // SAFETY: the caller's promise, and the two runs cover the slice.
    unsafe {
        cursor.run();
        fence(Release);
        cursor.left = last;
        cursor.finish();
    }
}

/// Copies from the program's memory.
///
/// # Safety
/// `theirs` must be readable for `ours.len()` bytes.
#[inline]
pub(super) unsafe fn load(ours: &mut [u8], theirs: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe { Cursor::<false> { ours: ours.as_mut_ptr(), theirs, left: ours.len() }.run() }
}

/// Moves units that are aligned in the program's memory, in ascending order. For its methods, both
/// pointers must be valid for `left` bytes.
struct Cursor<const STORES: bool> {
    ours: *mut u8,
    theirs: *mut u8,
    left: usize,
}

impl<const STORES: bool> Cursor<STORES> {
    #[inline]
    unsafe fn run(&mut self) {
        // SAFETY: each step stays within `left`. A unit that aligning skips for its length is longer
        // than what is left, so no wider one follows it.
        unsafe {
            self.align::<u8>();
            self.align::<u16>();
            self.align::<u32>();
            if BLOCK > 8 {
                self.align::<u64>();
            }
            while self.left >= UNROLL * BLOCK {
                (0..UNROLL).for_each(|_| self.step::<Block>());
            }
            while self.left >= BLOCK {
                self.step::<Block>();
            }
            self.finish();
        }
    }

    /// Moves less than a block, from an address that is aligned for the widest unit that fits.
    #[inline(always)]
    unsafe fn finish(&mut self) {
        // SAFETY: each unit leaves the address aligned for the narrower ones.
        unsafe {
            self.step_if_left::<u64>();
            self.step_if_left::<u32>();
            self.step_if_left::<u16>();
            self.step_if_left::<u8>();
        }
    }

    #[inline(always)]
    unsafe fn align<T>(&mut self) {
        if self.theirs.addr() & size_of::<T>() != 0 {
            // SAFETY: the narrower units have been aligned to, or too little is left for this one.
            unsafe { self.step_if_left::<T>() }
        }
    }

    #[inline(always)]
    unsafe fn step_if_left<T>(&mut self) {
        if self.left >= size_of::<T>() {
            // SAFETY: the caller has aligned the address.
            unsafe { self.step::<T>() }
        }
    }

    #[inline(always)]
    unsafe fn step<T>(&mut self) {
        let (ours, theirs) = (self.ours.cast::<T>(), self.theirs.cast::<T>());
        // SAFETY: a whole unit is left, and `theirs` is aligned for it. Volatile keeps it one access.
        unsafe {
            if STORES {
                theirs.write_volatile(ours.read_unaligned());
            } else {
                ours.write_unaligned(theirs.read_volatile());
            }
            (self.ours, self.theirs) = (ours.add(1).cast(), theirs.add(1).cast());
        }
        self.left -= size_of::<T>();
    }
}
