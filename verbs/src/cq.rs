//! Completion queues and their channels.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Duration;

use urxe::verbs::{self, Completion, CompletionChannel, Extra, Qpn};

use crate::boundary::{Count, Required, Result, Status, ensure, ensure_known};
use crate::context::Context;
use crate::device::is_infiniband;
use crate::domains::Pd;
use crate::handle::{self, Handle, Object, Owner, Public, or_null};
use crate::session::Session;
use crate::sys::*;
use crate::unacknowledged::Unacknowledged;

/// The number of completion vectors. They all behave alike, but programs expect one per thread.
pub const VECTORS: u32 = 64;

#[repr(C)]
pub struct Channel {
    public: Public<ibv_comp_channel>,
    pub channel: CompletionChannel,
    context: Arc<Context>,
}

#[repr(C)]
pub struct Cq {
    pub public: Public<ibv_cq_ex>,
    pub cq: verbs::Cq,
    /// The current completion of an `ibv_start_poll` session.
    pub current: Session<Completion>,
    events: Unacknowledged,
    uses: (Option<Arc<Channel>>, Option<Arc<Pd>>),
    pub context: Arc<Context>,
}

objects_of_a_context!(Channel);

impl Object for Cq {
    fn owner(&self) -> &Owner {
        &self.context
    }

    fn unacknowledged(&self) -> Option<&Unacknowledged> {
        Some(&self.events)
    }
}

pub fn create<C>(
    context: Arc<Context>,
    attr: &ibv_cq_init_attr_ex,
    parent: Option<Arc<Pd>>,
    extend: fn(ibv_cq) -> ibv_cq_ex,
) -> Result<*mut C> {
    ensure(attr.comp_vector < VECTORS, "comp_vector is not below num_comp_vectors")?;
    let channel = Handle::<Channel>::from_c(attr.channel).optional_in(&context)?;
    handle::publish_tagged(|tag| {
        let cq =
            context.context.create_cq(attr.cqe, channel.as_ref().map(|channel| &channel.channel), tag)?;
        let public = Public::new(extend(ibv_cq {
            context: context.as_c(),
            channel: or_null(&channel),
            cq_context: attr.cq_context,
            handle: handle::number(),
            cqe: cq.capacity()? as c_int,
            ..Default::default()
        }));
        Ok(Cq {
            public,
            cq,
            current: Session::default(),
            events: Default::default(),
            uses: (channel, parent),
            context,
        })
    })
}

impl From<&Completion> for ibv_wc {
    #[inline]
    fn from(completion: &Completion) -> Self {
        let (extra_flag, imm_data) = match completion.extra {
            Extra::None => (0, 0),
            Extra::Immediate(data) => (IBV_WC_WITH_IMM, data.to_be()),
            Extra::Invalidate(rkey) => (IBV_WC_WITH_INV, rkey.0),
        };
        let mut wc = Self {
            wr_id: completion.wr_id,
            status: completion.status as u32,
            opcode: completion.kind as u32,
            byte_len: completion.byte_len,
            imm_data,
            qp_num: completion.qpn.get(),
            src_qp: completion.source_qpn.map_or(0, Qpn::get),
            wc_flags: extra_flag | completion.source_qpn.map_or(0, |_| IBV_WC_GRH),
            // RoCE has no service level. ConnectX cards put a datagram's IP version here, and programs
            // such as UCX 1.13 drop a datagram whose header does not match it.
            sl: completion.source_qpn.map_or(0, |_| if completion.ipv6 { 1 } else { 2 }),
            ..Default::default()
        };
        if is_infiniband() {
            (wc.slid, wc.sl) = (completion.source_lid, 0);
            wc.wc_flags &= if completion.is_by_lid { !IBV_WC_GRH } else { !0 };
        }
        wc
    }
}

exports! {
    fn ibv_create_comp_channel(context: Handle<Context>) -> *mut ibv_comp_channel {
        let context = context.share()?;
        let channel = context.context.create_channel()?;
        let public = ibv_comp_channel { context: context.as_c(), fd: channel.as_fd().as_raw_fd(), refcnt: 0 };
        Ok(handle::publish(Channel { public: Public::new(public), channel, context }))
    }

    fn ibv_destroy_comp_channel(channel: Handle<Channel>) -> Status {
        channel.destroy()
    }

    fn ibv_create_cq(
        context: Handle<Context>,
        cqe: u32,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        comp_vector: u32,
    ) -> *mut ibv_cq {
        let attr = ibv_cq_init_attr_ex { cqe, cq_context, channel, comp_vector, ..Default::default() };
        create(context.share()?, &attr, None, |base| ibv_cq_ex { base, ..Default::default() })
    }

    fn ibv_resize_cq(cq: Handle<Cq>, entries: u32) -> Status {
        let cq = cq.get()?;
        cq.cq.resize(entries)?;
        member!(cq.public, base.cqe = cq.cq.capacity()? as c_int);
        Ok(())
    }

    fn ibv_destroy_cq(cq: Handle<Cq>) -> Status {
        cq.destroy()
    }
}

callbacks! {
    pub fn ibv_poll_cq(cq: Handle<Cq>, room: c_int, wc: *mut ibv_wc) -> Count<c_int> {
        ensure(room == 0 || room > 0 && !wc.is_null(), "the array is null, or its length negative")?;
        let mut next = wc;
        let count = cq.get()?.cq.poll_and_linger(room as usize, |completion| {
            // SAFETY: the program has `room` entries there, and no more are taken.
            unsafe { next.write((&completion).into()) };
            next = next.wrapping_add(1);
        })?;
        Ok(count as c_int)
    }

    pub fn ibv_req_notify_cq(cq: Handle<Cq>, solicited_only: c_int) -> Status {
        Ok(cq.get()?.cq.arm(solicited_only != 0)?)
    }

    pub fn ibv_modify_cq(cq: Handle<Cq>, attr: Option<&ibv_modify_cq_attr>) -> Status {
        let attr = attr.required()?;
        ensure_known(attr.attr_mask, IBV_CQ_ATTR_MODERATE, "attr_mask")?;
        if attr.attr_mask == IBV_CQ_ATTR_MODERATE {
            cq.get()?.cq.moderate(attr.cq_count.into(), Duration::from_micros(attr.cq_period.into()))?;
        }
        Ok(())
    }
}
