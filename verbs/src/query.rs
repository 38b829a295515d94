//! Queries of the device's and the port's attributes.

use std::ffi::c_int;
use std::mem::offset_of;
use std::net::{IpAddr, Ipv6Addr};

use urxe::verbs::{Mtu, PortAttr};

use crate::boundary::{Count, Error, MinusOne, Required, Result, Status, ensure, ensure_known, write_sized};
use crate::context::Context;
use crate::device::{c_string, is_infiniband};
use crate::handle::Handle;
use crate::rate::Rate;
use crate::sys::*;

pub const PORT: u8 = 1;
/// There is no subnet manager, but programs take a port whose `sm_lid` is 0 for unconfigured.
pub const SM_LID: u16 = 1;
/// Every index that an address vector's 8 bits can name. Entries without an address read as zero.
const GID_TABLE_LENGTH: u32 = 256;
const DEFAULT_PKEY: u16 = 0xffff;
/// A locally administered OUI, "\x02rx". Programs take 0 and 0xffffff for kernel rxe, and work round its faults.
const VENDOR: u32 = 0x02_7278;
pub const CAPABILITIES: u32 = IBV_DEVICE_CURR_QP_STATE_MOD
    | IBV_DEVICE_PORT_ACTIVE_EVENT
    | IBV_DEVICE_SYS_IMAGE_GUID
    | IBV_DEVICE_RC_RNR_NAK_GEN
    | IBV_DEVICE_SRQ_RESIZE
    | IBV_DEVICE_MEM_WINDOW
    | IBV_DEVICE_MEM_WINDOW_TYPE_2B
    | IBV_DEVICE_MEM_MGT_EXTENSIONS
    | IBV_DEVICE_XRC;

pub const PHYSICAL_DISABLED: u8 = 3;
pub const PHYSICAL_LINK_UP: u8 = 5;

impl From<IpAddr> for ibv_gid {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => Self { raw: address.to_ipv6_mapped().octets() },
            IpAddr::V6(address) => Self { raw: address.octets() },
        }
    }
}

impl From<ibv_gid> for IpAddr {
    fn from(gid: ibv_gid) -> Self {
        match gid.raw {
            // The other form of an IPv4 multicast group, which librdmacm makes.
            [0xff, 0x0e, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, a, b, c, d] => [a, b, c, d].into(),
            raw => Ipv6Addr::from(raw).to_canonical(),
        }
    }
}

pub fn ensure_port(number: impl Into<u32>) -> Result<()> {
    ensure(number.into() == u32::from(PORT), "the device has only port 1")
}

fn port(context: Handle<Context>, number: impl Into<u32>) -> Result<PortAttr> {
    ensure_port(number)?;
    Ok(context.get_for_query()?.context.port()?)
}

fn device_attr(context: &Context) -> ibv_device_attr {
    let (limits, guid) = (context.context.limits(), context.context.device().guid().to_be());
    ibv_device_attr {
        fw_ver: c_string(env!("CARGO_PKG_VERSION")),
        node_guid: guid,
        sys_image_guid: guid,
        max_mr_size: u64::MAX,
        page_size_cap: !0xfff,
        vendor_id: VENDOR,
        max_qp: limits.qps,
        max_qp_wr: limits.work_requests,
        device_cap_flags: CAPABILITIES,
        max_sge: limits.sges,
        max_sge_rd: limits.sges,
        max_cq: limits.cqs,
        max_cqe: limits.cq_entries,
        max_mr: limits.regions,
        max_pd: limits.pds,
        max_qp_rd_atom: limits.rd_atomic.into(),
        max_res_rd_atom: limits.qps * u32::from(limits.rd_atomic),
        max_qp_init_rd_atom: limits.rd_atomic.into(),
        atomic_cap: IBV_ATOMIC_HCA,
        max_mw: limits.regions,
        max_mcast_grp: limits.multicast_groups,
        max_mcast_qp_attach: limits.multicast_qps,
        max_total_mcast_qp_attach: limits.multicast_groups * limits.multicast_qps,
        max_ah: limits.address_handles,
        max_srq: limits.srqs,
        max_srq_wr: limits.work_requests,
        max_srq_sge: limits.sges,
        max_pkeys: 1,
        local_ca_ack_delay: 15,
        phys_port_cnt: 1,
        ..Default::default()
    }
}

fn device_attr_ex(context: &Context) -> ibv_device_attr_ex {
    let ud = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
    let uc = ud | IBV_ODP_SUPPORT_WRITE;
    let rc = uc
        | IBV_ODP_SUPPORT_READ
        | IBV_ODP_SUPPORT_ATOMIC
        | IBV_ODP_SUPPORT_FLUSH
        | IBV_ODP_SUPPORT_ATOMIC_WRITE;
    ibv_device_attr_ex {
        orig_attr: device_attr(context),
        odp_caps: ibv_odp_caps {
            general_caps: (IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT).into(),
            rc,
            uc,
            ud,
        },
        xrc_odp_caps: rc,
        completion_timestamp_mask: u64::MAX,
        // In kHz: it counts nanoseconds.
        hca_core_clock: 1_000_000,
        device_cap_flags_ex: CAPABILITIES.into(),
        max_cq_count: u16::MAX,
        max_cq_period: u16::MAX,
        max_dm_size: context.context.limits().device_memory,
        phys_port_cnt_ex: 1,
        ..Default::default()
    }
}

fn port_attr(context: Handle<Context>, number: u8) -> Result<ibv_port_attr> {
    let port = port(context, number)?;
    let rate = Rate::of(&port.netdev);
    let roce = ibv_port_attr {
        state: if port.active { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN },
        phys_state: if port.active { PHYSICAL_LINK_UP } else { PHYSICAL_DISABLED },
        max_mtu: Mtu::Mtu4096 as u32,
        active_mtu: port.active_mtu as u32,
        gid_tbl_len: GID_TABLE_LENGTH,
        port_cap_flags: IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
        max_msg_sz: context.get_for_query()?.context.limits().message,
        pkey_tbl_len: 1,
        max_vl_num: 1,
        active_width: rate.width,
        active_speed: rate.speed,
        link_layer: IBV_LINK_LAYER_ETHERNET,
        flags: IBV_QPF_GRH_REQUIRED,
        ..Default::default()
    };
    if !is_infiniband() {
        return Ok(roce);
    }
    Ok(ibv_port_attr {
        lid: port.lid,
        sm_lid: SM_LID,
        port_cap_flags: IBV_PORT_CM_SUP,
        link_layer: IBV_LINK_LAYER_INFINIBAND,
        flags: 0,
        ..roce
    })
}

fn gid_entries(port: &PortAttr) -> impl Iterator<Item = ibv_gid_entry> {
    (0..GID_TABLE_LENGTH).zip(&port.gids).filter(|(_, address)| !address.is_unspecified()).map(
        |(gid_index, &address)| ibv_gid_entry {
            gid: address.into(),
            gid_index,
            port_num: PORT.into(),
            gid_type: if is_infiniband() { IBV_GID_TYPE_IB } else { IBV_GID_TYPE_ROCE_V2 },
            ndev_ifindex: if is_infiniband() { 0 } else { port.ifindex },
        },
    )
}

fn gid_entry(context: Handle<Context>, number: u32, index: u32) -> Result<Option<ibv_gid_entry>> {
    ensure(index < GID_TABLE_LENGTH, "the GID index is past the table")?;
    Ok(gid_entries(&port(context, number)?).find(|entry| entry.gid_index == index))
}

exports! {
    fn ibv_query_device(context: Handle<Context>, attr: Option<&mut ibv_device_attr>) -> Status {
        *attr.required()? = device_attr(context.get_for_query()?);
        Ok(())
    }

    /// Callers of this symbol may have been built with the older, shorter struct.
    fn ibv_query_port(context: Handle<Context>, number: u8, attr: *mut ibv_port_attr) -> Status {
        // SAFETY: every version of the struct has these members.
        unsafe { write_sized(&port_attr(context, number)?, attr, offset_of!(ibv_port_attr, port_cap_flags2)) }
    }

    fn ibv_query_port_speed(context: Handle<Context>, number: u32, speed: Option<&mut u64>) -> Status {
        let port = port(context, number)?;
        // The unit is 100 Mb/s.
        *speed.required()? = if port.active { Rate::of(&port.netdev).megabits.div_ceil(100).into() } else { 0 };
        Ok(())
    }

    fn ibv_query_gid(context: Handle<Context>, number: u8, index: u32, gid: Option<&mut [u8; 16]>) -> MinusOne {
        *gid.required()? = gid_entry(context, number.into(), index)?.unwrap_or_default().gid.raw;
        Ok(())
    }

    /// Private to rdma-core, whose own programs call it. The result is `enum ibv_gid_type_sysfs`, where
    /// RoCEv2 is 1.
    fn ibv_query_gid_type(context: Handle<Context>, number: u8, index: u32, kind: Option<&mut u32>) -> MinusOne {
        *kind.required()? = gid_entry(context, number.into(), index)?.is_some_and(|_| !is_infiniband()).into();
        Ok(())
    }

    fn _ibv_query_gid_ex(
        context: Handle<Context>,
        number: u32,
        index: u32,
        entry: *mut ibv_gid_entry,
        flags: u32,
        size: usize,
    ) -> Status {
        ensure(flags == 0, "there are no flags")?;
        let found = gid_entry(context, number, index)?;
        // Programs scan the table, so an empty entry is normal. The empty reason keeps it out of the log.
        let found = found.ok_or_else(|| Error::new(libc::ENODATA, ""))?;
        // SAFETY: `size` is the size of the program's struct.
        unsafe { write_sized(&found, entry, size) }
    }

    fn _ibv_query_gid_table(
        context: Handle<Context>,
        entries: *mut ibv_gid_entry,
        room: usize,
        flags: u32,
        size: usize,
    ) -> Count<isize> {
        ensure(flags == 0, "there are no flags")?;
        let port = port(context, PORT)?;
        let count = gid_entries(&port).count();
        ensure(count <= room, "the array is too short for the GID table")?;
        for (at, entry) in gid_entries(&port).enumerate() {
            // SAFETY: the program has `room` structs of `size` bytes.
            unsafe { write_sized(&entry, entries.wrapping_byte_add(at * size), size) }?;
        }
        Ok(count as isize)
    }

    fn ibv_query_pkey(_context: Handle<Context>, number: u8, index: c_int, pkey: Option<&mut u16>) -> MinusOne {
        ensure_port(number)?;
        ensure(index == 0, "the P_Key table has one entry")?;
        *pkey.required()? = DEFAULT_PKEY;
        Ok(())
    }

    fn ibv_get_pkey_index(_context: Handle<Context>, number: u8, pkey: u16) -> c_int {
        ensure_port(number)?;
        if pkey == DEFAULT_PKEY { Ok(0) } else { Err(Error::new(libc::ENOENT, "the only P_Key is 0xffff")) }
    }
}

callbacks! {
    pub fn ibv_query_port_sized(context: Handle<Context>, number: u8, attr: *mut ibv_port_attr, size: usize) -> Status {
        // SAFETY: `size` is the size of the program's struct.
        unsafe { write_sized(&port_attr(context, number)?, attr, size) }
    }

    pub fn ibv_query_device_ex(
        context: Handle<Context>,
        _input: *const u32,
        attr: *mut ibv_device_attr_ex,
        size: usize,
    ) -> Status {
        // SAFETY: `size` is the size of the program's struct.
        unsafe { write_sized(&device_attr_ex(context.get_for_query()?), attr, size) }
    }

    pub fn ibv_query_rt_values_ex(context: Handle<Context>, values: Option<&mut ibv_values_ex>) -> Status {
        let values = values.required()?;
        ensure_known(values.comp_mask, IBV_VALUES_MASK_RAW_CLOCK, "comp_mask")?;
        // Cards put their whole count in `tv_nsec`, and programs compare that with completion timestamps.
        values.raw_clock.tv_sec = 0;
        values.raw_clock.tv_nsec = context.get_for_query()?.context.clock() as _;
        Ok(())
    }
}
