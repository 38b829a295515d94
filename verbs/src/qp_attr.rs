//! Modifying and querying queue pairs.

use std::ffi::c_int;

use urxe::verbs::{Access, Mtu, Psn, QpAttr, QpCapacity, QpChange, QpState, Qpn};

use crate::boundary::{Error, Required, Result, Status, ensure, ensure_known, has};
use crate::handle::Handle;
use crate::qp::Qp;
use crate::sys::*;

macro_rules! same_members {
    ($($from:ident => $to:ident),*) => {$(
        impl From<$from> for $to {
            fn from($from { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }: $from) -> Self {
                Self { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
            }
        }
    )*};
}

same_members!(ibv_qp_cap => QpCapacity, QpCapacity => ibv_qp_cap);

/// Lists each attribute once: its mask bit, its C and Rust names, and the conversions from and to C.
macro_rules! attributes {
    ($($bit:ident: $c:ident = $rust:ident, $read:expr, $write:expr;)*) => {
        const ATTRIBUTES: u32 = $($bit)|*;

        fn read_attributes(attr: &ibv_qp_attr, mask: u32, change: &mut QpChange) -> Result<()> {
            $(change.$rust = has(mask)($bit).then(|| -> Result<_> { $read(attr.$c) }).transpose()?;)*
            Ok(())
        }

        /// Converts a change to the arguments of `ibv_modify_qp`.
        pub fn attr_and_mask(change: &QpChange) -> (ibv_qp_attr, u32) {
            let (mut attr, mut mask) = (ibv_qp_attr::default(), 0);
            $(if let Some(value) = change.$rust {
                (attr.$c, mask) = ($write(value), mask | $bit);
            })*
            (attr, mask)
        }

        impl From<QpAttr> for ibv_qp_attr {
            fn from(attr: QpAttr) -> Self {
                Self {
                    $($c: $write(attr.$rust),)*
                    cur_qp_state: attr.state as u32,
                    sq_draining: attr.draining.into(),
                    cap: attr.capacity.into(),
                    ..Default::default()
                }
            }
        }
    };
}

attributes! {
    IBV_QP_STATE: qp_state = state, state, |state| state as u32;
    IBV_QP_EN_SQD_ASYNC_NOTIFY: en_sqd_async_notify = notify_drained, |flag| Ok(flag != 0), u8::from;
    IBV_QP_ACCESS_FLAGS: qp_access_flags = access, |bits| Ok(Access::from_bits_truncate(bits)), |access: Access| access.bits();
    IBV_QP_PKEY_INDEX: pkey_index = pkey_index, Ok, u16::from;
    IBV_QP_PORT: port_num = port, Ok, u8::from;
    IBV_QP_QKEY: qkey = qkey, Ok, u32::from;
    IBV_QP_AV: ah_attr = address, |attr: ibv_ah_attr| (&attr).try_into(), ibv_ah_attr::from;
    IBV_QP_PATH_MTU: path_mtu = path_mtu, mtu, |mtu| mtu as u32;
    IBV_QP_TIMEOUT: timeout = timeout, Ok, u8::from;
    IBV_QP_RETRY_CNT: retry_cnt = retry_count, Ok, u8::from;
    IBV_QP_RNR_RETRY: rnr_retry = rnr_retry, Ok, u8::from;
    IBV_QP_RQ_PSN: rq_psn = rq_psn, |psn| Ok(Psn::new(psn)), Psn::get;
    IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic = max_rd_atomic, Ok, u8::from;
    IBV_QP_MIN_RNR_TIMER: min_rnr_timer = min_rnr_timer, Ok, u8::from;
    IBV_QP_SQ_PSN: sq_psn = sq_psn, |psn| Ok(Psn::new(psn)), Psn::get;
    IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic = max_dest_rd_atomic, Ok, u8::from;
    IBV_QP_DEST_QPN: dest_qp_num = dest_qpn, qpn, Qpn::get;
}

pub fn state(code: u32) -> Result<QpState> {
    use QpState::*;
    let state = [Reset, Init, Rtr, Rts, Sqd, Sqe, Error].into_iter().find(|&state| state as u32 == code);
    state.ok_or_else(|| self::Error::invalid(format!("{code} is no QP state")))
}

fn mtu(code: u32) -> Result<Mtu> {
    Mtu::from_code(code).ok_or_else(|| Error::invalid(format!("path_mtu is {code}, not one of enum ibv_mtu")))
}

fn qpn(number: u32) -> Result<Qpn> {
    ensure(Qpn::new(number).get() == number, "dest_qp_num has more than 24 bits").map(|()| Qpn::new(number))
}

fn change(attr: &ibv_qp_attr, mask: u32) -> Result<QpChange> {
    ensure_known(mask, ATTRIBUTES | IBV_QP_CUR_STATE | IBV_QP_PATH_MIG_STATE, "attr_mask")?;
    let given = has(mask);
    ensure(
        !given(IBV_QP_PATH_MIG_STATE) || attr.path_mig_state == IBV_MIG_MIGRATED,
        "there is no alternate path",
    )?;
    let mut change = QpChange::default();
    change.current_state = given(IBV_QP_CUR_STATE).then(|| state(attr.cur_qp_state)).transpose()?;
    read_attributes(attr, mask, &mut change)?;
    Ok(change)
}

exports! {
    fn ibv_modify_qp(qp: Handle<Qp>, attr: Option<&ibv_qp_attr>, mask: u32) -> Status {
        let (qp, change) = (qp.get()?, change(attr.required()?, mask)?);
        qp.qp.modify(&change)?;
        if let Some(state) = change.state {
            member!(qp.public, qp_base.state = state as u32);
        }
        Ok(())
    }

    /// The mask names only the minimum that is wanted, so every attribute is returned.
    fn ibv_query_qp(qp: Handle<Qp>, attr: Option<&mut ibv_qp_attr>, _mask: u32, init: Option<&mut ibv_qp_init_attr>) -> Status {
        let qp = qp.get()?;
        let found = ibv_qp_attr::from(qp.qp.query()?);
        member!(qp.public, qp_base.state = found.qp_state);
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = member!(qp.public, qp_base);
        let (cap, sq_sig_all) = (found.cap, qp.signal_all.into());
        *init.required()? = ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all };
        *attr.required()? = found;
        Ok(())
    }

    /// Returns 0: only a message's last byte is sure to land last, which is less than 1 would promise.
    fn ibv_query_qp_data_in_order(_qp: Handle<Qp>, _opcode: u32, _flags: u32) -> c_int {
        Ok(0)
    }
}
