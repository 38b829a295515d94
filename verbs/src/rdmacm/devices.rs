//! The context, protection domain and XRC domain that all ids on a device share.

use std::ffi::c_int;
use std::iter;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use urxe::verbs;
use urxe_net::ProcessStatic;

use super::created;
use crate::boundary::{Required, Result, call};
use crate::context::Context;
use crate::device;
use crate::domains::{Pd, Xrcd, ibv_open_xrcd};
use crate::handle::{Handle, Object};
use crate::open::ibv_open_device;
use crate::sys::*;

/// One device's default objects. The program can destroy any of them, so each is recreated if it has gone.
#[derive(Default)]
struct Defaults {
    context: Weak<Context>,
    pd: Weak<Pd>,
    xrcd: Weak<Xrcd>,
    /// How many ids are on the device.
    uses: usize,
}

/// An id's reference to its device's default PD and XRCD. Dropping the last one destroys them, unless the
/// program still has objects in them.
pub struct Use(&'static Mutex<Defaults>);

impl Drop for Use {
    fn drop(&mut self) {
        let mut shared = urxe_net::lock(self.0);
        shared.uses -= 1;
        if shared.uses == 0 {
            destroy_if_idle(&shared.pd);
            destroy_if_idle(&shared.xrcd);
        }
    }
}

fn destroy_if_idle<T: Object>(object: &Weak<T>) {
    if let Some(pointer) = object.upgrade().map(|object| object.as_c::<T>()) {
        let _ = Handle::<T>::from_c(pointer).destroy();
    }
}

fn shared(name: &str) -> Result<(&'static device::Device, &'static Mutex<Defaults>)> {
    /// In the order of the device list.
    static SHARED: ProcessStatic<OnceLock<Vec<Mutex<Defaults>>>> = ProcessStatic::new();
    let devices = device::all()?;
    let shared = SHARED.get().get_or_init(|| devices.iter().map(|_| Mutex::default()).collect());
    iter::zip(devices, shared).find(|(device, _)| device.device.name() == name).required()
}

fn kept<T: Object, C>(slot: &mut Weak<T>, make: impl FnOnce() -> *mut C) -> Result<Arc<T>> {
    let object = slot.upgrade().map_or_else(|| Handle::from_c(created(make())?).share(), Ok)?;
    *slot = Arc::downgrade(&object);
    Ok(object)
}

fn with_shared<T>(name: &str, work: impl FnOnce(&mut Defaults, Arc<Context>) -> Result<T>) -> Result<T> {
    let (device, shared) = shared(name)?;
    let mut shared = urxe_net::lock(shared);
    let context = kept(&mut shared.context, || ibv_open_device(Some(device)))?;
    work(&mut shared, context)
}

fn contexts() -> Result<Vec<Arc<Context>>> {
    device::present()?
        .map(|(_, device)| with_shared(device.device.name(), |_, context| Ok(context)))
        .collect()
}

/// Opens every device that is present.
pub fn all() -> Result<Vec<verbs::Context>> {
    Ok(contexts()?.iter().map(|context| context.context.clone()).collect())
}

pub fn context_and_pd(device: &verbs::Context) -> Result<(*mut ibv_context, *mut ibv_pd, Use)> {
    let (_, lock) = shared(device.device().name())?;
    with_shared(device.device().name(), |shared, context| {
        let pd =
            kept(&mut shared.pd, || call("ibv_alloc_pd", || Pd::publish_default(context.clone())))?.as_c();
        shared.uses += 1;
        Ok((context.as_c(), pd, Use(lock)))
    })
}

pub fn xrcd(device: &verbs::Context) -> Result<*mut ibv_xrcd> {
    let comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
    let unnamed = ibv_xrcd_init_attr { comp_mask, fd: -1, oflags: libc::O_CREAT };
    with_shared(device.device().name(), |shared, context| {
        let context = Handle::from_c::<ibv_context>(context.as_c());
        Ok(kept(&mut shared.xrcd, || ibv_open_xrcd(context, Some(&unnamed)))?.as_c())
    })
}

exports! {
    fn rdma_get_devices(count: Option<&mut c_int>) -> *mut *mut ibv_context {
        let list = contexts().and_then(|all| device::c_list(all.iter().map(|context| context.as_c())));
        if let Some(count) = count {
            *count = list.as_ref().map_or(0, |&(_, count)| count);
        }
        Ok(list?.0)
    }

    fn rdma_free_devices(list: *mut *mut ibv_context) -> () {
        // Both kinds of list have a pointer for each device, and then a null.
        device::ibv_free_device_list(list.cast());
        Ok(())
    }
}
