//! Creating and destroying queue pairs.

use std::ffi::c_void;
use std::net::IpAddr;
use std::ptr;
use std::sync::Arc;

use urxe::verbs::{self, QpInit, QpType};

use crate::boundary::{Error, Required, Result, Status, ensure, ensure_known, has};
use crate::context::Context;
use crate::cq::Cq;
use crate::domains::{Pd, Xrcd};
use crate::handle::{self, Handle, Object, Public, or_null};
use crate::qp::{Qp, Uses};
use crate::session::Session;
use crate::srq::Srq;
use crate::sys::*;
use crate::wr;

impl Qp {
    fn new(
        context: Arc<Context>,
        qp: Arc<verbs::Qp>,
        kind: QpType,
        qp_context: *mut c_void,
        uses: Uses,
    ) -> Result<Self> {
        let public = Public::new(wr::extend(ibv_qp {
            context: context.as_c(),
            qp_context,
            pd: or_null(&uses.pd),
            send_cq: or_null(&uses.send_cq),
            recv_cq: or_null(&uses.recv_cq),
            srq: or_null(&uses.srq),
            handle: handle::number(),
            qp_num: qp.qpn().get(),
            state: qp.query()?.state as u32,
            qp_type: kind as u32,
            ..Default::default()
        }));
        Ok(Self {
            public,
            qp,
            kind,
            signal_all: false,
            batch: None,
            events: Default::default(),
            uses,
            context,
        })
    }
}

pub fn qp_type(code: u32) -> Result<QpType> {
    let kinds = [QpType::Rc, QpType::Uc, QpType::Ud, QpType::XrcSend, QpType::XrcRecv];
    let kind = kinds.into_iter().find(|&kind| kind as u32 == code);
    kind.ok_or_else(|| Error::unsupported(format!("QP type {code} is not RC, UC, UD or XRC")))
}

/// Makes a QP with queues of its own, and writes their actual sizes back to `init`.
fn create(pd: Arc<Pd>, init: &mut ibv_qp_init_attr, with_batch: bool, flags: u32) -> Result<*mut ibv_qp> {
    let (context, kind) = (pd.context.clone(), qp_type(init.qp_type)?);
    ensure(kind != QpType::XrcRecv, "a receiving XRC QP needs an XRC domain")?;
    let send_cq = Handle::<Cq>::from_c(init.send_cq).share_in(&context)?;
    let (recv_cq, srq) = match kind {
        QpType::XrcSend => (None, None),
        _ => (
            Some(Handle::<Cq>::from_c(init.recv_cq).share_in(&context)?),
            Handle::<Srq>::from_c(init.srq).optional_in(&context)?,
        ),
    };
    let mut wanted = QpInit::new(kind, &send_cq.cq, init.cap.into());
    if recv_cq.is_none() || srq.is_some() {
        (wanted.capacity.max_recv_wr, wanted.capacity.max_recv_sge) = (0, 0);
    }
    // Cards and kernel rxe allow as much inline data as fits in the space of the SGEs, and programs rely on
    // that.
    let room = init.cap.max_send_sge.saturating_mul(size_of::<verbs::Sge>() as u32);
    if context.context.limits().worst_case.is_none() {
        wanted.capacity.max_inline_data = init.cap.max_inline_data.max(room);
    }
    wanted.recv_cq = recv_cq.as_ref().unwrap_or(&send_cq).cq.clone();
    wanted.srq = srq.as_ref().map(|srq| srq.srq.clone());
    wanted.signal_all = init.sq_sig_all != 0;
    wanted.block_own_multicast = flags & IBV_QP_CREATE_BLOCK_SELF_MCAST_LB != 0;

    // The device's QP and ours are both large, so they are made one after the other to fit a small stack.
    let place = handle::Place::new()?;
    wanted.tag = place.tag();
    let qp = Arc::new(pd.pd.create_qp(&wanted)?);
    init.cap = qp.query()?.capacity.into();
    place.publish(|| {
        let uses = Uses { pd: Some(pd), send_cq: Some(send_cq), recv_cq, srq, ..Uses::default() };
        let (signal_all, batch) = (wanted.signal_all, with_batch.then(Session::default));
        Ok(Qp { signal_all, batch, ..Qp::new(context, qp, kind, init.qp_context, uses)? })
    })
}

fn create_xrc_receiver(
    context: Arc<Context>,
    xrcd: Arc<Xrcd>,
    qp_context: *mut c_void,
) -> Result<*mut ibv_qp> {
    handle::publish_tagged(|tag| {
        let qp = Arc::new(xrcd.xrcd.create_qp(tag)?);
        Qp::new(context, qp, QpType::XrcRecv, qp_context, Uses { xrcd: Some(xrcd), ..Uses::default() })
    })
}

fn group(gid: Option<&[u8; 16]>) -> Result<IpAddr> {
    Ok(ibv_gid { raw: *gid.required()? }.into())
}

exports! {
    fn ibv_create_qp(pd: Handle<Pd>, init: Option<&mut ibv_qp_init_attr>) -> *mut ibv_qp {
        create(pd.share()?, init.required()?, false, 0)
    }

    fn ibv_qp_to_qp_ex(qp: Handle<Qp>) -> *mut ibv_qp_ex {
        let qp = qp.get_for_query()?;
        Ok(qp.batch.as_ref().map_or(ptr::null_mut(), |_| qp.as_c()))
    }

    fn ibv_attach_mcast(qp: Handle<Qp>, gid: Option<&[u8; 16]>, _lid: u16) -> Status {
        Ok(qp.get()?.qp.attach(group(gid)?)?)
    }

    fn ibv_detach_mcast(qp: Handle<Qp>, gid: Option<&[u8; 16]>, _lid: u16) -> Status {
        Ok(qp.get()?.qp.detach(group(gid)?)?)
    }

    fn ibv_destroy_qp(qp: Handle<Qp>) -> Status {
        qp.destroy()
    }
}

callbacks! {
    pub fn ibv_create_qp_ex(context: Handle<Context>, init: Option<&mut ibv_qp_init_attr_ex>) -> *mut ibv_qp {
        let (context, init) = (context.share()?, init.required()?);
        let (given, kind) = (has(init.comp_mask), qp_type(init.qp_type)?);
        let domains = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD;
        ensure_known(init.comp_mask, domains | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, "comp_mask")?;
        let flags = if given(IBV_QP_INIT_ATTR_CREATE_FLAGS) { init.create_flags } else { 0 };
        ensure_known(flags, IBV_QP_CREATE_BLOCK_SELF_MCAST_LB, "create_flags")?;
        if kind == QpType::XrcRecv && given(IBV_QP_INIT_ATTR_XRCD) {
            let xrcd = Handle::from_c(init.xrcd).share_in(&context)?;
            return create_xrc_receiver(context, xrcd, init.qp_context);
        }
        let with_batch = given(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS);
        if with_batch {
            ensure_known(init.send_ops_flags, wr::operations(kind), "send_ops_flags")?;
        }
        ensure(given(IBV_QP_INIT_ATTR_PD), "comp_mask must give a PD, or for a receiving XRC QP a domain")?;
        let ibv_qp_init_attr_ex { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all, .. } = *init;
        let mut basic = ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all };
        create(Handle::from_c(init.pd).share_in(&context)?, &mut basic, with_batch, flags).inspect(|_| init.cap = basic.cap)
    }

    pub fn ibv_open_qp(context: Handle<Context>, attr: Option<&ibv_qp_open_attr>) -> *mut ibv_qp {
        let (context, attr) = (context.share()?, attr.required()?);
        let needed = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
        ensure(attr.comp_mask & !IBV_QP_OPEN_ATTR_CONTEXT == needed, "comp_mask must give number, domain and type")?;
        ensure(attr.qp_type == QpType::XrcRecv as u32, "only a receiving XRC QP can be opened")?;
        let xrcd = Handle::<Xrcd>::from_c(attr.xrcd).share_in(&context)?;
        let in_domain = |qp: &Qp| qp.uses.xrcd.as_ref().is_some_and(|its| Arc::ptr_eq(&its.xrcd, &xrcd.xrcd));
        let found = handle::find(attr.qp_num.into(), in_domain);
        let found = found.ok_or_else(|| Error::invalid("the domain has no such QP in this process"))?;

        let creator = found.uses.creator.clone().or_else(|| Some(Arc::downgrade(&found)));
        let uses = Uses { xrcd: Some(xrcd), creator, ..Uses::default() };
        let qp_context = if attr.comp_mask == needed { ptr::null_mut() } else { attr.qp_context };
        Ok(handle::publish(Qp::new(context, found.qp.clone(), QpType::XrcRecv, qp_context, uses)?))
    }
}
