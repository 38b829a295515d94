//! Support for AddressSanitizer. It cannot see the device's copies, which call no function that it
//! intercepts.

use std::ffi::c_int;
use std::ops::Range;

use rxe_core::Checker;

use super::function;

/// The sanitizer's functions. They touch only its shadow memory, and abort on an address that is not the
/// program's.
pub(super) struct AddressSanitizer {
    poison: extern "C" fn(usize, usize),
    unpoison: extern "C" fn(usize, usize),
    /// Returns the first poisoned address, or zero.
    first_poisoned: extern "C" fn(usize, usize) -> usize,
    /// Reports a load of the given length, with the caller's stack, if any byte is poisoned.
    load: extern "C" fn(usize, usize),
    /// Fetches the stack that freed an address, and returns its number of frames.
    free_stack: extern "C" fn(usize, &mut usize, usize, &mut c_int) -> usize,
}

impl AddressSanitizer {
    pub fn find() -> Option<Self> {
        // SAFETY: these are the functions' types in `sanitizer/asan_interface.h` and in the compilers' ABI.
        unsafe {
            Some(Self {
                poison: function(c"__asan_poison_memory_region")?,
                unpoison: function(c"__asan_unpoison_memory_region")?,
                first_poisoned: function(c"__asan_region_is_poisoned")?,
                load: function(c"__asan_loadN")?,
                free_stack: function(c"__asan_get_free_stack")?,
            })
        }
    }
}

fn parts(range: Range<u64>) -> (usize, usize) {
    (range.start as usize, (range.end - range.start) as usize)
}

impl Checker for AddressSanitizer {
    fn check(&self, range: Range<u64>) -> bool {
        let (start, len) = parts(range);
        let is_sound = (self.first_poisoned)(start, len) == 0;
        if !is_sound {
            (self.load)(start, len);
        }
        is_sound
    }

    fn poison(&self, range: Range<u64>) {
        let (start, len) = parts(range);
        (self.poison)(start, len);
    }

    /// Leaves memory poisoned if the program has freed it meanwhile.
    fn unpoison(&self, range: Range<u64>) {
        let (start, len) = parts(range);
        if (self.free_stack)(start, &mut 0, 1, &mut 0) == 0 {
            (self.unpoison)(start, len);
        }
    }
}
