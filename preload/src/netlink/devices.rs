//! The answers to `rdma dev`, `link`, `statistic` and `system`. Nothing can be changed that way.

use std::ffi::c_int;

use super::message::Attribute::*;
use super::message::{Attributes, Request, command};
use super::resources;
use crate::port::{Counts, Port};
use urxe_verbs::device::{self, Device, is_infiniband};
use urxe_verbs::query::{CAPABILITIES, PHYSICAL_DISABLED, PHYSICAL_LINK_UP, PORT, SM_LID};
use urxe_verbs::sys::*;

/// Returns the attributes of each message of the answer, or an error number.
pub fn answer(request: &Request<'_>) -> Result<Vec<Attributes>, c_int> {
    if request.command == command::SYS_GET {
        // Each network namespace has devices of its own.
        return Ok(vec![Attributes::default().u8(NetnsMode, 0).u8(CopyOnFork, 1)]);
    }
    let is_meant =
        |&(index, _): &(usize, _)| request.u32(DevIndex).is_none_or(|wanted| wanted as usize == index);
    let devices: Vec<_> = device::present().map_err(|error| error.errno)?.filter(is_meant).collect();
    if !request.is_dump() && devices.is_empty()
        || request.u32(PortIndex).is_some_and(|port| port > PORT.into())
    {
        return Err(libc::EINVAL);
    }
    let mut parts = Vec::new();
    for (index, listed) in devices {
        let named = Attributes::default().u32(DevIndex, index as u32).text(DevName, listed.device.name());
        match request.command {
            command::GET => parts.push(node(named, listed)),
            command::PORT_GET => parts.push(port(named, &Port::of(listed))),
            command::STAT_GET if request.u32(StatResource).is_none() => parts.push(counters(named, listed)),
            // No QP or region has counters of its own.
            command::STAT_GET if request.is_dump() => {}
            _ => parts.extend(resources::answer(request, named, listed)?),
        }
    }
    Ok(parts)
}

fn node(named: Attributes, Device { device, .. }: &Device) -> Attributes {
    named
        .u32(PortIndex, PORT.into())
        .u64(CapFlags, CAPABILITIES.into())
        .text(FwVersion, env!("CARGO_PKG_VERSION"))
        .u64(NodeGuid, device.guid())
        .u64(SysImageGuid, device.guid())
        .u8(NodeType, IBV_NODE_CA as u8)
        .text(Protocol, if is_infiniband() { "ib" } else { "roce" })
}

fn port(named: Attributes, port: &Port) -> Attributes {
    let (state, physical) =
        if port.active { (IBV_PORT_ACTIVE, PHYSICAL_LINK_UP) } else { (IBV_PORT_DOWN, PHYSICAL_DISABLED) };
    let attributes = named.u32(PortIndex, PORT.into()).u8(PortState, state as u8).u8(PortPhysState, physical);
    let attributes = attributes.u32(NetdevIndex, port.ifindex).text(NetdevName, &port.netdev);
    match is_infiniband() {
        true => attributes
            .u64(CapFlags, IBV_PORT_CM_SUP.into())
            .u32(Lid, port.lid.into())
            .u32(SmLid, SM_LID.into())
            .u8(Lmc, 0),
        false => attributes,
    }
}

fn counters(named: Attributes, listed: &Device) -> Attributes {
    let entry = |(name, count): (String, u64)| {
        Attributes::default().text(CounterName, &name).u64(CounterValue, count)
    };
    named.u32(PortIndex, PORT.into()).table(CounterTable, Counts::of(listed).by_name.into_iter().map(entry))
}
