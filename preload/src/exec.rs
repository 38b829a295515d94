//! Keeps the device for a child whose `LD_PRELOAD` has been replaced, as in `LD_PRELOAD=librspreload.so program`.
//!
//! This library is appended to the child's list. A child whose `LD_PRELOAD` is unset or empty is left without it, since
//! that is how to ask for none. So is one that has lost the `URXE_*` settings, which would get another device.
//!
//! The caller may be the child of a `vfork`, which shares its parent's heap. So the new environment lives on the stack.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::panic::AssertUnwindSafe;
use std::sync::OnceLock;
use std::{ptr, slice};

use rustix::fs::Access;

use crate::loader::{Next, Object};
use crate::{missing, strip_prefix, unnoticed};

type Text = *const c_char;
type Pointer = *mut c_void;
/// An array of C strings that ends with null, such as `argv`.
pub type Strings = *const Text;

const VARIABLE: &[u8] = b"LD_PRELOAD=";

/// What the environment held at start-up. It is a copy, since servers write their process titles over the original.
struct Inherited {
    /// This library's entry in `LD_PRELOAD`, padded with zeros.
    entry: [u8; libc::PATH_MAX as usize],
    has_settings: bool,
}

static INHERITED: OnceLock<Inherited> = OnceLock::new();

unsafe extern "C" {
    static mut environ: Strings;
}

/// # Safety
/// `environment` must be the one that the process has started with.
pub unsafe fn note_environment(environment: Strings) {
    // SAFETY: the caller's promise.
    let environment = unsafe { Environment::new(environment) };
    let Some(ours) = environment.preload_list().and_then(|(_, list)| own_entry(list)) else { return };
    let mut entry = [0; _];
    if let Some(start) = entry.get_mut(..ours.len()) {
        start.copy_from_slice(ours);
        INHERITED.get_or_init(|| Inherited { entry, has_settings: environment.has_settings() });
    }
}

/// Finds urxe's library, of any version, in a value of `LD_PRELOAD`.
fn own_entry(list: &[u8]) -> Option<&[u8]> {
    let is_ours = |entry: &&[u8]| {
        entry.rsplit(|&byte| byte == b'/').next().is_some_and(|name| name.starts_with(b"liburxe-"))
    };
    list.split(|byte| b": ".contains(byte)).find(is_ours)
}

/// The variables of an environment, without the final null.
#[derive(Clone, Copy)]
struct Environment<'a>(&'a [Text]);

impl<'a> Environment<'a> {
    /// # Safety
    /// `strings` must be null, or stay valid for `'a`.
    unsafe fn new(strings: Strings) -> Self {
        if strings.is_null() {
            return Self(&[]);
        }
        // SAFETY: the caller's promise.
        unsafe {
            Self(slice::from_raw_parts(
                strings,
                (0..).take_while(|&at| !(*strings.add(at)).is_null()).count(),
            ))
        }
    }

    /// Returns the place and the value of `LD_PRELOAD`. If there are several, the loader takes the last.
    fn preload_list(self) -> Option<(usize, &'a [u8])> {
        // SAFETY: each variable is a C string.
        let value = |variable| unsafe { Some(CStr::from_ptr(strip_prefix(variable, VARIABLE)?).to_bytes()) };
        self.0.iter().enumerate().rev().find_map(|(at, &variable)| Some((at, value(variable)?)))
    }

    fn has_settings(self) -> bool {
        // SAFETY: each variable is a C string.
        self.0.iter().any(|&variable| unsafe { strip_prefix(variable, b"URXE_") }.is_some())
    }

    /// Returns how to amend this environment, if its `LD_PRELOAD` has been replaced.
    fn amendment(self) -> Option<Amendment<'a>> {
        let (at, list) =
            self.preload_list().filter(|(_, list)| !list.is_empty() && own_entry(list).is_none())?;
        let inherited = INHERITED.get().filter(|inherited| !inherited.has_settings || self.has_settings())?;
        // After a `chroot` the file may be out of reach, and the child's loader would complain.
        rustix::fs::access(Object::own()?.path(), Access::READ_OK).ok()?;
        let ours = CStr::from_bytes_until_nul(&inherited.entry).ok()?.to_bytes_with_nul();
        Some(Amendment { environment: self, at, parts: [VARIABLE, list, b":", ours] })
    }
}

/// An environment, and the text that is to replace its variable number `at`.
struct Amendment<'a> {
    environment: Environment<'a>,
    at: usize,
    parts: [&'a [u8]; 4],
}

impl Amendment<'_> {
    /// Calls `start` with the amended environment. Rust has no `alloca`, so the room for it comes in three sizes.
    #[cold]
    fn apply(&self, start: &dyn Fn(Strings) -> c_int) -> c_int {
        let bytes: usize = self.parts.iter().map(|part| part.len()).sum();
        // SAFETY: each buffer has at least that many words.
        unsafe {
            match self.environment.0.len() + 1 + bytes.div_ceil(size_of::<Text>()) {
                ..=512 => self.apply_in::<512>(start),
                513..=2048 => self.apply_in::<2048>(start),
                2049..=16384 => self.apply_in::<16384>(start),
                _ => start(self.environment.0.as_ptr()),
            }
        }
    }

    /// # Safety
    /// `WORDS` must suffice for the pointers, a null and the new variable.
    #[inline(never)]
    unsafe fn apply_in<const WORDS: usize>(&self, start: &dyn Fn(Strings) -> c_int) -> c_int {
        let mut buffer = MaybeUninit::<[Text; WORDS]>::uninit();
        let (strings, count) = (buffer.as_mut_ptr().cast::<Text>(), self.environment.0.len());
        // SAFETY: the caller's promise.
        unsafe {
            strings.copy_from_nonoverlapping(self.environment.0.as_ptr(), count);
            strings.add(count).write(ptr::null());
            let mut end = strings.add(count + 1).cast::<u8>();
            strings.add(self.at).write(end.cast());
            for part in self.parts {
                end.copy_from_nonoverlapping(part.as_ptr(), part.len());
                end = end.add(part.len());
            }
        }
        start(strings)
    }
}

/// Calls `start` with `environment`, amended if need be.
///
/// # Safety
/// `environment` must be null or valid.
#[inline]
unsafe fn amending(environment: Strings, start: impl Fn(Strings) -> c_int) -> c_int {
    // SAFETY: the caller's promise.
    match unsafe { Environment::new(environment) }.amendment() {
        Some(amendment) => amendment.apply(&start),
        None => start(environment),
    }
}

// The functions that take an environment.
interpose! {
    execve | execvpe: fn(path: Text, arguments: Strings, environment: Strings) -> c_int =
        |next| amending(environment, |environment| next(path, arguments, environment));
    fexecve: fn(fd: c_int, arguments: Strings, environment: Strings) -> c_int =
        |next| amending(environment, |environment| next(fd, arguments, environment));
    (execveat added in "2.34"):
        fn(at: c_int, path: Text, arguments: Strings, environment: Strings, flags: c_int) -> c_int =
        |next| amending(environment, |environment| next(at, path, arguments, environment, flags));
    (posix_spawn changed on x86 in "2.15") | (posix_spawnp changed on x86 in "2.15"):
        fn(pid: Pointer, path: Text, actions: Pointer, options: Pointer, arguments: Strings, environment: Strings)
        -> c_int =
        |next| amending(environment, |environment| next(pid, path, actions, options, arguments, environment));
}

static EXECVE: Next = Next::new("execve\0");
static EXECVPE: Next = Next::new("execvpe\0");

/// If `environment` needs amending, executes the program by `exec` and returns `Some` if that fails.
///
/// # Safety
/// The arguments must be valid for `execve`.
unsafe fn exec_if_replaced(
    exec: &Next,
    path: Text,
    arguments: Strings,
    environment: Strings,
) -> Option<c_int> {
    // SAFETY: the caller's promise, and both functions have this type.
    unsafe {
        let amendment = Environment::new(environment).amendment()?;
        let exec = exec.get::<unsafe extern "C" fn(Text, Strings, Strings) -> c_int>()?;
        Some(amendment.apply(&|environment| exec(path, arguments, environment)))
    }
}

/// `system` and `popen` can only be given another environment by a change to the process's own.
fn amend_own_environment() {
    // SAFETY: this is the process's environment. `setenv` swaps one pointer for a variable that exists, and frees nothing.
    unsafe {
        let Some(amendment) = Environment::new(environ).amendment() else { return };
        unnoticed(AssertUnwindSafe(|| {
            let value = CString::from_vec_with_nul(amendment.parts[1..].concat());
            value.map(|value| libc::setenv(c"LD_PRELOAD".as_ptr(), value.as_ptr(), 1))
        }));
    }
}

// The functions that pass on the process's own environment.
interpose! {
    execv: fn(path: Text, arguments: Strings) -> c_int =
        |next| exec_if_replaced(&EXECVE, path, arguments, environ).unwrap_or_else(|| next(path, arguments));
    execvp: fn(file: Text, arguments: Strings) -> c_int =
        |next| exec_if_replaced(&EXECVPE, file, arguments, environ).unwrap_or_else(|| next(file, arguments));
    system: fn(command: Text) -> c_int = |next| {
        amend_own_environment();
        next(command)
    };
    popen: fn(command: Text, mode: Text) -> Pointer = |next| {
        amend_own_environment();
        next(command, mode)
    };
}

/// Exports the variadic functions. Their arguments after the first are an `argv` where the trampoline has put them.
macro_rules! exec_lists {
    ($($name:ident: $exec:ident, |$arguments:pat_param| $environment:expr;)*) => {$(
        const _: () = {
            unsafe extern "C" fn choose(all: Strings) -> *const c_void {
                static NEXT: Next = Next::new(concat!(stringify!($name), "\0"));
                // SAFETY: these are the program's arguments to that function.
                unsafe {
                    let $arguments = all.add(1);
                    match exec_if_replaced(&$exec, *all, all.add(1), $environment) {
                        Some(_) => has_failed as _,
                        None => NEXT.address().unwrap_or(is_missing as _),
                    }
                }
            }
            trampoline!($name, choose);
        };
    )*};
}

exec_lists! {
    execl: EXECVE, |_| environ;
    execlp: EXECVPE, |_| environ;
    execle: EXECVE, |arguments| *arguments.add(Environment::new(arguments).0.len() + 1).cast::<Strings>();
}

extern "C" fn has_failed() -> c_int {
    -1
}

extern "C" fn is_missing() -> c_int {
    missing()
}
