//! Posting chains of work requests.

use urxe::verbs::{
    Atomic, Bind, Extra, Lkey, Operation, Payload, QpType, Qpn, RecvWr, RemoteAddress, Rkey, SendFlags,
    SendWr, Sge, Target, WindowType,
};

use crate::ah::Ah;
use crate::batch::MOST_INLINE;
use crate::boundary::{Error, Required, Result, Status, array, ensure, packed_array};
use crate::handle::Handle;
use crate::mr::{self, Mr, Mw};
use crate::qp::Qp;
use crate::srq::Srq;
use crate::sys::*;

/// Calls `post` for each request of a chain. Stops at the first that it refuses, and stores that in `bad`.
#[inline]
fn walk<W>(
    first: *const W,
    next: impl Fn(&W) -> *const W,
    bad: &mut *const W,
    mut post: impl FnMut(&W) -> Result<()>,
) -> Result<()> {
    let mut at = first;
    // SAFETY: each link of the program's chain is null or valid.
    while let Some(wr) = unsafe { at.as_ref() } {
        post(wr).inspect_err(|_| *bad = at)?;
        at = next(wr);
    }
    Ok(())
}

#[inline]
fn post_receives(
    first: *const ibv_recv_wr,
    bad: Option<&mut *const ibv_recv_wr>,
    post: impl Fn(RecvWr<'_>) -> Result<()>,
) -> Result<()> {
    walk(
        first,
        |wr| wr.next,
        bad.unwrap_or(&mut std::ptr::null()),
        |wr| {
            // SAFETY: the request has that many entries.
            post(RecvWr { wr_id: wr.wr_id, sges: &unsafe { packed_array(wr.sg_list, wr.num_sge) }? })
        },
    )
}

pub fn remote(rkey: u32, addr: u64) -> RemoteAddress {
    RemoteAddress { addr, rkey: Rkey(rkey) }
}

pub fn datagram(ah: Handle<Ah>, qpn: u32, qkey: u32) -> Result<Target> {
    Ok(ah.get()?.ah.target(Qpn::new(qpn), qkey))
}

pub fn bind(mw: &Mw, kind: WindowType, rkey: u32, info: &ibv_mw_bind_info) -> Result<Operation> {
    ensure(
        member!(mw.public, mw_type) == kind as u32,
        "ibv_bind_mw is for windows of type 1, a request for type 2",
    )?;
    // Only the low byte of a key is the program's to choose.
    let rkey = Rkey(member!(mw.public, rkey) & !0xff | rkey & 0xff);
    let region = match info.length {
        0 => Lkey::default(),
        _ => Lkey(member!(Handle::<Mr>::from_c(info.mr).get()?.public, lkey)),
    };
    let access = mr::access(info.mw_access_flags)?;
    Ok(Operation::Bind(Bind { rkey, region, addr: info.addr, length: info.length, access }))
}

#[inline]
fn operation(wr: &ibv_send_wr, sges: &[Sge]) -> Result<Operation> {
    // SAFETY: the union's members are integers, and each is used only for the opcodes that set it.
    let (rdma, atomic) = unsafe { (&wr.wr.rdma, &wr.wr.atomic) };
    let place = || remote(rdma.rkey, rdma.remote_addr);
    let change = |change| Operation::Atomic(remote(atomic.rkey, atomic.remote_addr), change);
    Ok(match wr.opcode {
        IBV_WR_RDMA_WRITE => Operation::Write(place(), None),
        IBV_WR_RDMA_WRITE_WITH_IMM => Operation::Write(place(), Some(u32::from_be(wr.imm_data))),
        IBV_WR_SEND => Operation::Send(Extra::None),
        IBV_WR_SEND_WITH_IMM => Operation::Send(Extra::Immediate(u32::from_be(wr.imm_data))),
        IBV_WR_SEND_WITH_INV => Operation::Send(Extra::Invalidate(Rkey(wr.imm_data))),
        IBV_WR_RDMA_READ => Operation::Read(place()),
        IBV_WR_ATOMIC_CMP_AND_SWP => {
            change(Atomic::CompareSwap { compare: atomic.compare_add, swap: atomic.swap })
        }
        IBV_WR_ATOMIC_FETCH_AND_ADD => change(Atomic::FetchAdd(atomic.compare_add)),
        IBV_WR_LOCAL_INV => Operation::LocalInvalidate(Rkey(wr.imm_data)),
        IBV_WR_BIND_MW => {
            let send_wr_bind { mw, rkey, bind_info } = &wr.bind_mw;
            bind(Handle::from_c(*mw).get()?, WindowType::Two, *rkey, bind_info)?
        }
        IBV_WR_ATOMIC_WRITE => {
            let value = gather(sges, &mut [0; 8])?.try_into();
            Operation::AtomicWrite(
                place(),
                value.map_err(|_| Error::invalid("an atomic write is of 8 bytes"))?,
            )
        }
        opcode => return Err(Error::invalid(format!("opcode {opcode} cannot be posted"))),
    })
}

/// Copies the bytes that `sges` point at into `buffer`. Their keys are ignored, as for all inline data.
fn gather<'a>(sges: &'a [Sge], buffer: &'a mut [u8]) -> Result<&'a [u8]> {
    let mut end = 0;
    for sge in sges {
        let room = buffer[end..].get_mut(..sge.length as usize);
        room.ok_or_else(|| Error::invalid("the data is too long to go inline"))?.copy_from_slice(bytes(sge)?);
        end += sge.length as usize;
    }
    Ok(&buffer[..end])
}

fn bytes(sge: &Sge) -> Result<&[u8]> {
    // SAFETY: an inline request's entries are plain pointers, valid during the call.
    unsafe { array(sge.addr as *const u8, sge.length) }
}

#[inline]
fn translate(
    kind: QpType,
    wr: &ibv_send_wr,
    post: impl FnOnce(SendWr<'_>) -> urxe::Result<()>,
) -> Result<()> {
    let has_data = !matches!(wr.opcode, IBV_WR_LOCAL_INV | IBV_WR_BIND_MW);
    // SAFETY: the request has that many entries.
    let sges = &*unsafe { packed_array(wr.sg_list, if has_data { wr.num_sge } else { 0 }) }?;
    let target = match kind {
        QpType::Ud => {
            // SAFETY: a datagram's request sets this member of the union.
            let send_wr_ud { ah, remote_qpn, remote_qkey } = unsafe { wr.wr.ud };
            datagram(Handle::from_c(ah), remote_qpn, remote_qkey)?
        }
        QpType::XrcSend => Target::Srq(wr.remote_srqn),
        _ => Target::Peer,
    };
    let operation = operation(wr, sges)?;
    let mut buffer;
    // The flag means something only for a send or a write.
    let is_inline = wr.send_flags & IBV_SEND_INLINE != 0
        && matches!(operation, Operation::Send(_) | Operation::Write(..));
    let payload = match sges {
        _ if wr.opcode == IBV_WR_ATOMIC_WRITE => Payload::Sges(&[]),
        _ if !is_inline => Payload::Sges(sges),
        [only] => Payload::Inline(bytes(only)?),
        _ => {
            buffer = [0; MOST_INLINE];
            Payload::Inline(gather(sges, &mut buffer)?)
        }
    };
    let flags = SendFlags::from_bits_truncate(wr.send_flags);
    Ok(post(SendWr { wr_id: wr.wr_id, operation, payload, flags, target })?)
}

callbacks! {
    pub fn ibv_post_send(qp: Handle<Qp>, first: *const ibv_send_wr, bad: Option<&mut *const ibv_send_wr>) -> Status {
        let (qp, mut ignored) = (qp.get()?, first);
        let bad = bad.unwrap_or(&mut ignored);
        let mut queue = qp.qp.lock_send_queue().inspect_err(|_| *bad = first)?;
        walk(first, |wr| wr.next, bad, |wr| translate(qp.kind, wr, |wr| queue.post(wr)))
    }

    pub fn ibv_post_recv(qp: Handle<Qp>, first: *const ibv_recv_wr, bad: Option<&mut *const ibv_recv_wr>) -> Status {
        post_receives(first, bad, |wr| Ok(qp.get()?.qp.post_recv(wr)?))
    }

    pub fn ibv_post_srq_recv(srq: Handle<Srq>, first: *const ibv_recv_wr, bad: Option<&mut *const ibv_recv_wr>) -> Status {
        post_receives(first, bad, |wr| Ok(srq.get()?.srq.post(wr)?))
    }

    pub fn ibv_bind_mw(qp: Handle<Qp>, mw: Handle<Mw>, request: Option<&ibv_mw_bind>) -> Status {
        let (qp, mw, request) = (qp.get()?, mw.get()?, request.required()?);
        let Rkey(rkey) = Rkey(member!(mw.public, rkey)).next();
        let mut wr = SendWr::new(request.wr_id, bind(mw, WindowType::One, rkey, &request.bind_info)?, &[]);
        wr.flags = SendFlags::from_bits_truncate(request.send_flags);
        qp.qp.post_send(wr)?;
        member!(mw.public, rkey = rkey);
        Ok(())
    }
}

#[test]
fn the_buffer_holds_any_inline_request() {
    assert!(urxe::verbs::Limits::default().inline_data as usize <= MOST_INLINE);
}
