//! Opening a device, and the tables through which the inline functions of `verbs.h` reach us.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd};

use urxe_runtime::os::memory::ensure_room;

use crate::boundary::{Count, MinusOne, Required, Result, Status};
use crate::context::Context;
use crate::cq::Cq;
use crate::device::{Device, announce};
use crate::handle::{self, Handle};
use crate::mr::Mw;
use crate::qp::Qp;
use crate::srq::Srq;
use crate::sys::*;
use crate::{cq, cq_ex, dm, domains, mr, post, qp_create, query, srq};

fn open(device: &'static Device) -> Result<Context> {
    // In a forked child, the device that is running is not the one in the list.
    let sibling = Context::any_of(device);
    let running = sibling.as_ref().map_or(&device.device, |sibling| sibling.context.device());
    let context = running.open().map_err(announce)?;
    tracing::debug!("opened {} with {:?} I/O", running.name(), context.io());
    let fd = context.as_fd().as_raw_fd();
    let public = ibv_context {
        device: device.public.as_ptr(),
        ops: basic_verbs(),
        // There is no command channel, but programs expect a descriptor that they can duplicate.
        cmd_fd: fd,
        async_fd: fd,
        num_comp_vectors: cq::VECTORS as _,
        abi_compat: usize::MAX,
        ..Default::default()
    };
    Ok(Context::new(device, context, public, extended_verbs()))
}

fn basic_verbs() -> ibv_context_ops {
    type Send = *const ibv_send_wr;
    type Receive = *const ibv_recv_wr;
    ibv_context_ops {
        _compat_query_device: query::ibv_query_device as Op,
        _compat_query_port: query::ibv_query_port as Op,
        alloc_mw: mr::ibv_alloc_mw as Op,
        bind_mw: with_caller!(post::ibv_bind_mw, [qp: Handle<Qp>, mw: Handle<Mw>, bind: Option<&ibv_mw_bind>] -> Status),
        dealloc_mw: mr::ibv_dealloc_mw as Op,
        poll_cq: with_caller!(cq::ibv_poll_cq, [cq: Handle<Cq>, room: c_int, wc: *mut ibv_wc] -> Count<c_int>),
        req_notify_cq: with_caller!(cq::ibv_req_notify_cq, [cq: Handle<Cq>, solicited_only: c_int; _] -> Status),
        post_srq_recv: with_caller!(post::ibv_post_srq_recv, [srq: Handle<Srq>, first: Receive, bad: Option<&mut Receive>] -> Status),
        post_send: with_caller!(post::ibv_post_send, [qp: Handle<Qp>, first: Send, bad: Option<&mut Send>] -> Status),
        post_recv: with_caller!(post::ibv_post_recv, [qp: Handle<Qp>, first: Receive, bad: Option<&mut Receive>] -> Status),
        ..Default::default()
    }
}

/// For an entry that is left null, the inline function in `verbs.h` returns `EOPNOTSUPP` itself.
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
        create_qp_ex: qp_create::ibv_create_qp_ex as Op,
        open_qp: qp_create::ibv_open_qp as Op,
        create_srq_ex: srq::ibv_create_srq_ex as Op,
        get_srq_num: srq::ibv_get_srq_num as Op,
        sz: size_of::<verbs_context>() + size_of::<ibv_context>(),
        ..Default::default()
    }
}

/// About what a running device allocates as it starts, most of it for receive buffers.
const DEVICE_HEAP: usize = 2 << 20;

exports! {
    fn ibv_open_device(device: Option<&'static Device>) -> *mut ibv_context {
        ensure_room(DEVICE_HEAP)?;
        Ok(handle::publish(open(device.required()?)?))
    }

    fn ibv_close_device(context: Handle<Context>) -> MinusOne {
        handle::destroy_all(&*context.share()?);
        Ok(())
    }
}
