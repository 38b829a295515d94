//! The boundary between C and Rust: no panic crosses it, no thread is cancelled on the Rust side, and each
//! function reports failure by its own C convention.

use std::borrow::Cow;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{io, ptr};

use urxe_runtime::os::calls::Call;

pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed: an `errno` for the program, and a reason to log, which is empty if it has been logged already.
#[derive(Debug)]
pub struct Error {
    pub errno: c_int,
    pub reason: Cow<'static, str>,
}

impl Error {
    pub fn new(errno: c_int, reason: impl Into<Cow<'static, str>>) -> Self {
        Self { errno, reason: reason.into() }
    }

    pub fn invalid(reason: impl Into<Cow<'static, str>>) -> Self {
        Self::new(libc::EINVAL, reason)
    }

    pub fn unsupported(reason: impl Into<Cow<'static, str>>) -> Self {
        Self::new(libc::EOPNOTSUPP, reason)
    }
}

impl From<urxe::Error> for Error {
    /// The reason stays empty: the device has logged it, and a full queue is too common to allocate for.
    fn from(error: urxe::Error) -> Self {
        Self::new(error.errno(), "")
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::new(error.raw_os_error().unwrap_or(libc::EIO), error.to_string())
    }
}

/// Fails with `EINVAL` unless `condition` holds.
pub fn ensure(condition: bool, otherwise: &'static str) -> Result<()> {
    if condition { Ok(()) } else { Err(Error::invalid(otherwise)) }
}

/// Fails with `EOPNOTSUPP` if `mask` has a bit that is not `known`.
pub fn ensure_known(mask: impl Into<u64>, known: impl Into<u64>, name: &str) -> Result<()> {
    match mask.into() & !known.into() {
        0 => Ok(()),
        bits => Err(Error::unsupported(format!("{name} has the unsupported bits {bits:#x}"))),
    }
}

/// Returns a function that tests `mask` for a bit.
pub fn has(mask: u32) -> impl Fn(u32) -> bool + Copy {
    move |bit| mask & bit != 0
}

/// Writes `value` to a struct that may be shorter or longer in the program's headers than in ours.
///
/// # Safety
/// Unless null, `to` must point at `size` writable bytes.
pub unsafe fn write_sized<T>(value: &T, to: *mut T, size: usize) -> Result<()> {
    ensure(!to.is_null(), "the place for the result is null")?;
    // SAFETY: the caller's promise; and no more is read than `value` has.
    unsafe {
        to.cast::<u8>().write_bytes(0, size);
        to.cast::<u8>().copy_from_nonoverlapping(ptr::from_ref(value).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

/// A pointer argument, taken as `Option<&T>` or `Option<&mut T>`, that must not be null.
pub trait Required<T> {
    fn required(self) -> Result<T>;
}

impl<T> Required<T> for Option<T> {
    fn required(self) -> Result<T> {
        self.ok_or_else(|| Error::invalid("a required pointer is null"))
    }
}

/// Borrows a C array, which may be null if it is empty.
///
/// # Safety
/// Unless null, `start` must point at `length` values that stay unchanged for `'a`.
pub unsafe fn array<'a, T>(start: *const T, length: impl TryInto<usize>) -> Result<&'a [T]> {
    let length = length.try_into().map_err(|_| Error::invalid("a count is negative"))?;
    if length == 0 {
        return Ok(&[]);
    }
    ensure(!start.is_null(), "an array is null")?;
    ensure(length <= isize::MAX as usize / size_of::<T>(), "an array is larger than memory")?;
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(start, length) })
}

/// Like [`array`], but copies an array that is not aligned. libiscsi keeps its SGEs in packed structures.
///
/// # Safety
///
/// The same as for [`array`].
#[inline]
pub unsafe fn packed_array<'a, T: Copy>(
    start: *const T,
    length: impl TryInto<usize>,
) -> Result<Cow<'a, [T]>> {
    #[repr(C, packed)]
    struct Packed<T>(T);

    Ok(match start.is_aligned() {
        // SAFETY: the caller's promise.
        true => unsafe { array(start, length) }?.into(),
        // SAFETY: as above, and a `Packed<T>` is a `T` at any address.
        false => unsafe { array(start.cast::<Packed<T>>(), length) }?.iter().map(|value| value.0).collect(),
    })
}

/// How a C function reports its outcome. Every failure also sets `errno`.
pub trait Convention {
    type Value;
    fn success(value: Self::Value) -> Self;
    fn failure(errno: c_int) -> Self;
}

/// 0, or the error number.
#[repr(transparent)]
pub struct Status(pub c_int);

/// 0, or -1.
#[repr(transparent)]
pub struct MinusOne(pub c_int);

/// A count, or the error number negated.
#[repr(transparent)]
pub struct Count<T>(pub T);

macro_rules! conventions {
    ($([$($generic:ident)?] $type:ty: $success:pat_param, $value:ty => $ok:expr, $errno:pat_param => $bad:expr;)*) => {$(
        impl$(<$generic>)? Convention for $type {
            type Value = $value;
            fn success($success: $value) -> Self { $ok }
            fn failure($errno: c_int) -> Self { $bad }
        }
    )*};
}

conventions! {
    [] (): (), () => (), _ => ();
    [] Status: (), () => Self(0), errno => Self(errno);
    [] MinusOne: (), () => Self(0), _ => Self(-1);
    [] Count<c_int>: count, c_int => Self(count), errno => Self(-errno);
    [] Count<isize>: count, isize => Self(count), errno => Self(-errno as isize);
    [] c_int: value, c_int => value, _ => -1;
    [] isize: value, isize => value, _ => -1;
    [] u8: value, u8 => value, _ => 0;
    [] u16: value, u16 => value, _ => 0;
    [] u32: value, u32 => value, _ => 0;
    [] u64: value, u64 => value, _ => 0;
    [T] *const T: pointer, *const T => pointer, _ => ptr::null();
    [T] *mut T: pointer, *mut T => pointer, _ => ptr::null_mut();
}

/// Defines C functions whose bodies return a [`Result`]. The declared return type's [`Convention`] converts it.
///
/// Their pointer arguments are trusted to be null or valid, as in any C library.
macro_rules! callbacks {
    ($($(#[$meta:meta])* $vis:vis fn $name:ident($($arg:ident: $type:ty),* $(,)?) -> $c:ty $body:block)*) => {$(
        $(#[$meta])*
        #[allow(clippy::not_unsafe_ptr_arg_deref, reason = "only C calls it")]
        $vis extern "C-unwind" fn $name($($arg: $type),*) -> $c {
            $crate::boundary::call(stringify!($name), move || $body)
        }
    )*};
}

/// Like [`callbacks`], but also exports each function under its name.
macro_rules! exports {
    ($($(#[$meta:meta])* fn $name:ident($($arg:ident: $type:ty),* $(,)?) -> $c:ty $body:block)*) => {
        callbacks! {$(
            $(#[$meta])*
            #[unsafe(no_mangle)]
            pub fn $name($($arg: $type),*) -> $c $body
        )*}
    };
}

/// Runs the body of a C function, with cancellation held off and panics caught. A function that waits for events
/// sleeps outside this, so that it can be cancelled there.
#[inline(always)]
pub fn call<C: Convention>(name: &'static str, body: impl FnOnce() -> Result<C::Value>) -> C {
    without_cancellation(|| match guarded(body) {
        Ok(Ok(value)) => C::success(value),
        Ok(Err(error)) => C::failure(report(name, error)),
        Err(_) => C::failure(report(name, Error::new(libc::EIO, "urxe panicked"))),
    })
}

/// Runs one step of a wait with the same protection as [`call`]. A panic abandons the step.
pub fn step(work: &mut dyn FnMut()) {
    without_cancellation(|| guarded(work).is_ok());
}

#[inline(always)]
fn guarded<T>(work: impl FnOnce() -> T) -> std::thread::Result<T> {
    let _call = Call::begin();
    catch_unwind(AssertUnwindSafe(work))
}

/// Holds off `pthread_cancel`, which would unwind through locks and abort in `catch_unwind`.
///
/// A thread with asynchronous cancellation can end anywhere in this function except in `work`. That is safe
/// only in a frame with nothing to drop, hence the `ManuallyDrop`s and a separate frame for `work`.
#[inline(always)]
pub fn without_cancellation<T>(work: impl FnOnce() -> T) -> T {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    const PTHREAD_CANCEL_DEFERRED: c_int = 0;
    unsafe extern "C-unwind" {
        safe fn pthread_setcanceltype(kind: c_int, old: &mut c_int) -> c_int;
        safe fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
    }
    #[inline(never)]
    fn run<T>(work: ManuallyDrop<impl FnOnce() -> T>) -> ManuallyDrop<T> {
        ManuallyDrop::new(ManuallyDrop::into_inner(work)())
    }
    let (work, mut kind, mut state) = (ManuallyDrop::new(work), 0, 0);
    // glibc acts on an asynchronous cancellation that is already on its way, even once it is disabled.
    pthread_setcanceltype(PTHREAD_CANCEL_DEFERRED, &mut kind);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state);
    let outcome = run(work);
    pthread_setcancelstate(state, &mut state);
    if kind != PTHREAD_CANCEL_DEFERRED {
        pthread_setcanceltype(kind, &mut kind);
    }
    ManuallyDrop::into_inner(outcome)
}

#[cold]
fn report(name: &str, Error { errno, reason }: Error) -> c_int {
    // EAGAIN only means "nothing yet", which is not worth logging.
    if errno != libc::EAGAIN && !reason.is_empty() {
        tracing::info!("{name} fails with errno {errno}: {reason}");
    }
    drop(reason);
    // SAFETY: the location of this thread's errno is always valid.
    unsafe { *libc::__errno_location() = errno };
    errno
}

#[cfg(test)]
mod tests {
    use super::*;

    callbacks! {
        fn status() -> Status { panic!("a bug") }
        fn pointer() -> *const u8 { panic!("a bug") }
        fn count() -> Count<c_int> { Err(Error::invalid("a wrong argument")) }
    }

    #[test]
    fn a_panic_or_error_becomes_the_functions_own_failure_value() {
        assert_eq!(status().0, libc::EIO);
        assert!(pointer().is_null());
        assert_eq!(count().0, -libc::EINVAL);
        assert_eq!(io::Error::last_os_error().raw_os_error(), Some(libc::EINVAL));
    }
}
