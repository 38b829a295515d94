//! The `ibv_wr_*` calls, which build up a [`Batch`].

use urxe::verbs::{Atomic, Extra, Flush, Lkey, Operation, QpType, Rkey, SendFlags, Sge, Target, WindowType};
use urxe_runtime::os::memory::MakeRoom;

use crate::ah::Ah;
use crate::batch::{Batch, Data, Request};
use crate::boundary::{Error, Required, Result, Status, ensure, packed_array};
use crate::handle::Handle;
use crate::mr::Mw;
use crate::post::{bind, datagram, remote};
use crate::qp::Qp;
use crate::session::Session;
use crate::sys::*;

/// Returns the `send_ops_flags` that a transport supports.
pub fn operations(kind: QpType) -> u64 {
    let ud = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    let windows = IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV | IBV_QP_EX_WITH_SEND_WITH_INV;
    let uc = ud | windows | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
    let atomics =
        IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD | IBV_QP_EX_WITH_ATOMIC_WRITE;
    match kind {
        QpType::Ud => ud,
        QpType::Uc => uc,
        _ => uc | atomics | IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_FLUSH,
    }
}

#[inline]
fn session(qp: &Qp) -> Result<&Session<Batch>> {
    qp.batch.as_ref().ok_or_else(|| Error::invalid("the QP has no send_ops_flags"))
}

#[inline]
fn edit(qp: Handle<Qp>, change: impl FnOnce(&mut Batch) -> Result<()>) -> Result<()> {
    let attempt = |batch: &mut Batch| {
        if let Err(error) = change(batch) {
            batch.error.get_or_insert(error);
        }
    };
    // SAFETY: the program is between `ibv_wr_start` and `ibv_wr_complete`.
    unsafe { session(qp.get()?)?.with(attempt) };
    Ok(())
}

#[inline]
fn add(qp: Handle<Qp>, operation: impl FnOnce() -> Result<Operation>) -> Result<()> {
    let public = &qp.get()?.public;
    let (wr_id, flags) = (member!(public, wr_id), SendFlags::from_bits_truncate(member!(public, wr_flags)));
    edit(qp, |batch| {
        let (target, data) = (Target::Peer, Data::Sges(0..0));
        batch.requests.make_room(1)?;
        batch.requests.push(Request { wr_id, operation: operation()?, flags, target, data });
        Ok(())
    })
}

fn finish(qp: &Qp, work: impl FnOnce(&mut Batch) -> Result<()>) -> Result<()> {
    let session = session(qp)?;
    // SAFETY: the program has called `ibv_wr_start`, and this is the matching end.
    unsafe {
        let outcome = session.with(work);
        session.with(Batch::clear);
        session.end();
        outcome
    }
}

fn flush(length: usize, placement: u8, level: u8) -> Result<Flush> {
    let known = placement & !(IBV_FLUSH_GLOBAL | IBV_FLUSH_PERSISTENT) == 0 && level <= IBV_FLUSH_MR;
    ensure(known, "a flush has an unknown type or level")?;
    Ok(Flush {
        length: length.try_into().map_err(|_| Error::invalid("a flush is longer than 4 GiB"))?,
        global: placement & IBV_FLUSH_GLOBAL != 0,
        persistent: placement & IBV_FLUSH_PERSISTENT != 0,
        whole_region: level == IBV_FLUSH_MR,
    })
}

/// Defines the functions of `ibv_qp_ex`, and [`extend`], which fills them in.
macro_rules! functions {
    ($(fn $name:ident($qp:ident $(, $arg:ident: $type:ty)*) $body:block)*) => {
        callbacks! {$(fn $name($qp: Handle<Qp> $(, $arg: $type)*) -> () $body)*}

        pub fn extend(qp_base: ibv_qp) -> ibv_qp_ex {
            let wr_complete = with_caller!(wr_complete, [qp: Handle<Qp>; _ _] -> Status);
            ibv_qp_ex { qp_base, wr_complete, $($name: $name as Op,)* ..Default::default() }
        }
    };
}

callbacks! {
    fn wr_complete(qp: Handle<Qp>) -> Status {
        let qp = qp.get()?;
        finish(qp, |batch| batch.post(&qp.qp))
    }
}

functions! {
    fn wr_start(qp) {
        session(qp.get()?).map(Session::begin)
    }

    fn wr_abort(qp) {
        finish(qp.get()?, |_| Ok(()))
    }

    fn wr_send(qp) {
        add(qp, || Ok(Operation::Send(Extra::None)))
    }

    fn wr_send_imm(qp, data: u32) {
        add(qp, || Ok(Operation::Send(Extra::Immediate(u32::from_be(data)))))
    }

    fn wr_send_inv(qp, rkey: u32) {
        add(qp, || Ok(Operation::Send(Extra::Invalidate(Rkey(rkey)))))
    }

    fn wr_send_tso(qp, _header: *const u8, _length: u16, _mss: u16) {
        add(qp, || Err(Error::unsupported("there is no TCP segmentation")))
    }

    fn wr_rdma_write(qp, rkey: u32, addr: u64) {
        add(qp, || Ok(Operation::Write(remote(rkey, addr), None)))
    }

    fn wr_rdma_write_imm(qp, rkey: u32, addr: u64, data: u32) {
        add(qp, || Ok(Operation::Write(remote(rkey, addr), Some(u32::from_be(data)))))
    }

    fn wr_rdma_read(qp, rkey: u32, addr: u64) {
        add(qp, || Ok(Operation::Read(remote(rkey, addr))))
    }

    fn wr_atomic_cmp_swp(qp, rkey: u32, addr: u64, compare: u64, swap: u64) {
        add(qp, || Ok(Operation::Atomic(remote(rkey, addr), Atomic::CompareSwap { compare, swap })))
    }

    fn wr_atomic_fetch_add(qp, rkey: u32, addr: u64, addend: u64) {
        add(qp, || Ok(Operation::Atomic(remote(rkey, addr), Atomic::FetchAdd(addend))))
    }

    fn wr_atomic_write(qp, rkey: u32, addr: u64, value: Option<&[u8; 8]>) {
        add(qp, || Ok(Operation::AtomicWrite(remote(rkey, addr), *value.required()?)))
    }

    fn wr_flush(qp, rkey: u32, addr: u64, length: usize, placement: u8, level: u8) {
        add(qp, || Ok(Operation::Flush(remote(rkey, addr), flush(length, placement, level)?)))
    }

    fn wr_bind_mw(qp, mw: Handle<Mw>, rkey: u32, info: Option<&ibv_mw_bind_info>) {
        add(qp, || bind(mw.get()?, WindowType::Two, rkey, info.required()?))
    }

    fn wr_local_inv(qp, rkey: u32) {
        add(qp, || Ok(Operation::LocalInvalidate(Rkey(rkey))))
    }

    fn wr_set_ud_addr(qp, ah: Handle<Ah>, qpn: u32, qkey: u32) {
        edit(qp, |batch| datagram(ah, qpn, qkey).and_then(|target| batch.last().map(|last| last.target = target)))
    }

    fn wr_set_xrc_srqn(qp, number: u32) {
        edit(qp, |batch| batch.last().map(|last| last.target = Target::Srq(number)))
    }

    fn wr_set_sge(qp, lkey: u32, addr: u64, length: u32) {
        edit(qp, |batch| batch.set_sges(&[Sge { addr, length, lkey: Lkey(lkey) }]))
    }

    fn wr_set_sge_list(qp, count: usize, sges: *const Sge) {
        // SAFETY: the program has `count` entries there.
        edit(qp, |batch| batch.set_sges(&unsafe { packed_array(sges, count) }?))
    }

    fn wr_set_inline_data(qp, addr: *const u8, length: usize) {
        // SAFETY: the program has that many bytes there.
        edit(qp, |batch| unsafe { batch.set_inline(&[ibv_data_buf { addr, length }]) })
    }

    fn wr_set_inline_data_list(qp, count: usize, pieces: *const ibv_data_buf) {
        // SAFETY: the program has `count` entries there, and the bytes that they point at.
        edit(qp, |batch| unsafe { batch.set_inline(&packed_array(pieces, count)?) })
    }
}
