//! Making request packets from a work request.

use std::ops::Range;

use super::{Cx, QpContext, QpType};
use crate::memory::{KeyCache, Violation};
use crate::queue::{SendQueue, SendWqe};
use crate::strict::Misuse;
use crate::wire::{Body, Header, Position, Reth, Service};
use crate::{Extra, Operation, Payload, Psn, RemoteAddress, Route, SendFlags, Target};

/// A Q_Key with this bit stands for the sending QP's own.
const CONTROLLED_QKEY: u32 = 1 << 31;

/// The packet's AckReq bit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ask {
    Nothing,
    Ack,
}

/// Sends the first of the packets `psns` of a SEND or an RDMA WRITE, together with any following ones that
/// have the same headers. `ask` applies only to the last of `psns`. Returns the PSN after the last one sent.
#[inline]
pub(super) fn send_data(
    wqe: &SendWqe,
    psns: Range<u64>,
    ask: Ask,
    qp: &QpContext,
    sq: &SendQueue,
    cx: &mut Cx<'_>,
) -> Result<u64, Violation> {
    let (psn, mtu) = (psns.start, qp.attr.path_mtu.bytes());
    if qp.kind == QpType::Ud && wqe.length > mtu {
        // InfiniBand requires neither a packet nor an error completion for an oversized datagram.
        Misuse::OversizedDatagram.report_or_warn(
            qp.is_strict,
            format_args!("QP {} drops a datagram of {} bytes: the MTU is {mtu}", qp.qpn, wqe.length),
        );
        return Ok(psn + 1);
    }
    let offset = (psn - wqe.psns.start) as u32 * mtu;
    let len = mtu.min(wqe.length - offset);
    let position = Position::new(psn == wqe.psns.start, psn + 1 == wqe.psns.end);
    let (route, mut header) = data_header(wqe, psn, position, qp);
    if let Body::Write(position, reth, _) = &mut header.body
        && let Operation::Write(RemoteAddress { addr, rkey }, _) = wqe.operation
        && wqe.is_split
    {
        let remote = RemoteAddress { addr: addr + u64::from(offset), rkey };
        (*position, *reth) = (Position::Only, Some(Reth { remote, length: len }));
    }
    header.ack_request = ask == Ask::Ack && psn + 1 == psns.end;
    let alike = if wqe.is_split || position == Position::Middle { (psns.end - 1 - psn) as u32 } else { 1 };
    let sent = cx.out.send(cx.wire, qp.qpn, route, &header, (len, alike), |at, room| {
        gather(sq.data(wqe), offset + at, room, qp, cx.keys)
    });
    sent.map(|count| psn + u64::from(count))
}

/// Sends as many requests of one series as fit into a GSO send, and returns their number. If any has a wrong
/// key, none is sent.
#[inline]
pub(super) fn send_series(numbers: Range<u64>, qp: &QpContext, sq: &SendQueue, cx: &mut Cx<'_>) -> u64 {
    let Some(wqe) = sq.get(numbers.start) else { return 0 };
    let (route, first) = data_header(wqe, wqe.psns.start, Position::Only, qp);
    let (run, is_reliable) = ((wqe.length, (numbers.end - numbers.start) as u32), qp.kind.is_reliable());
    let sent = cx.out.send_messages(cx.wire, qp.qpn, route, &first, run, |index, room| {
        let wqe = sq.get(numbers.start + u64::from(index)).ok_or(())?;
        gather(sq.data(wqe), 0, room, qp, cx.keys).map_err(drop)?;
        let (_, header) = data_header(wqe, wqe.psns.start, Position::Only, qp);
        Ok::<_, ()>(Header { ack_request: is_reliable && wqe.needs_own_ack(), ..header })
    });
    sent.map_or(0, u64::from)
}

#[inline(always)]
fn data_header<'a>(wqe: &'a SendWqe, psn: u64, position: Position, qp: &'a QpContext) -> (&'a Route, Header) {
    let body = match wqe.operation {
        Operation::Write(remote, immediate) => {
            let reth = position.starts().then_some(Reth { remote, length: wqe.length });
            Body::Write(position, reth, immediate.filter(|_| position.ends()))
        }
        Operation::Send(extra) if position.ends() => Body::Send(position, extra),
        _ => Body::Send(position, Extra::None),
    };
    let (route, header) = address(wqe, psn, body, qp);
    let solicited =
        position.ends() && wqe.flags.contains(SendFlags::SOLICITED) && wqe.operation.takes_receive();
    (route, Header { solicited, ..header })
}

#[inline(always)]
fn gather(
    payload: Payload<'_>,
    offset: u32,
    room: &mut [u8],
    qp: &QpContext,
    keys: &mut KeyCache,
) -> Result<(), Violation> {
    match payload {
        Payload::Sges(sges) => return keys.gather(qp.accessor(), sges, offset, room),
        Payload::Inline(bytes) => room.copy_from_slice(&bytes[offset as usize..][..room.len()]),
    }
    Ok(())
}

/// Sends the one packet that asks for the responses `psns`.
pub(super) fn send_for_responses(wqe: &SendWqe, psns: Range<u64>, qp: &QpContext, cx: &mut Cx<'_>) {
    let (body, payload) = match &wqe.operation {
        &Operation::Read(RemoteAddress { addr, rkey }) => {
            let byte = |psn: u64| {
                ((psn - wqe.psns.start) * u64::from(qp.attr.path_mtu.bytes())).min(wqe.length.into())
            };
            let remote = RemoteAddress { addr: addr.wrapping_add(byte(psns.start)), rkey };
            (Body::ReadRequest(Reth { remote, length: (byte(psns.end) - byte(psns.start)) as u32 }), &[][..])
        }
        &Operation::Atomic(remote, atomic) => (Body::Atomic(remote, atomic), &[][..]),
        &Operation::Flush(remote, flush) => (Body::Flush(remote, flush), &[][..]),
        Operation::AtomicWrite(remote, bytes) => {
            (Body::AtomicWrite(Reth { remote: *remote, length: 8 }), &bytes[..])
        }
        _ => return,
    };
    let (route, header) = address(wqe, psns.start, body, qp);
    cx.out.send_bytes(cx.wire, qp.qpn, route, &Header { ack_request: true, ..header }, payload);
}

#[inline(always)]
fn address<'a>(wqe: &'a SendWqe, psn: u64, body: Body, qp: &'a QpContext) -> (&'a Route, Header) {
    let (route, dest_qp, service) = match &wqe.target {
        Target::Datagram(to) => {
            let qkey = if to.qkey & CONTROLLED_QKEY == 0 { to.qkey } else { qp.attr.qkey };
            (&to.route, to.qpn, Service::Ud { qkey, source_qp: qp.qpn })
        }
        &Target::Srq(srq) => (&qp.route, qp.attr.dest_qpn, Service::Xrc { srq }),
        Target::Peer if qp.kind == QpType::Uc => (&qp.route, qp.attr.dest_qpn, Service::Uc),
        Target::Peer => (&qp.route, qp.attr.dest_qpn, Service::Rc),
    };
    (route, Header::new(service, dest_qp, Psn::new(psn as u32), body))
}
