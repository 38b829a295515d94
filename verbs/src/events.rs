//! Waiting for events, and acknowledging them.
//!
//! Programs cancel threads that wait here. So the functions that wait let the C library unwind
//! through them, and wait with nothing to drop and outside `catch_unwind`.

use std::ffi::c_void;
use std::io;

use urxe::verbs::EventKind;
use urxe_runtime::observe::recorder::{self, Blocked, Wait};

use crate::boundary::{Error, MinusOne, Required, Result, call, step};
use crate::context::Context;
use crate::cq::{Channel, Cq};
use crate::handle::{Handle, Object, deliver_event};
use crate::qp::Qp;
use crate::query::PORT;
use crate::srq::Srq;
use crate::sys::*;

fn acknowledge<T: Object>(object: Handle<T>, events: u32) -> Result<()> {
    if let Some(unacknowledged) = object.get()?.unacknowledged() {
        unacknowledged.acknowledge(events);
    }
    Ok(())
}

unsafe extern "C-unwind" {
    pub fn pthread_testcancel();
}

fn refuse(name: &'static str, error: impl Into<Error>) -> MinusOne {
    call(name, || Err(error.into()))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn ibv_get_cq_event(
    channel: Handle<Channel>,
    cq: Option<&mut *mut ibv_cq>,
    cq_context: Option<&mut *mut c_void>,
) -> MinusOne {
    let (Some(channel), Some(cq), Some(cq_context)) = (channel.get_for_query().ok(), cq, cq_context) else {
        return refuse("ibv_get_cq_event", io::Error::from_raw_os_error(libc::EINVAL));
    };
    // SAFETY: nothing here needs to be dropped.
    unsafe { pthread_testcancel() };
    let mut blocked = None;
    if recorder::is_on() {
        step(&mut || blocked = Some(Blocked::begin(Wait::CompletionEvent)));
    }
    let event = channel.channel.next_event_within(step, deliver_event);
    if let Some(blocked) = blocked {
        step(&mut || blocked.end());
    }
    match event {
        Ok(tag) => {
            *cq = tag as *mut ibv_cq;
            // SAFETY: the CQ lives until this event is acknowledged.
            *cq_context = unsafe { (**cq).cq_context };
            MinusOne(0)
        }
        Err(errno) => refuse("ibv_get_cq_event", Error::new(errno.raw_os_error(), "")),
    }
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn ibv_get_async_event(
    context: Handle<Context>,
    event: Option<&mut ibv_async_event>,
) -> MinusOne {
    let (Some(context), Some(event)) = (context.get_for_query().ok(), event) else {
        return refuse("ibv_get_async_event", io::Error::from_raw_os_error(libc::EINVAL));
    };
    loop {
        match context.context.next_event() {
            Ok(next) if next.tag.is_none_or(deliver_event) => {
                // The element is a union of a pointer and, at its start, the port's number as an int.
                let port = if cfg!(target_endian = "big") {
                    usize::from(PORT) << (usize::BITS - 32)
                } else {
                    PORT.into()
                };
                *event = ibv_async_event {
                    element: next.tag.map_or(port, |tag| tag as usize),
                    event_type: next.kind as u32,
                };
                return MinusOne(0);
            }
            Ok(_) => {}
            Err(error) => return refuse("ibv_get_async_event", error),
        }
    }
}

exports! {
    fn ibv_ack_cq_events(cq: Handle<Cq>, events: u32) -> () {
        acknowledge(cq, events)
    }

    fn ibv_ack_async_event(event: Option<&ibv_async_event>) -> () {
        use EventKind::*;
        let event = event.required()?;
        let is_one_of = |kinds: &[EventKind]| kinds.iter().any(|&kind| kind as u32 == event.event_type);
        let element = event.element as *mut c_void;
        if is_one_of(&[PortActive, PortError, LidChange, GidChange, DeviceFatal]) {
            Ok(())
        } else if is_one_of(&[CqError]) {
            acknowledge(Handle::<Cq>::from_c(element), 1)
        } else if is_one_of(&[SrqLimitReached]) {
            acknowledge(Handle::<Srq>::from_c(element), 1)
        } else {
            acknowledge(Handle::<Qp>::from_c(element), 1)
        }
    }
}
