//! Copies that the kernel makes, so that a bad address is an error and not a signal.
//!
//! The kernel moves each part of a copy by one run of its own routine, on x86 `rep movsb`. That stores
//! aligned words whole only if source and destination are aligned alike. So each part is one narrow
//! word or a run of 8-byte ones, and passes through a buffer with the alignment of the program's bytes.

#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;

use super::words::last_word;

/// The largest packet, and what aligning may add to it.
const CHUNK: usize = 4096 + LINE;
const LINE: usize = 64;

pub(super) enum Refusal {
    BadAddress,
    /// A seccomp filter or a sandbox does not allow the system call.
    Forbidden,
}

#[repr(align(64))]
struct Staging(MaybeUninit<[u8; CHUNK]>);

type ProcessVm = unsafe extern "C" fn(
    libc::pid_t,
    *const libc::iovec,
    libc::c_ulong,
    *const libc::iovec,
    libc::c_ulong,
    libc::c_ulong,
) -> isize;

/// Copies to the program's memory, the last word last.
///
/// # Safety
/// The caller must be allowed to overwrite whatever is mapped there.
#[inline(never)]
pub(super) unsafe fn store(ours: &[u8], theirs: *mut u8) -> Result<(), Refusal> {
    each_chunk(theirs, ours.len(), |staged, offset, len| {
        // SAFETY: the chunk lies within both the slice and the buffer.
        unsafe { staged.copy_from_nonoverlapping(ours.as_ptr().add(offset), len) };
        transfer(libc::process_vm_writev, staged, theirs.wrapping_add(offset), len)
    })
}

/// Copies from the program's memory.
#[inline(never)]
pub(super) fn load(ours: &mut [u8], theirs: *mut u8) -> Result<(), Refusal> {
    each_chunk(theirs, ours.len(), |staged, offset, len| {
        transfer(libc::process_vm_readv, staged, theirs.wrapping_add(offset), len)?;
        // SAFETY: the chunk lies within both the slice and the buffer, which the kernel has filled.
        unsafe { staged.copy_to_nonoverlapping(ours.as_mut_ptr().add(offset), len) };
        Ok(())
    })
}

/// Calls `copy` with each chunk's address in the staging buffer, its offset in the whole, and its length.
fn each_chunk(
    theirs: *mut u8,
    len: usize,
    mut copy: impl FnMut(*mut u8, usize, usize) -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    let (mut staging, mut offset) = (Staging(MaybeUninit::uninit()), 0);
    while offset < len {
        let lead = theirs.addr().wrapping_add(offset) % LINE;
        let count = (len - offset).min(CHUNK - lead);
        copy(staging.0.as_mut_ptr().cast::<u8>().wrapping_add(lead), offset, count)?;
        offset += count;
    }
    Ok(())
}

fn transfer(call: ProcessVm, staged: *mut u8, theirs: *mut u8, len: usize) -> Result<(), Refusal> {
    let part = |start: *mut u8, iov_len| libc::iovec { iov_base: start.cast(), iov_len };
    // At most three narrow words at each end, and the run between them with its last word apart.
    let (mut parts, mut count, mut done) = ([part(staged, 0); 8], 0, 0);
    let last = len - last_word(theirs.addr(), len);
    while done < len {
        let left = if done < last { last - done } else { len - done };
        let width = 1 << (staged.addr() + done).trailing_zeros().min(left.ilog2());
        let size = if width >= 8 { left & !7 } else { width };
        parts[count] = part(staged.wrapping_add(done), size);
        (count, done) = (count + 1, done + size);
    }
    // glibc 2.28 has no `gettid`.
    let thread = rustix::thread::gettid().as_raw_pid();
    // SAFETY: the parts lie in the buffer, and the kernel checks `theirs`.
    let copied = unsafe { call(thread, parts.as_ptr(), count as _, &part(theirs, len), 1, 0) };
    match usize::try_from(copied) {
        Ok(copied) if copied == len => Ok(()),
        Err(_) if io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT) => Err(Refusal::Forbidden),
        _ => Err(Refusal::BadAddress),
    }
}
