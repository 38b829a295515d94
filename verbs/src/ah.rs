//! Address vectors and address handles.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use urxe::verbs::{AddressHandle, AddressVector};

use crate::boundary::{Error, MinusOne, Required, Result, Status, ensure};
use crate::context::Context;
use crate::device::is_infiniband;
use crate::domains::Pd;
use crate::handle::{self, Handle, Object, Owner, Public};
use crate::query::{PORT, ensure_port};
use crate::sys::*;

/// The first multicast LID, which serves for all groups: the GID alone tells them apart.
const MULTICAST_LID: u16 = 0xc000;

#[repr(C)]
pub struct Ah {
    public: Public<ibv_ah>,
    pub ah: AddressHandle,
    pd: Arc<Pd>,
}

impl Object for Ah {
    fn owner(&self) -> &Owner {
        &self.pd.context
    }
}

impl TryFrom<&ibv_ah_attr> for AddressVector {
    type Error = Error;

    fn try_from(attr: &ibv_ah_attr) -> Result<Self> {
        if attr.is_global == 0 && !is_infiniband() {
            static HAS_WARNED: AtomicBool = AtomicBool::new(false);
            if !HAS_WARNED.swap(true, Relaxed) {
                tracing::warn!(
                    "the program connects by LID alone, which RoCE does not have: give it a GID index, as with -g 1, \
                     or use --link-layer infiniband at both ends"
                );
            }
            return Err(Error::invalid("RoCE addresses by GID, so ah_attr needs is_global and a GRH"));
        }
        ensure_port(attr.port_num)?;
        if attr.is_global == 0 {
            let mut address = Self::to_lid(attr.dlid);
            address.service_level = attr.sl;
            return Ok(address);
        }
        let ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class } = attr.grh;
        let mut address = Self::new(dgid.into(), sgid_index);
        (address.flow_label, address.hop_limit) = (flow_label, hop_limit);
        address.lid = attr.dlid;
        (address.traffic_class, address.service_level) = (traffic_class, attr.sl);
        Ok(address)
    }
}

impl From<AddressVector> for ibv_ah_attr {
    fn from(address: AddressVector) -> Self {
        let AddressVector { destination, gid_index, traffic_class, hop_limit, flow_label, .. } = address;
        let dlid = match address.lid {
            _ if !is_infiniband() => 0,
            0 if destination.is_multicast() => MULTICAST_LID,
            lid => lid,
        };
        if address.is_by_lid {
            return Self { dlid, sl: address.service_level, port_num: PORT, ..Default::default() };
        }
        Self {
            dlid,
            grh: ibv_global_route {
                dgid: destination.into(),
                flow_label,
                sgid_index: gid_index,
                hop_limit,
                traffic_class,
            },
            sl: address.service_level,
            is_global: (!destination.is_unspecified()).into(),
            port_num: PORT,
            ..Default::default()
        }
    }
}

type Grh = [u8; 40];

fn reply_address(
    context: &Context,
    port: u8,
    wc: Option<&ibv_wc>,
    grh: Option<&Grh>,
) -> Result<AddressVector> {
    ensure_port(port)?;
    let wc = wc.required()?;
    if is_infiniband() && wc.wc_flags & IBV_WC_GRH == 0 {
        return Ok(AddressVector::to_lid(wc.slid));
    }
    ensure(wc.wc_flags & IBV_WC_GRH != 0, "the completion is not that of a datagram")?;
    let mut address = context.context.reply_address(grh.required()?)?;
    address.lid = wc.slid;
    Ok(address)
}

fn create(pd: Arc<Pd>, address: &AddressVector) -> Result<*mut ibv_ah> {
    let public = Public::new(ibv_ah { context: pd.context.as_c(), pd: pd.as_c(), handle: handle::number() });
    Ok(handle::publish(Ah { public, ah: pd.pd.create_address_handle(address)?, pd }))
}

exports! {
    fn ibv_create_ah(pd: Handle<Pd>, attr: Option<&ibv_ah_attr>) -> *mut ibv_ah {
        create(pd.share()?, &attr.required()?.try_into()?)
    }

    fn ibv_create_ah_from_wc(pd: Handle<Pd>, wc: Option<&ibv_wc>, grh: Option<&Grh>, port: u8) -> *mut ibv_ah {
        create(pd.share()?, &reply_address(&pd.get()?.context, port, wc, grh)?)
    }

    fn ibv_init_ah_from_wc(
        context: Handle<Context>,
        port: u8,
        wc: Option<&ibv_wc>,
        grh: Option<&Grh>,
        attr: Option<&mut ibv_ah_attr>,
    ) -> MinusOne {
        *attr.required()? = reply_address(context.get_for_query()?, port, wc, grh)?.into();
        Ok(())
    }

    fn ibv_destroy_ah(ah: Handle<Ah>) -> Status {
        ah.destroy()
    }
}
