//! The extended way to poll: one completion at a time, read member by member.

use std::ffi::c_int;

use urxe::verbs::Completion;

use crate::boundary::{Convention, Required, Result, ensure, ensure_known, has};
use crate::context::Context;
use crate::cq::{self, Cq};
use crate::handle::Handle;
use crate::sys::*;

fn extend(base: ibv_cq) -> ibv_cq_ex {
    ibv_cq_ex {
        base,
        start_poll: with_caller!(ibv_start_poll, [cq: Handle<Cq>, attr: Option<&ibv_poll_cq_attr>; _] -> Polled),
        next_poll: with_caller!(ibv_next_poll, [cq: Handle<Cq>; _ _] -> Polled),
        end_poll: ibv_end_poll as Op,
        read_opcode: read_opcode as Op,
        read_vendor_err: read_zero as Op,
        read_byte_len: read_byte_len as Op,
        read_imm_data: read_imm_data as Op,
        read_qp_num: read_qp_num as Op,
        read_src_qp: read_src_qp as Op,
        read_wc_flags: read_wc_flags as Op,
        read_slid: read_slid as Op,
        read_sl: read_sl as Op,
        read_dlid_path_bits: read_zero_byte as Op,
        read_completion_ts: read_completion_ts as Op,
        read_completion_wallclock_ns: read_completion_wallclock_ns as Op,
        ..Default::default()
    }
}

/// 0, `ENOENT` for an empty CQ, or the error number.
#[repr(transparent)]
struct Polled(c_int);

impl Convention for Polled {
    type Value = bool;

    fn success(found: bool) -> Self {
        Self(if found { 0 } else { libc::ENOENT })
    }

    fn failure(errno: c_int) -> Self {
        Self(errno)
    }
}

/// Moves on to the next completion, if there is one. Takes only one from the CQ, since the program may stop
/// polling here.
fn advance(cq: &Cq) -> Result<bool> {
    let count = cq.cq.poll_and_linger(1, |completion| {
        member!(cq.public, wr_id = completion.wr_id);
        member!(cq.public, status = completion.status as u32);
        // SAFETY: the program is between `ibv_start_poll` and `ibv_end_poll`.
        unsafe { cq.current.with(|current| *current = completion) };
    })?;
    Ok(count > 0)
}

fn current(cq: Handle<Cq>) -> Result<Completion> {
    // SAFETY: the program is between `ibv_start_poll` and `ibv_end_poll`.
    Ok(unsafe { cq.get()?.current.with(|current| *current) })
}

macro_rules! readers {
    ($($name:ident: $member:ident),*) => {
        callbacks! {$(
            fn $name(cq: Handle<Cq>) -> u32 {
                Ok(ibv_wc::from(&current(cq)?).$member)
            }
        )*}
    };
}

readers! {
    read_opcode: opcode, read_byte_len: byte_len, read_imm_data: imm_data,
    read_qp_num: qp_num, read_src_qp: src_qp, read_wc_flags: wc_flags
}

callbacks! {
    pub fn ibv_create_cq_ex(context: Handle<Context>, attr: Option<&ibv_cq_init_attr_ex>) -> *mut ibv_cq_ex {
        let (context, attr) = (context.share()?, attr.required()?);
        let timestamps = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
        ensure_known(attr.wc_flags, IBV_WC_STANDARD_FLAGS | timestamps, "wc_flags")?;
        ensure_known(attr.comp_mask, IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD, "comp_mask")?;
        let given = has(attr.comp_mask);
        if given(IBV_CQ_INIT_ATTR_MASK_FLAGS) {
            ensure_known(attr.flags, IBV_CREATE_CQ_ATTR_SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN, "flags")?;
        }
        let parent = given(IBV_CQ_INIT_ATTR_MASK_PD).then(|| Handle::from_c(attr.parent_domain).share_in(&context));
        cq::create(context, attr, parent.transpose()?, extend)
    }

    fn ibv_start_poll(cq: Handle<Cq>, attr: Option<&ibv_poll_cq_attr>) -> Polled {
        let cq = cq.get()?;
        ensure(attr.is_none_or(|attr| attr.comp_mask == 0), "comp_mask must be zero")?;
        cq.current.begin();
        let found = advance(cq);
        if !matches!(found, Ok(true)) {
            // SAFETY: this call began the session, and the program will not end it.
            unsafe { cq.current.end() };
        }
        found
    }

    fn ibv_next_poll(cq: Handle<Cq>) -> Polled {
        advance(cq.get()?)
    }

    fn ibv_end_poll(cq: Handle<Cq>) -> () {
        // SAFETY: the program's `ibv_start_poll` succeeded.
        unsafe { cq.get()?.current.end() };
        Ok(())
    }

    fn read_zero(_cq: Handle<Cq>) -> u32 {
        Ok(0)
    }

    fn read_zero_byte(_cq: Handle<Cq>) -> u8 {
        Ok(0)
    }

    fn read_slid(cq: Handle<Cq>) -> u32 {
        Ok(ibv_wc::from(&current(cq)?).slid.into())
    }

    fn read_sl(cq: Handle<Cq>) -> u8 {
        Ok(ibv_wc::from(&current(cq)?).sl)
    }

    fn read_completion_ts(cq: Handle<Cq>) -> u64 {
        Ok(current(cq)?.timestamp)
    }

    fn read_completion_wallclock_ns(cq: Handle<Cq>) -> u64 {
        Ok(cq.get()?.context.wall_clock_at(current(cq)?.timestamp))
    }
}
