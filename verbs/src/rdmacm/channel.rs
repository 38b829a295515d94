//! Event channels, and waiting on them.
//!
//! Programs cancel threads that wait here. So the functions that wait let the C library unwind
//! through them, and do so with nothing to drop and outside `catch_unwind`.

use std::collections::{HashMap, VecDeque};
use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::{io, mem, ptr};

use urxe::cm::{EventChannel, EventKind};
use urxe_net::{Generation, ProcessStatic};
use urxe_runtime::os::Doorbell;

use super::devices;
use super::event::{CmEvent, Local};
use super::id::{CmId, IdPointer};
use super::sys::*;
use crate::boundary::{Error, MinusOne, Required, Result, call, ensure};
use crate::handle::Public;

/// Programs destroy a channel while their event thread is about to re-enter `rdma_get_cm_event`. So a
/// channel's memory is never freed, and is reused only after this many other channels have been destroyed.
const KEPT_DESTROYED: usize = 1024;

/// Destroyed channels that await reuse, oldest first.
static DESTROYED: ProcessStatic<Mutex<VecDeque<&'static Channel>>> = ProcessStatic::new();

#[repr(C)]
pub struct Channel {
    public: Public<rdma_event_channel>,
    generation: Generation,
    /// An event is taken and counted against its id under this lock.
    contents: Mutex<Contents>,
}

#[derive(Default)]
pub struct Contents {
    /// `None` once the channel is destroyed.
    events: Option<Arc<EventChannel>>,
    /// The channel's ids, by token.
    pub ids: HashMap<u64, Arc<CmId>>,
}

enum Next {
    Event(Box<CmEvent>),
    WaitOn(RawFd),
    Destroyed,
}

/// A channel as the program passes it. Like any argument, it is trusted to be null or valid.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct ChannelPointer(pub *mut rdma_event_channel);

impl ChannelPointer {
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    fn any(self) -> Result<&'static Channel> {
        // SAFETY: a channel is never freed.
        unsafe { self.0.cast::<Channel>().as_ref() }.required()
    }

    fn get(self) -> Result<&'static Channel> {
        let inherited = || Error::new(libc::EBADF, "the channel was made before a fork");
        Some(self.any()?).filter(|channel| channel.generation.is_current()).ok_or_else(inherited)
    }

    pub fn or_new(self) -> Result<&'static Channel> {
        if self.is_null() { Channel::new() } else { self.get() }
    }
}

impl Channel {
    fn new() -> Result<&'static Self> {
        let events = EventChannel::new()?;
        let mut destroyed = urxe_net::lock(DESTROYED.get());
        let reused = (destroyed.len() > KEPT_DESTROYED).then(|| destroyed.pop_front()).flatten();
        drop(destroyed);
        let channel = reused.unwrap_or_else(|| {
            let public = Public::new(rdma_event_channel { fd: -1 });
            Box::leak(Box::new(Self {
                public,
                generation: Generation::current(),
                contents: Mutex::default(),
            }))
        });
        member!(channel.public, fd = events.as_fd().as_raw_fd());
        channel.contents().events = Some(Arc::new(events));
        Ok(channel)
    }

    pub fn as_c(&self) -> *mut rdma_event_channel {
        self.public.as_ptr()
    }

    pub fn contents(&self) -> MutexGuard<'_, Contents> {
        urxe_net::lock(&self.contents)
    }

    pub fn events(&self) -> Result<Arc<EventChannel>> {
        self.contents()
            .events
            .clone()
            .ok_or_else(|| Error::new(libc::EBADF, "the channel has been destroyed"))
    }

    /// Destroys the channel and closes its ids, as the kernel does. The program must still free each id.
    pub fn destroy(&'static self) {
        let Contents { events, ids } = mem::take(&mut *self.contents());
        ids.values().for_each(|id| id.id.close());
        if events.is_some() {
            urxe_net::lock(DESTROYED.get()).push_back(self);
        }
    }

    fn try_next(&'static self) -> Result<Next> {
        loop {
            let mut contents = self.contents();
            let Some(events) = &contents.events else { return Ok(Next::Destroyed) };
            let Some(event) = events.try_next()? else { return Ok(Next::WaitOn(events.as_fd().as_raw_fd())) };
            let Some(owner) = contents.ids.get(&event.token).cloned() else { continue };
            let mut translated = CmEvent::held_against(owner.clone());
            let EventKind::Request { id, offer } = event.kind else {
                drop(contents);
                translated.fill(event.kind);
                return Ok(Next::Event(translated));
            };
            let requested = CmId::new(id, self, member!(owner.public, id));
            contents.ids.insert(requested.id.token(), requested.clone());
            drop(contents);
            match translated.fill_request(&requested, offer) {
                Ok(()) => return Ok(Next::Event(translated)),
                Err(error) => {
                    tracing::warn!("rejected a connection request: {}", error.reason);
                    super::id::rdma_destroy_id(requested.as_c());
                }
            }
        }
    }
}

unsafe extern "C-unwind" {
    // A cancellation point, which the `libc` crate declares not to unwind.
    safe fn pause() -> c_int;
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn rdma_get_cm_event(
    channel: ChannelPointer,
    event: *mut *mut rdma_cm_event,
) -> MinusOne {
    loop {
        let (mut wait_on, mut is_destroyed) = (None, false);
        let outcome: MinusOne = call("rdma_get_cm_event", || {
            // SAFETY: an argument is trusted to be null or valid.
            let (channel, event) = (channel.get()?, unsafe { event.as_mut() }.required()?);
            match channel.try_next()? {
                Next::Event(next) => *event = Box::into_raw(next).cast(),
                Next::WaitOn(fd) => wait_on = Some(fd),
                Next::Destroyed => is_destroyed = true,
            }
            Ok(())
        });
        let Some(fd) = wait_on else { return if is_destroyed { wait_for_ever() } else { outcome } };
        if let Err(errno) = Doorbell::wait(fd) {
            // The descriptor is gone if the channel has been destroyed meanwhile.
            let fail = || match channel.get()?.contents().events {
                Some(_) => Err(Error::new(errno.raw_os_error(), "")),
                None if errno == rustix::io::Errno::INTR => Err(Error::new(libc::EINTR, "")),
                None => Ok(()),
            };
            if let failure @ MinusOne(-1) = call("rdma_get_cm_event", fail) {
                return failure;
            }
        }
    }
}

/// Blocks until a signal arrives. That is what Linux does to a thread whose channel is destroyed under it.
fn wait_for_ever() -> MinusOne {
    MinusOne(pause())
}

/// For a synchronous id, waits for its next event, stores it in `id->event`, and returns its status.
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
        Ok(Channel::new()?.as_c())
    }

    fn rdma_destroy_event_channel(channel: ChannelPointer) -> () {
        match channel.get() {
            Ok(channel) => channel.destroy(),
            // A forked child only closes its copy of the descriptor.
            Err(_) => drop(channel.any()?.contents.try_lock().map(|mut contents| contents.events.take())),
        }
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
