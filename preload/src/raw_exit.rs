//! Finds out whether the program may end by an `exit_group` system call of its own, as Go's runtime does.
//!
//! No hook sees such an exit, so an ACK that is still delayed then would be lost. The sign is the instruction that loads
//! the call's number, in the executable's code. A false alarm costs only the delaying of ACKs.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::{ptr, slice};

use memchr::memmem;

/// Searching pages the code in. Linkers put a language's runtime first, so the rest of a huge executable is left out.
const SEARCHED_BYTES: usize = 16 << 20;
/// How far after the loading of the number the call may come, with its argument loaded in between.
const CALL_DISTANCE: usize = 24;

/// Machine code that loads the number of `exit_group`, and the ways for the call that follows to begin.
struct Sequence {
    load: &'static [u8],
    calls: &'static [&'static [u8]],
}

#[cfg(any(target_arch = "x86_64", test))]
const X86_64: &[Sequence] = &[
    // `mov eax, 231`, and the long form of `mov rax, 231`; then `syscall`.
    Sequence { load: b"\xb8\xe7\0\0\0", calls: &[b"\x0f\x05"] },
    Sequence { load: b"\x48\xc7\xc0\xe7\0\0\0", calls: &[b"\x0f\x05"] },
    // `mov edi, 231`; then a `call` or `jmp`, as to the C library's `syscall`.
    Sequence { load: b"\xbf\xe7\0\0\0", calls: &[b"\xe8", b"\xe9", b"\xff\x15", b"\xff\x25"] },
];

#[cfg(any(target_arch = "aarch64", test))]
const AARCH64: &[Sequence] = &[
    // `mov x8, #94` and `mov w8, #94`; then `svc #0`.
    Sequence { load: b"\xc8\x0b\x80\xd2", calls: &[b"\x01\0\0\xd4"] },
    Sequence { load: b"\xc8\x0b\x80\x52", calls: &[b"\x01\0\0\xd4"] },
    // `mov x0, #94`; then the top byte of a `bl` or `b`, forwards or backwards.
    Sequence { load: b"\xc0\x0b\x80\xd2", calls: &[b"\x94", b"\x97", b"\x14", b"\x17"] },
];

#[cfg(target_arch = "x86_64")]
const NATIVE: &[Sequence] = X86_64;
#[cfg(target_arch = "aarch64")]
const NATIVE: &[Sequence] = AARCH64;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
const NATIVE: &[Sequence] = &[];

/// Returns whether the executable has no such call. Only the first use searches.
pub fn is_absent() -> bool {
    const UNKNOWN: u8 = 2;
    // Not a `OnceLock`, which a `fork` during the search would leave locked in the child.
    static IS_ABSENT: AtomicU8 = AtomicU8::new(UNKNOWN);
    if IS_ABSENT.load(Relaxed) == UNKNOWN {
        let is_absent = executable_code().is_some_and(|mut parts| !parts.any(|code| holds(code, NATIVE)));
        if !is_absent {
            tracing::info!("ACKs are not delayed, since the program may exit by a raw system call");
        }
        IS_ABSENT.store(is_absent.into(), Relaxed);
    }
    IS_ABSENT.load(Relaxed) == u8::from(true)
}

fn holds(code: &[u8], sequences: &[Sequence]) -> bool {
    sequences.iter().any(|Sequence { load, calls }| {
        memmem::find_iter(code, load).any(|at| {
            let rest = &code[at + load.len()..];
            calls.iter().any(|call| memmem::find(&rest[..rest.len().min(CALL_DISTANCE)], call).is_some())
        })
    })
}

/// Returns the start of each code segment of the executable, or `None` if they cannot be read.
fn executable_code() -> Option<impl Iterator<Item = &'static [u8]>> {
    // SAFETY: `getauxval` takes any type.
    let [address, count] =
        [libc::AT_PHDR, libc::AT_PHNUM].map(|kind| unsafe { libc::getauxval(kind) } as usize);
    // SAFETY: these are the executable's program headers, which stay mapped.
    let headers: &[libc::Elf64_Phdr] = (address != 0)
        .then(|| unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address), count) })?;
    let base = address.wrapping_sub(headers.iter().find(|it| it.p_type == libc::PT_PHDR)?.p_vaddr as usize);
    let segments = headers.iter().filter(|it| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_X != 0);
    let bytes = move |segment: &libc::Elf64_Phdr| {
        let start = ptr::with_exposed_provenance(base.wrapping_add(segment.p_vaddr as usize));
        // SAFETY: the segment is readable, and is mapped for as long as the process lives.
        unsafe { slice::from_raw_parts(start, SEARCHED_BYTES.min(segment.p_filesz as usize)) }
    };
    segments.clone().all(|segment| segment.p_flags & libc::PF_R != 0).then(|| segments.map(bytes))
}

#[test]
fn the_number_counts_only_with_a_call_after_it() {
    // `mov edi, [rsp+8]; mov eax, 231; syscall; ret`
    let x86_64 = b"\x8b\x7c\x24\x08\xb8\xe7\0\0\0\x0f\x05\xc3";
    // `ldrsw x0, [sp, #8]; mov x8, #94; svc #0; ret`
    let aarch64 = [0xb980_0be0_u32, 0xd280_0bc8, 0xd400_0001, 0xd65f_03c0].map(u32::to_le_bytes).concat();
    for (code, sequences, call) in [(&x86_64[..], X86_64, 9), (&aarch64, AARCH64, 8)] {
        assert!(holds(code, sequences));
        assert!(!holds(&code[..call], sequences) && !holds(&code[call..], sequences));
        assert!(!holds(&[&code[..call], &[0; CALL_DISTANCE], &code[call..]].concat(), sequences));
    }
}
