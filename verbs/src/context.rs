//! An open device, and the tables through which the inline functions of `verbs.h` reach us.

use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use urxe::verbs;
use urxe_net::Generation;

use crate::boundary::{MinusOne, Required, Result};
use crate::device::{Device, announce};
use crate::handle::{self, Handle, Object, Public};
use crate::sys::*;
use crate::{cq, cq_ex, dm, domains, mr, post, qp, query, srq};

#[repr(C)]
pub struct Context {
    extended: Public<verbs_context>,
    public: Public<ibv_context>,
    device: &'static Device,
    pub context: verbs::Context,
    pub generation: Generation,
    /// The wall clock's time when the device's clock was zero. It only grows.
    wall_clock_offset: AtomicU64,
}

impl Object for Context {
    fn offset() -> usize {
        offset_of!(Self, public)
    }

    fn context(&self) -> &Context {
        self
    }

    fn key(&self) -> Option<u64> {
        Some(ptr::from_ref(self.device).addr() as u64)
    }
}

impl Context {
    /// One that this process has open on `device`.
    pub fn any_of(device: &Device) -> Option<Arc<Self>> {
        handle::find(ptr::from_ref(device).addr() as u64, |_| true)
    }

    fn open(device: &'static Device) -> Result<Self> {
        // In a forked child, the device that is running is not the one in the list.
        let sibling = Self::any_of(device);
        let running = sibling.as_ref().map_or(&device.device, |sibling| sibling.context.device());
        let context = running.open().map_err(announce)?;
        tracing::debug!("opened {} with {:?} I/O", running.name(), context.io());
        let fd = context.as_fd().as_raw_fd();
        let public = Public::new(ibv_context {
            device: device.public.as_ptr(),
            ops: basic_verbs(),
            // It takes no commands, but programs expect a descriptor that they can duplicate.
            cmd_fd: fd,
            async_fd: fd,
            num_comp_vectors: cq::VECTORS as _,
            abi_compat: usize::MAX,
            ..Default::default()
        });
        Ok(Self {
            extended: Public::new(extended_verbs()),
            public,
            device,
            context,
            generation: Generation::current(),
            wall_clock_offset: AtomicU64::new(0),
        })
    }

    /// Nanoseconds since 1970 at a time on the device's clock. A later time never gives a smaller result,
    /// so this follows the system's clock when that is set forward, and not when it is set back.
    pub fn wall_clock_at(&self, timestamp: u64) -> u64 {
        // Read in this order, a delay between the two clocks can only make the offset too small.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let offset = now.saturating_sub(self.context.clock());
        self.wall_clock_offset.fetch_max(offset, Relaxed).max(offset) + timestamp
    }
}

fn basic_verbs() -> ibv_context_ops {
    ibv_context_ops {
        _compat_query_device: query::ibv_query_device as Op,
        _compat_query_port: query::ibv_query_port as Op,
        alloc_mw: mr::ibv_alloc_mw as Op,
        bind_mw: post::ibv_bind_mw as Op,
        dealloc_mw: mr::ibv_dealloc_mw as Op,
        poll_cq: cq::ibv_poll_cq as Op,
        req_notify_cq: cq::ibv_req_notify_cq as Op,
        post_srq_recv: post::ibv_post_srq_recv as Op,
        post_send: post::ibv_post_send as Op,
        post_recv: post::ibv_post_recv as Op,
        ..Default::default()
    }
}

/// Where there is no function, the inline caller gives `EOPNOTSUPP` itself.
fn extended_verbs() -> verbs_context {
    verbs_context {
        query_port: query::ibv_query_port_sized as Op,
        query_device_ex: query::ibv_query_device_ex as Op,
        query_rt_values: query::ibv_query_rt_values_ex as Op,
        advise_mr: mr::ibv_advise_mr as Op,
        reg_dm_mr: mr::ibv_reg_dm_mr as Op,
        alloc_dm: dm::ibv_alloc_dm as Op,
        free_dm: dm::ibv_free_dm as Op,
        alloc_parent_domain: domains::ibv_alloc_parent_domain as Op,
        alloc_td: domains::ibv_alloc_td as Op,
        dealloc_td: domains::ibv_dealloc_td as Op,
        open_xrcd: domains::ibv_open_xrcd as Op,
        close_xrcd: domains::ibv_close_xrcd as Op,
        create_cq_ex: cq_ex::ibv_create_cq_ex as Op,
        modify_cq: cq::ibv_modify_cq as Op,
        create_qp_ex: qp::ibv_create_qp_ex as Op,
        open_qp: qp::ibv_open_qp as Op,
        create_srq_ex: srq::ibv_create_srq_ex as Op,
        get_srq_num: srq::ibv_get_srq_num as Op,
        sz: size_of::<verbs_context>() + size_of::<ibv_context>(),
        ..Default::default()
    }
}

exports! {
    fn ibv_open_device(device: Option<&'static Device>) -> *mut ibv_context {
        Ok(handle::publish(Context::open(device.required()?)?))
    }

    fn ibv_close_device(context: Handle<Context>) -> MinusOne {
        handle::destroy_all(&*context.share()?);
        Ok(())
    }
}
