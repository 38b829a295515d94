//! Event channels, and waiting on them.
//!
//! Programs cancel threads that wait here. So the functions that wait let the C library unwind
//! through them, and do so with nothing to drop and outside `catch_unwind`.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::{io, process, ptr};

use urxe::cm::{EventChannel, EventKind};

use super::devices;
use super::event::{CmEvent, Local};
use super::id::{CmId, IdPointer};
use super::sys::*;
use crate::boundary::{Error, MinusOne, Required, Result, call, ensure};

#[repr(C)]
pub struct Channel {
    public: rdma_event_channel,
    pub events: EventChannel,
    process: u32,
    /// Owns the ids, by token. An event is taken and counted against its id under this lock.
    ids: Mutex<HashMap<u64, Arc<CmId>>>,
}

/// A weak reference to the channel that was destroyed last. Programs destroy a channel while their
/// event thread is on its way back into `rdma_get_cm_event`, and that thread must find it gone.
static LAST_DESTROYED: AtomicPtr<Channel> = AtomicPtr::new(ptr::null_mut());

/// A channel as the program passes it. Like any argument, it is trusted to be null or valid.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct ChannelPointer(pub *mut rdma_event_channel);

impl ChannelPointer {
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    fn is_destroyed(self) -> bool {
        !self.is_null() && LAST_DESTROYED.load(SeqCst) == self.0.cast()
    }

    fn share(self) -> Result<Arc<Channel>> {
        ensure(!self.is_null(), "the channel is null")?;
        // SAFETY: every channel lives in an `Arc`, which the program, an id or `LAST_DESTROYED` keeps allocated.
        let channel = ManuallyDrop::new(unsafe { Weak::from_raw(self.0.cast::<Channel>()) }).upgrade();
        let channel = channel.ok_or_else(|| Error::new(libc::EBADF, "the channel has been destroyed"))?;
        let inherited = || Error::new(libc::EBADF, "the channel was made before a fork");
        Some(channel).filter(|channel| channel.process == process::id()).ok_or_else(inherited)
    }

    pub fn or_new(self) -> Result<Arc<Channel>> {
        if self.is_null() { Channel::new() } else { self.share() }
    }
}

impl Channel {
    fn new() -> Result<Arc<Self>> {
        let events = EventChannel::new()?;
        let public = rdma_event_channel { fd: events.as_fd().as_raw_fd() };
        Ok(Arc::new(Self { public, events, process: process::id(), ids: Mutex::default() }))
    }

    pub fn as_c(self: &Arc<Self>) -> *mut rdma_event_channel {
        Arc::as_ptr(self).cast_mut().cast()
    }

    pub fn ids(&self) -> MutexGuard<'_, HashMap<u64, Arc<CmId>>> {
        urxe_net::lock(&self.ids)
    }

    fn try_next(self: &Arc<Self>) -> Result<Option<Box<CmEvent>>> {
        loop {
            let mut ids = self.ids();
            let Some(event) = self.events.try_next()? else { return Ok(None) };
            let Some(owner) = ids.get(&event.token).cloned() else { continue };
            let mut translated = CmEvent::held_against(owner.clone());
            let EventKind::Request { id, offer } = event.kind else {
                drop(ids);
                translated.fill(event.kind);
                return Ok(Some(translated));
            };
            let requested = CmId::new(id, self, member!(owner.public, id));
            ids.insert(requested.id.token(), requested.clone());
            drop(ids);
            match translated.fill_request(&requested, offer) {
                Ok(()) => return Ok(Some(translated)),
                Err(error) => {
                    tracing::warn!("rejected a connection request: {}", error.reason);
                    super::id::rdma_destroy_id(requested.as_c());
                }
            }
        }
    }
}

unsafe extern "C-unwind" {
    // Cancellation points, which the `libc` crate declares not to unwind.
    safe fn pause() -> c_int;
    fn recv(socket: c_int, buffer: *mut c_void, length: usize, flags: c_int) -> isize;
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn rdma_get_cm_event(
    channel: ChannelPointer,
    event: *mut *mut rdma_cm_event,
) -> MinusOne {
    loop {
        let mut wait_on = None;
        let outcome: MinusOne = call("rdma_get_cm_event", || {
            // SAFETY: an argument is trusted to be null or valid.
            let (channel, event) = (channel.share()?, unsafe { event.as_mut() }.required()?);
            match channel.try_next()? {
                Some(next) => *event = Box::into_raw(next).cast(),
                None => wait_on = Some(channel.public.fd),
            }
            Ok(())
        });
        if channel.is_destroyed() && (outcome.0 != 0 || wait_on.is_some()) {
            return wait_for_ever();
        }
        let Some(fd) = wait_on else { return outcome };
        // The kernel decides what O_NONBLOCK and SA_RESTART mean here, as it does for librdmacm.
        // SAFETY: the buffer has one byte.
        if unsafe { recv(fd, [0u8].as_mut_ptr().cast(), 1, libc::MSG_PEEK) } < 0 {
            return if channel.is_destroyed() { wait_for_ever() } else { MinusOne(-1) };
        }
    }
}

/// What becomes of a thread that was waiting already when its channel was destroyed: only a signal ends it.
fn wait_for_ever() -> MinusOne {
    MinusOne(pause())
}

/// If the id is synchronous, takes its next event into `id->event` and fails as that event says.
pub fn complete(id: IdPointer) -> MinusOne {
    let Some(id) = id.get().ok().filter(|id| id.is_synchronous()) else { return MinusOne(0) };
    id.drop_event();
    let mut event = ptr::null_mut();
    if rdma_get_cm_event(ChannelPointer(member!(id.public, id.channel)), &mut event).0 != 0 {
        return MinusOne(-1);
    }
    member!(id.public, id.event = event);
    // SAFETY: the event lives until it is acknowledged.
    let rdma_cm_event { event, status, .. } = unsafe { *event };
    call("a synchronous call", || match (event, status) {
        (_, 0) => Ok(()),
        (RDMA_CM_EVENT_REJECTED, _) => {
            Err(Error::new(libc::ECONNREFUSED, format!("rejected for reason {status}")))
        }
        _ => Err(io::Error::from_raw_os_error(status.saturating_abs()).into()),
    })
}

exports! {
    fn rdma_create_event_channel() -> *mut rdma_event_channel {
        devices::all()?;
        Ok(Arc::into_raw(Channel::new()?).cast_mut().cast())
    }

    fn rdma_destroy_event_channel(channel: ChannelPointer) -> () {
        ensure(!channel.is_null(), "the channel is null")?;
        // SAFETY: this is the count that `rdma_create_event_channel` gave the program.
        let channel = unsafe { Arc::from_raw(channel.0.cast::<Channel>()) };
        let before = LAST_DESTROYED.swap(Arc::downgrade(&channel).into_raw().cast_mut(), SeqCst);
        // SAFETY: the line above put it there, in an earlier call.
        drop((!before.is_null()).then(|| unsafe { Weak::from_raw(before) }));
        Ok(())
    }

    fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> MinusOne {
        ensure(!event.is_null(), "the event is null")?;
        // SAFETY: it came from `rdma_get_cm_event`, and is acknowledged once.
        drop(unsafe { Box::from_raw(event.cast::<CmEvent>()) });
        Ok(())
    }

    fn rdma_write_cm_event(id: IdPointer, event: u32, status: c_int, argument: u64) -> MinusOne {
        ensure(event == RDMA_CM_EVENT_USER, "a program may write only RDMA_CM_EVENT_USER")?;
        id.get()?.post(Local::User { status, argument })
    }
}
