//! Captures the return addresses on a thread's stack.
//!
//! The unwinder finds them all, at about a microsecond each, which is too slow for a post. So the C ABI
//! passes in a post's return address, and further frames are found through frame pointers, in functions where
//! the unwinder has once confirmed that there is one. Those frames matter because in an unoptimised program
//! the inline `ibv_post_send` is itself a frame.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::modules::Module;

/// Return addresses, the innermost first. Zeros fill the rest.
pub type Callers = [u64; 3];

/// The registers of a function at the moment that it makes a call.
#[derive(Clone, Copy)]
pub struct Return {
    pub address: usize,
    /// A frame pointer, if the function keeps one.
    pub frame: *const usize,
    pub stack: usize,
}

/// A saved frame pointer and a return address.
const FRAME_RECORD: usize = 2 * size_of::<usize>();

thread_local! {
    static CALL: Cell<Return> = const { Cell::new(Return::NONE) };
}

/// A cache of return addresses. Each slot holds 2 × the address, plus 1 if its function keeps a frame
/// pointer.
static KNOWN: [AtomicU64; 4096] = [const { AtomicU64::new(0) }; _];
static IS_IN_LIBRARY: AtomicBool = AtomicBool::new(false);

/// Records that urxe is a separate shared library in this process, so that its frames can be told from the
/// program's.
pub fn note_library() {
    IS_IN_LIBRARY.store(true, Relaxed);
}

pub fn is_in_library() -> bool {
    IS_IN_LIBRARY.load(Relaxed)
}

/// Returns the address range of urxe's library, or an empty range if urxe is linked in.
fn library() -> Range<u64> {
    static CODE: OnceLock<Range<u64>> = OnceLock::new();
    let own = (note_library as fn()) as usize as u64;
    let find = || Module::find(&Module::loaded(), own).map_or(0..0, |(module, _)| module.code.clone());
    if is_in_library() { CODE.get_or_init(find).clone() } else { 0..0 }
}

/// Fills `addresses` with the program's return addresses, innermost first, and returns their number. In a
/// Rust program they include urxe's own.
pub fn unwind(addresses: &mut [u64]) -> usize {
    let (library, mut count) = (library(), 0);
    walk(&mut |address, _| {
        let is_ours = library.contains(&(address as u64));
        if let Some(place) = addresses.get_mut(count).filter(|_| address != 0 && !is_ours) {
            (*place, count) = (address as u64, count + 1);
        }
        count < addresses.len()
    });
    count
}

impl Return {
    const NONE: Self = Self { address: 0, frame: std::ptr::null(), stack: 0 };

    /// Makes [`callers`] start from this call. This is not a drop guard, and is not inlined, because a thread
    /// may be cancelled at any instruction, and so must never be in a frame that has something to drop.
    ///
    /// # Safety
    /// These must be the registers of a call on this thread, and [`Self::leave`] must follow before that returns.
    #[inline(never)]
    pub unsafe fn enter(self) {
        CALL.with(move |call| call.set(self));
    }

    #[inline(never)]
    pub fn leave() {
        CALL.with(|call| call.set(Self::NONE));
    }

    /// Asks the unwinder whether `frame` points at the record that holds this function's own return address.
    #[cold]
    fn confirm_frame_pointer(self) -> bool {
        let (frame, mut bottom, mut is_confirmed) = (self.frame.addr(), None, false);
        walk(&mut |address, stack| {
            let Some(bottom) = bottom else {
                bottom = (address == self.address && stack >= self.stack).then_some(stack);
                return true;
            };
            // On x86 the record ends the frame. Reading elsewhere could touch bytes that valgrind knows as undefined.
            let (last, is_fixed) = (stack.wrapping_sub(FRAME_RECORD), cfg!(target_arch = "x86_64"));
            let is_inside =
                self.frame.is_aligned() && (if is_fixed { last } else { bottom }..=last).contains(&frame);
            // SAFETY: the record lies within a frame that is in use.
            is_confirmed = is_inside && unsafe { self.frame.add(1).read() } == address;
            false
        });
        is_confirmed
    }
}

/// Returns the callers of the verb that this thread is in, as passed to [`Return::enter`]. Calls `on_new` for
/// each address that is not in the cache.
#[inline]
pub fn callers(on_new: fn(u64)) -> Callers {
    let (mut call, mut found) = (CALL.get(), Callers::default());
    for (depth, place) in found.iter_mut().enumerate() {
        if call.address == 0 {
            break;
        }
        let address = call.address as u64;
        *place = address;
        let slot = &KNOWN[(address ^ address >> 12) as usize % KNOWN.len()];
        let mut known = slot.load(Relaxed);
        if known >> 1 != address {
            known = address << 1 | u64::from(call.confirm_frame_pointer());
            slot.store(known, Relaxed);
            on_new(address);
        }
        // The cache may be stale if a library was unloaded and its address reused, so reject a frame over 1
        // MiB.
        let is_near = call.frame.addr().wrapping_sub(call.stack) < 1 << 20;
        if known & 1 == 0 || !is_near || depth + 1 == Callers::default().len() {
            break;
        }
        // SAFETY: the call is under way, and its function keeps a frame pointer at this address.
        let [frame, address] = unsafe { call.frame.cast::<[usize; 2]>().read() };
        call =
            Return { address, frame: call.frame.with_addr(frame), stack: call.frame.addr() + FRAME_RECORD };
    }
    found
}

type Visitor<'a> = &'a mut dyn FnMut(usize, usize) -> bool;

/// Calls `visit` with each frame's return address and lowest stack address, until it returns false.
fn walk(mut visit: Visitor<'_>) {
    const GO_ON: c_int = 0;
    const STOP: c_int = 4;
    unsafe extern "C" {
        fn _Unwind_Backtrace(
            step: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int,
            data: *mut c_void,
        ) -> c_int;
        fn _Unwind_GetIP(context: *mut c_void) -> usize;
        fn _Unwind_GetCFA(context: *mut c_void) -> usize;
    }
    unsafe extern "C" fn step(context: *mut c_void, visit: *mut c_void) -> c_int {
        // SAFETY: the unwinder passes its context, and the pointer that `walk` gave it.
        let goes_on =
            unsafe { (*visit.cast::<Visitor<'_>>())(_Unwind_GetIP(context), _Unwind_GetCFA(context)) };
        if goes_on { GO_ON } else { STOP }
    }
    // SAFETY: `step` is given the visitor that it expects, which outlives the call.
    unsafe { _Unwind_Backtrace(step, (&raw mut visit).cast()) };
}
