//! The C ABI of librdmacm, on `urxe::cm`.
//!
//! rsockets (`rsocket`, `rsend` and the rest) stay with the system's library, which calls these
//! functions. See `id::Head` for the little that it needs beyond them.

/// Like `exports!`, for calls whose outcome is an event. On a synchronous id they wait for that event.
macro_rules! completing {
    ($(fn $name:ident($id:ident $(, $arg:ident: $type:ty)* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C-unwind" fn $name(id: $crate::rdmacm::id::IdPointer $(, $arg: $type)*) -> MinusOne {
            let started = $crate::boundary::call(stringify!($name), move || {
                let $id = id.get()?;
                $body
            });
            match started {
                MinusOne(0) => $crate::rdmacm::channel::complete(id),
                failure => failure,
            }
        }
    )*};
}

mod address;
mod channel;
mod connect;
mod devices;
mod endpoint;
mod event;
mod id;
mod multicast;
mod queues;
mod resolve;
mod sys;

use std::io;

use crate::boundary::{Error, Result};

/// Converts the result of a verb that fails by returning null and setting `errno`.
fn created<T>(object: *mut T) -> Result<*mut T> {
    if object.is_null() { Err(Error::from(io::Error::last_os_error())) } else { Ok(object) }
}

/// Converts the result of a function that returns 0, or else sets `errno`.
fn succeeded(code: std::ffi::c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Error::from(io::Error::last_os_error())) }
}
