//! The answers to `rdma resource`, from the processes that have the device open.

use std::collections::HashMap;
use std::ffi::c_int;
use std::net::SocketAddr;
use std::slice;

use socket2::SockAddr;
use urxe_runtime::observe::stat::{self, IdSnapshot, QpSnapshot, Resources, Snapshot};

use super::message::Attribute::{self, *};
use super::message::{Attributes, Request, command};
use crate::port::is_of;
use urxe_verbs::device::Device;
use urxe_verbs::query::PORT;

/// Few enough for a message to fit the one-page buffer that readers use.
const ENTRIES_IN_A_MESSAGE: usize = 8;
/// How many of an SRQ's QPs `rdma` has room to print.
const QPS_OF_AN_SRQ: usize = 24;

/// The QP types, with the kernel's numbers for them.
const QP_TYPES: [(&str, u8); 5] = [("RC", 2), ("UC", 3), ("UD", 4), ("XRC_SEND", 9), ("XRC_RECV", 10)];
const QP_STATES: [&str; 7] = ["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"];
const ID_CONNECT: u8 = 5;
const ID_LISTEN: u8 = 8;

type Entries = fn(&Snapshot, &Resources) -> Vec<Attributes>;

/// The kinds of resource, in the order of the kernel's summary.
const KINDS: [(&str, u16, Attribute, Entries); 7] = [
    ("pd", command::RES_PD_GET, PdTable, pds),
    ("cq", command::RES_CQ_GET, CqTable, cqs),
    ("qp", command::RES_QP_GET, QpTable, |snapshot, _| snapshot.qps.iter().map(qp).collect()),
    ("cm_id", command::RES_CM_ID_GET, IdTable, |_, resources| (0..).zip(&resources.ids).map(id).collect()),
    ("mr", command::RES_MR_GET, MrTable, regions),
    ("ctx", command::RES_CTX_GET, ContextTable, contexts),
    ("srq", command::RES_SRQ_GET, SrqTable, srqs),
];

/// A request for one object by its number is refused, upon which `rdma` filters the whole list itself.
pub fn answer(request: &Request<'_>, named: Attributes, listed: &Device) -> Result<Vec<Attributes>, c_int> {
    let kind = KINDS.into_iter().find(|kind| kind.1 == request.command && request.is_dump());
    if kind.is_none() && request.command != command::RES_GET {
        return Err(libc::EOPNOTSUPP);
    }
    let mut reports =
        stat::reports_with_resources().map_err(|error| error.raw_os_error().unwrap_or(libc::EIO))?;
    reports.retain(|report| is_of(report, listed));
    let list = |entries: Entries| -> Vec<_> {
        let of_process = |report: &stat::Report| {
            let details = report.details.as_ref()?;
            let (entries, pid) = (entries(&details.snapshot, details.resources.as_ref()?), report.pid);
            Some(entries.into_iter().map(move |entry| entry.u32(Pid, pid)))
        };
        reports.iter().filter_map(of_process).flatten().collect()
    };
    let Some((_, _, table, entries)) = kind else {
        let count = |(name, _, _, entries)| {
            new().text(SummaryName, name).u64(SummaryCount, list(entries).len() as u64)
        };
        return Ok(vec![named.table(SummaryTable, KINDS.map(count))]);
    };
    Ok(list(entries)
        .chunks(ENTRIES_IN_A_MESSAGE)
        .map(|some| named.clone().table(table, some.to_vec()))
        .collect())
}

fn new() -> Attributes {
    Attributes::default()
}

fn pds(snapshot: &Snapshot, resources: &Resources) -> Vec<Attributes> {
    let of_queues = snapshot.qps.iter().map(|qp| qp.pd).chain(snapshot.srqs.iter().map(|srq| srq.pd));
    let mut users = HashMap::<_, u64>::new();
    of_queues
        .chain(resources.regions.iter().map(|&(pd, _)| pd))
        .for_each(|pd| *users.entry(pd).or_default() += 1);
    resources
        .pds
        .iter()
        .map(|pd| new().u32(PdNumber, *pd as u32).u64(Users, users.get(pd).copied().unwrap_or(0)))
        .collect()
}

fn cqs(snapshot: &Snapshot, _: &Resources) -> Vec<Attributes> {
    let entry = |cq: &stat::CqSnapshot| {
        new().u32(CqNumber, cq.id as u32).u32(CqEntries, cq.slots.capacity).u64(Users, cq.users.unwrap_or(0))
    };
    snapshot.cqs.iter().map(entry).collect()
}

fn qp(qp: &QpSnapshot) -> Attributes {
    let kind = QP_TYPES.iter().find(|(name, _)| *name == qp.kind).map_or(u8::MAX, |&(_, number)| number);
    let state = QP_STATES.iter().position(|&name| name == qp.state).map_or(u8::MAX, |number| number as u8);
    let entry = new().u32(PortIndex, PORT.into()).u32(LocalQpn, qp.qpn).u8(Type, kind).u8(State, state);
    let entry = entry.u32(SqPsn, qp.sq_psn).u32(PdNumber, qp.pd as u32);
    qp.peer.iter().fold(entry, |entry, peer| entry.u32(RemoteQpn, peer.qpn).u32(RqPsn, qp.rq_psn))
}

fn id((number, id): (u32, &IdSnapshot)) -> Attributes {
    let entry = new().u32(PortIndex, PORT.into()).u32(IdNumber, number).u32(PortSpace, id.port_space);
    let entry = entry.u8(State, if id.remote.is_some() { ID_CONNECT } else { ID_LISTEN });
    let entry = entry.bytes(SourceAddress, &storage(id.local));
    id.remote.iter().fold(entry, |entry, &remote| entry.bytes(DestinationAddress, &storage(remote)))
}

/// Returns the bytes of `address` as a `struct sockaddr_storage`.
fn storage(address: SocketAddr) -> Vec<u8> {
    let address = SockAddr::from(address);
    // SAFETY: the address has that many bytes, all of them set.
    let mut bytes =
        unsafe { slice::from_raw_parts(address.as_ptr().cast::<u8>(), address.len() as usize) }.to_vec();
    bytes.resize(size_of::<libc::sockaddr_storage>(), 0);
    bytes
}

/// The keys are left out, as the kernel does for an unprivileged user.
fn regions(_: &Snapshot, resources: &Resources) -> Vec<Attributes> {
    let entry = |(number, &(pd, len)): (u32, &(u64, u64))| {
        new().u32(MrNumber, number).u64(MrLength, len).u32(PdNumber, pd as u32)
    };
    (0..).zip(&resources.regions).map(entry).collect()
}

fn contexts(_: &Snapshot, resources: &Resources) -> Vec<Attributes> {
    (0..resources.contexts as u32).map(|number| new().u32(ContextNumber, number)).collect()
}

fn srqs(snapshot: &Snapshot, _: &Resources) -> Vec<Attributes> {
    let mut qps = HashMap::<_, Vec<_>>::new();
    snapshot.qps.iter().for_each(|qp| qps.entry(qp.srq).or_default().push(qp.qpn));
    let entry = |srq: &stat::SrqSnapshot| {
        let its = qps.get(&Some(srq.id)).into_iter().flatten().take(QPS_OF_AN_SRQ);
        let entry = new()
            .u32(SrqNumber, srq.id as u32)
            .u8(Type, srq.cq.is_some().into())
            .u32(PdNumber, srq.pd as u32);
        let entry = entry.table(QpTable, its.map(|&qpn| new().u32(LocalQpn, qpn)));
        srq.cq.iter().fold(entry, |entry, &cq| entry.u32(CqNumber, cq as u32))
    };
    snapshot.srqs.iter().map(entry).collect()
}
