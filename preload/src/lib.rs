//! The library that `urxe run` preloads. It links in the verbs of `urxe-verbs`, and covers what else a program does
//! to a device: `dlsym`, reading the kernel's files, netlink, waiting in `poll` or `epoll`, unmapping memory,
//! starting children, exiting and closing descriptors.
//!
//! These functions stand in front of the C library's in every process of a job, most of which never use RDMA. So a
//! call that has nothing to do with RDMA passes through with no lock, allocation or system call, and works in a
//! signal handler, in the child of a `vfork`, and before a sanitizer has started.

#![allow(unsafe_code)]

#[macro_use]
mod interpose;

mod dlsym;
mod event_loop;
mod exec;
mod files;
mod loader;
mod memory;
mod netlink;
mod paths;
mod port;
mod process;
mod raw_exit;
mod sanitizers;
mod static_libibverbs;
mod sysfs;
mod tree;
mod unmapping;

use std::ffi::{c_char, c_int};
use std::panic::{UnwindSafe, catch_unwind};

use urxe_runtime::os::memory::ReservingAllocator;
use urxe_verbs::boundary::{Convention, without_cancellation};

/// The library's own allocations go through this, so that a verb gives `ENOMEM` where Rust would abort the process.
#[global_allocator]
static ALLOCATOR: ReservingAllocator = ReservingAllocator;

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn(c_int, exec::Strings, exec::Strings) = at_load;

/// glibc calls a library's constructors with the arguments of `main`.
extern "C" fn at_load(_: c_int, _: exec::Strings, environment: exec::Strings) {
    ReservingAllocator::enable();
    process::watch_exits();
    unnoticed(paths::note_working_directory);
    // SAFETY: this is the process's environment.
    unsafe { exec::note_environment(environment) };
}

/// Returns what follows `prefix` in a C string. Unlike `CStr`, this calls no `strlen`, which a sanitizer may intercept.
///
/// # Safety
/// `text` must be null or a C string, and `prefix` must hold no zero before its last byte.
#[inline]
unsafe fn strip_prefix(text: *const c_char, prefix: &[u8]) -> Option<*const c_char> {
    // SAFETY: each byte that is read follows one that was not the terminator.
    let matches = |(at, &byte): (usize, &u8)| unsafe { *text.add(at).cast::<u8>() == byte };
    (!text.is_null() && prefix.iter().enumerate().all(matches)).then(|| text.wrapping_add(prefix.len()))
}

/// Runs `work` so that the program cannot tell: `errno` is kept, the thread is not cancelled, and a panic returns `None`.
fn unnoticed<T>(work: impl FnOnce() -> T + UnwindSafe) -> Option<T> {
    // SAFETY: the location of this thread's errno is always valid.
    unsafe {
        let errno = *libc::__errno_location();
        let result = without_cancellation(|| catch_unwind(work).ok());
        *libc::__errno_location() = errno;
        result
    }
}

/// The result of a call that has no next function to go to. Only a glibc before 2.28 could cause that.
fn missing<C: Convention>() -> C {
    fail(libc::ENOSYS)
}

fn fail<C: Convention>(errno: c_int) -> C {
    // SAFETY: the location of this thread's errno is always valid.
    unsafe { *libc::__errno_location() = errno };
    C::failure(errno)
}
