//! Valgrind's client requests: instructions that do nothing on a processor, and that valgrind takes as a call.
//!
//! They are written by hand because the crates for them need valgrind's headers and a C compiler to build.

use std::ops::Range;

use rxe_core::Checker;

/// The numbers are those of `valgrind.h` and `memcheck.h`. None of these changes the program's memory.
#[derive(Clone, Copy)]
#[repr(usize)]
enum Request {
    IsRunning = 0x1001,
    ChangeErrorDisablement = 0x1801,
    MakeNoAccess = MEMCHECK,
    MakeDefined = MEMCHECK + 2,
    CheckAddressable = MEMCHECK + 4,
    MakeDefinedIfAddressable = MEMCHECK + 11,
}

const MEMCHECK: usize = (b'M' as usize) << 24 | (b'C' as usize) << 16;

/// Returns zero if no tool takes the request.
fn request(request: Request, first: usize, second: usize) -> usize {
    let (arguments, mut result) = ([request as usize, first, second, 0, 0, 0], 0usize);
    // SAFETY: the rotations add up to whole turns and the last instruction changes nothing. Valgrind reads the
    // arguments and writes the result.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            "rol rdi, 3; rol rdi, 13; rol rdi, 61; rol rdi, 51; xchg rbx, rbx",
            in("rax") arguments.as_ptr(),
            inout("rdx") result,
            options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!(
            "ror x12, x12, #3; ror x12, x12, #13; ror x12, x12, #51; ror x12, x12, #61; orr x10, x10, x10",
            in("x4") arguments.as_ptr(),
            inout("x3") result,
            options(nostack),
        );
    }
    result
}

fn on_range(kind: Request, range: Range<u64>) -> usize {
    request(kind, range.start as usize, (range.end - range.start) as usize)
}

/// Returns true if the process runs under any of valgrind's tools.
pub fn is_running() -> bool {
    request(Request::IsRunning, 0, 0) != 0
}

/// Returns true under memcheck. Other tools leave memcheck's requests unanswered.
pub(super) fn is_memcheck() -> bool {
    is_running() && on_range(Request::MakeDefined, 0..0) != 0
}

pub(super) struct Memcheck;

impl Checker for Memcheck {
    fn check(&self, range: Range<u64>) -> bool {
        on_range(Request::CheckAddressable, range) == 0
    }

    fn poison(&self, range: Range<u64>) {
        on_range(Request::MakeNoAccess, range);
    }

    fn unpoison(&self, range: Range<u64>) {
        on_range(Request::MakeDefined, range);
    }

    fn excuse(&self, access: &mut dyn FnMut()) {
        request(Request::ChangeErrorDisablement, 1, 0);
        access();
        request(Request::ChangeErrorDisablement, -1isize as usize, 0);
    }

    fn define(&self, range: Range<u64>) {
        on_range(Request::MakeDefinedIfAddressable, range);
    }
}
