//! Shared receive queues.

use std::ffi::c_void;
use std::sync::Arc;

use urxe::verbs::{self, SrqAttr};

use crate::boundary::{Error, Required, Result, Status, ensure, ensure_known, has};
use crate::context::Context;
use crate::cq::Cq;
use crate::domains::{Pd, Xrcd};
use crate::handle::{self, Handle, Object, Owner, Public};
use crate::sys::*;
use crate::unacknowledged::Unacknowledged;

#[repr(C)]
pub struct Srq {
    public: Public<ibv_srq>,
    pub srq: verbs::Srq,
    events: Unacknowledged,
    xrc: Option<Xrc>,
    pd: Arc<Pd>,
}

type Xrc = (Arc<Xrcd>, Arc<Cq>);

impl Object for Srq {
    fn owner(&self) -> &Owner {
        &self.pd.context
    }

    fn unacknowledged(&self) -> Option<&Unacknowledged> {
        Some(&self.events)
    }
}

fn create(
    pd: Arc<Pd>,
    srq_context: *mut c_void,
    attr: ibv_srq_attr,
    xrc: Option<Xrc>,
) -> Result<*mut ibv_srq> {
    let attr = SrqAttr { max_wr: attr.max_wr, max_sge: attr.max_sge, limit: 0 };
    handle::publish_tagged(|tag| {
        let srq = match &xrc {
            Some((xrcd, cq)) => pd.pd.create_xrc_srq(attr, &xrcd.xrcd, &cq.cq, tag)?,
            None => pd.pd.create_srq(attr, tag)?,
        };
        let (context, handle) = (pd.context.as_c(), handle::number());
        let public =
            Public::new(ibv_srq { context, srq_context, pd: pd.as_c(), handle, ..Default::default() });
        Ok(Srq { public, srq, events: Default::default(), xrc, pd })
    })
}

exports! {
    fn ibv_create_srq(pd: Handle<Pd>, init: Option<&ibv_srq_init_attr>) -> *mut ibv_srq {
        let init = init.required()?;
        create(pd.share()?, init.srq_context, init.attr, None)
    }

    fn ibv_modify_srq(srq: Handle<Srq>, attr: Option<&ibv_srq_attr>, mask: u32) -> Status {
        let (attr, given) = (attr.required()?, has(mask));
        ensure_known(mask, IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT, "the mask")?;
        let max_wr = given(IBV_SRQ_MAX_WR).then_some(attr.max_wr);
        Ok(srq.get()?.srq.modify(max_wr, given(IBV_SRQ_LIMIT).then_some(attr.srq_limit))?)
    }

    fn ibv_query_srq(srq: Handle<Srq>, attr: Option<&mut ibv_srq_attr>) -> Status {
        let SrqAttr { max_wr, max_sge, limit } = srq.get()?.srq.query()?;
        *attr.required()? = ibv_srq_attr { max_wr, max_sge, srq_limit: limit };
        Ok(())
    }

    fn ibv_destroy_srq(srq: Handle<Srq>) -> Status {
        srq.destroy()
    }
}

callbacks! {
    pub fn ibv_create_srq_ex(context: Handle<Context>, init: Option<&ibv_srq_init_attr_ex>) -> *mut ibv_srq {
        let (context, init) = (context.get()?, init.required()?);
        let all = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
        ensure_known(init.comp_mask, all, "comp_mask")?;
        let given = has(init.comp_mask);
        let xrc = match if given(IBV_SRQ_INIT_ATTR_TYPE) { init.srq_type } else { IBV_SRQT_BASIC } {
            IBV_SRQT_BASIC => None,
            IBV_SRQT_XRC => {
                ensure(init.comp_mask == all, "an XRC SRQ needs a PD, an XRC domain and a CQ")?;
                Some((Handle::from_c(init.xrcd).share_in(context)?, Handle::from_c(init.cq).share_in(context)?))
            }
            _ => return Err(Error::unsupported("an SRQ is basic or XRC")),
        };
        ensure(given(IBV_SRQ_INIT_ATTR_PD), "an SRQ needs a PD")?;
        create(Handle::from_c(init.pd).share_in(context)?, init.srq_context, init.attr, xrc)
    }

    pub fn ibv_get_srq_num(srq: Handle<Srq>, number: Option<&mut u32>) -> Status {
        *number.required()? = srq.get_for_query()?.srq.number().ok_or_else(|| Error::unsupported("only an XRC SRQ has a number"))?;
        Ok(())
    }
}
