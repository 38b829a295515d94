//! Executing a request packet that is in sequence. The checks come in InfiniBand's order: opcode
//! sequence, opcode validity, resources, length, key.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{ReceiveSource, Receives};
use crate::memory::{Accessor, Carry, Persist};
use crate::qp::{Cx, Packet, QpContext};
use crate::queue::Finished;
use crate::route::sender_lid;
use crate::wire::{Body, GRH_LEN, Nak, Position, Reth, Service, grh};
use crate::{Access, Completion, CompletionKind, Extra, Flush, Limits, Psn, RemoteAddress, Srq, Status};

/// What is left to do for a request.
pub(super) enum Executed {
    /// A SEND or WRITE packet has landed, and may have filled a receive.
    Placed(Option<Filled>),
    Read(Reth, Accessor),
    /// An atomic, with the word's old value.
    Atomic(u64),
    /// An ATOMIC WRITE or a FLUSH, which is answered like a zero-length READ.
    Empty,
    Persist(Box<Persist>),
}

/// The fields of a receive's completion that describe its message.
pub(super) struct Filled {
    kind: CompletionKind,
    byte_len: u32,
    extra: Extra,
}

/// A fatal violation by a request. `status` is for the receive in use, if there is one.
pub(super) struct Violated {
    pub nak: Nak,
    pub status: Status,
    pub reason: Box<str>,
}

impl Violated {
    pub fn access(reason: impl ToString) -> Self {
        Self { nak: Nak::RemoteAccess, status: Status::LocalAccessError, reason: reason.to_string().into() }
    }
}

pub(super) enum Refusal {
    /// No receive is posted. Nothing has changed.
    NotReady,
    Fatal(Violated),
}

impl Refusal {
    #[cold]
    fn new(nak: Nak, status: Status, reason: impl ToString) -> Self {
        Self::Fatal(Violated { nak, status, reason: reason.to_string().into() })
    }

    fn invalid(reason: impl ToString) -> Self {
        Self::new(Nak::InvalidRequest, Status::RemoteInvalidRequest, reason)
    }

    #[cold]
    pub fn access(reason: impl ToString) -> Self {
        Self::Fatal(Violated::access(reason))
    }
}

macro_rules! require {
    ($condition:expr, $($reason:tt)+) => {
        if !$condition {
            return Err(Refusal::invalid(format_args!($($reason)+)));
        }
    };
}

/// The message that is under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Message {
    None,
    Send { placed: u32 },
    Write { reth: Reth, placed: u32 },
}

pub(super) struct Executor {
    pub receives: Receives,
    message: Message,
    carry: Carry,
    /// How many messages have been executed.
    msn: u32,
    /// The results of the latest atomics, for their duplicates.
    atomics: VecDeque<(Psn, u64)>,
}

impl Executor {
    pub fn new(receives: Receives) -> Self {
        Self { receives, message: Message::None, carry: Carry::default(), msn: 0, atomics: VecDeque::new() }
    }

    pub fn start(&mut self) {
        self.drop_message();
        (self.msn, self.atomics) = (0, VecDeque::new());
    }

    #[inline]
    pub fn msn(&self) -> u32 {
        self.msn
    }

    pub fn is_in_message(&self) -> bool {
        self.message != Message::None
    }

    pub fn drop_message(&mut self) {
        (self.message, self.carry) = (Message::None, Carry::default());
    }

    pub fn saved_atomic(&self, psn: Psn) -> Option<u64> {
        self.atomics.iter().rfind(|(saved, _)| *saved == psn).map(|&(_, original)| original)
    }

    /// Opcode sequence: a Middle or Last packet must continue a message of its own kind, and any other
    /// packet must come between messages. Opcode validity: a reserved opcode is an invalid request.
    #[inline]
    pub fn execute(
        &mut self,
        packet: &Packet<'_>,
        qp: &QpContext,
        cx: &mut Cx<'_>,
    ) -> Result<Executed, Refusal> {
        let body = &packet.header.body;
        let executed = match (body, self.message) {
            (&Body::Send(position, extra), Message::None) if position.starts() => {
                self.send(packet, (position, extra), 0, qp, cx)
            }
            (&Body::Send(position, extra), Message::Send { placed }) if !position.starts() => {
                self.send(packet, (position, extra), placed, qp, cx)
            }
            (&Body::Write(position, Some(reth), immediate), Message::None) => {
                self.write(packet, (position, reth, immediate), 0, qp, cx)
            }
            (&Body::Write(position, None, immediate), Message::Write { reth, placed }) => {
                self.write(packet, (position, reth, immediate), placed, qp, cx)
            }
            (&Body::ReadRequest(reth), Message::None) => self.read(packet, reth, qp, cx),
            (&Body::Atomic(remote, atomic), Message::None) => {
                let original =
                    self.update(packet, remote, Access::REMOTE_ATOMIC, &|old| atomic.apply(old), qp, cx)?;
                self.save_atomic(packet.header.psn, original);
                Ok(Executed::Atomic(original))
            }
            (&Body::AtomicWrite(reth), Message::None) => self.atomic_write(packet, reth, qp, cx),
            (&Body::Flush(remote, flush), Message::None) => self.flush(packet, remote, flush, qp, cx),
            (_, message) => Err(Refusal::invalid(format_args!("{body:?} cannot follow {message:?}"))),
        };
        self.msn = self.msn.wrapping_add((executed.is_ok() && !self.is_in_message()).into());
        executed
    }

    #[inline]
    fn send(
        &mut self,
        packet: &Packet<'_>,
        (position, extra): (Position, Extra),
        mut placed: u32,
        qp: &QpContext,
        cx: &mut Cx<'_>,
    ) -> Result<Executed, Refusal> {
        let is_datagram = matches!(packet.header.service, Service::Ud { .. });
        if !is_datagram {
            check_segment(position, packet.payload, qp)?;
        }
        let (capacity, by) = self.take_receive(packet, qp)?;
        // A datagram's receive starts with 40 bytes for the GRH.
        let grh = is_datagram.then(|| grh(packet.route, packet.identification, packet.len));
        // Length: the message must fit its receive.
        let end = u64::from(placed) + (grh.map_or(0, |_| GRH_LEN) + packet.payload.len()) as u64;
        if end > capacity.into() {
            let reason =
                format_args!("the message has at least {end} bytes, and the receive has room for {capacity}");
            return Err(Refusal::new(Nak::InvalidRequest, Status::LocalLengthError, reason));
        }
        if position.starts() {
            self.receives.begin_filling(qp.qpn);
        }
        // Key: the receive's own keys must allow local writes. That is no fault of the requester's.
        for part in grh.iter().map(|grh| &grh[..]).chain([packet.payload]) {
            let placing =
                cx.keys.scatter(by, self.receives.sges(), placed, part, position.ends(), &mut self.carry);
            placing.map_err(|why| Refusal::new(Nak::RemoteOperation, Status::LocalProtectionError, why))?;
            placed += part.len() as u32;
        }
        // The key that a SEND with invalidate names must be one that this QP may invalidate.
        if let Extra::Invalidate(key) = extra {
            cx.keys.invalidate(self.accessor(packet, Access::empty(), qp)?, key).map_err(Refusal::access)?;
        }
        if !position.ends() {
            self.message = Message::Send { placed };
            return Ok(Executed::Placed(None));
        }
        self.message = Message::None;
        Ok(Executed::Placed(Some(Filled { kind: CompletionKind::Receive, byte_len: placed, extra })))
    }

    #[inline]
    fn write(
        &mut self,
        packet: &Packet<'_>,
        (position, reth, immediate): (Position, Reth, Option<u32>),
        placed: u32,
        qp: &QpContext,
        cx: &mut Cx<'_>,
    ) -> Result<Executed, Refusal> {
        let by = self.accessor(packet, Access::REMOTE_WRITE, qp)?;
        check_segment(position, packet.payload, qp)?;
        // Length: the packets must add up to the length in the RETH.
        let (len, left) = (packet.payload.len() as u32, reth.length - placed);
        require!(
            if position.ends() { len == left } else { len < left },
            "a WRITE has {len} bytes where {left} are left"
        );
        if immediate.is_some() {
            self.take_receive(packet, qp)?;
        }
        // Key: the R_Key must cover all of the message, so that a write past its region's end moves no byte.
        cx.keys.write_remote(by, reth, placed, packet.payload, &mut self.carry).map_err(Refusal::access)?;
        cx.out.counters.totals.served_bytes += u64::from(len);
        self.message =
            if position.ends() { Message::None } else { Message::Write { reth, placed: placed + len } };
        let (kind, byte_len) = (CompletionKind::ReceiveWrite, reth.length);
        Ok(Executed::Placed(immediate.map(|word| Filled { kind, byte_len, extra: Extra::Immediate(word) })))
    }

    fn read(
        &self,
        packet: &Packet<'_>,
        reth: Reth,
        qp: &QpContext,
        cx: &mut Cx<'_>,
    ) -> Result<Executed, Refusal> {
        let by = self.may_read(packet, qp)?;
        // Length: no message is longer than 2^31 bytes.
        require!(reth.length <= 1 << 31, "a READ asks for {} bytes", reth.length);
        // Key: the R_Key must cover all that is asked for.
        cx.keys
            .remote(by, reth.remote, reth.length, Access::REMOTE_READ, |_, _| Ok(()))
            .map_err(Refusal::access)?;
        cx.out.counters.totals.served_bytes += u64::from(reth.length);
        Ok(Executed::Read(reth, by))
    }

    fn atomic_write(
        &self,
        packet: &Packet<'_>,
        reth: Reth,
        qp: &QpContext,
        cx: &mut Cx<'_>,
    ) -> Result<Executed, Refusal> {
        // Length: an ATOMIC WRITE has exactly 8 bytes.
        let (Ok(bytes), 8) = (packet.payload.try_into(), reth.length) else {
            return Err(Refusal::invalid("an ATOMIC WRITE is not of 8 bytes"));
        };
        self.update(packet, reth.remote, Access::REMOTE_WRITE, &|_| u64::from_ne_bytes(bytes), qp, cx)?;
        Ok(Executed::Empty)
    }

    fn update(
        &self,
        packet: &Packet<'_>,
        remote: RemoteAddress,
        need: Access,
        change: &dyn Fn(u64) -> u64,
        qp: &QpContext,
        cx: &mut Cx<'_>,
    ) -> Result<u64, Refusal> {
        let by = self.may_answer(packet, need, qp)?;
        // An atomic's address must be naturally aligned.
        require!(
            remote.addr.is_multiple_of(8),
            "the atomic's address {:#x} is no multiple of 8",
            remote.addr
        );
        let updated = cx.keys.remote(by, remote, 8, need, |memory, at| memory.update(at, change));
        updated.inspect(|_| cx.out.counters.totals.served_bytes += 8).map_err(Refusal::access)
    }

    fn save_atomic(&mut self, psn: Psn, original: u64) {
        if self.atomics.len() == Limits::MOST_RD_ATOMIC.into() {
            self.atomics.pop_front();
        }
        self.atomics.push_back((psn, original));
    }

    fn flush(
        &self,
        packet: &Packet<'_>,
        remote: RemoteAddress,
        flush: Flush,
        qp: &QpContext,
        cx: &Cx<'_>,
    ) -> Result<Executed, Refusal> {
        let mut need = Access::empty();
        need.set(Access::FLUSH_GLOBAL, flush.global);
        need.set(Access::FLUSH_PERSISTENT, flush.persistent);
        // A FLUSH must name a placement type, and the QP and the region must allow each that it names.
        require!(!need.is_empty(), "a FLUSH asks for neither visibility nor persistence");
        let by = self.may_answer(packet, need, qp)?;
        let range = cx.keys.flushed_range(by, remote, &flush, need).map_err(Refusal::access)?;
        // Writes are globally visible once they are placed, so only persistence takes work.
        Ok(if flush.persistent {
            Executed::Persist(Persist::new(qp.qpn, packet.header.psn, range).into())
        } else {
            Executed::Empty
        })
    }

    /// Resources: a SEND, or a WRITE with immediate data, needs a receive. Returns its size, and the accessor
    /// for its memory.
    #[inline]
    fn take_receive(&mut self, packet: &Packet<'_>, qp: &QpContext) -> Result<(u32, Accessor), Refusal> {
        let is_continued = matches!(self.message, Message::Send { .. });
        let xrc_srq = if is_continued { None } else { self.xrc_srq(packet)? };
        let (wqe, pd) = self.receives.take(xrc_srq).ok_or(Refusal::NotReady)?;
        Ok((wqe.capacity, Accessor { pd: pd.unwrap_or(qp.pd), qpn: qp.qpn }))
    }

    #[inline]
    pub fn finish_receive(
        &mut self,
        Filled { kind, byte_len, extra }: Filled,
        packet: &Packet<'_>,
        qp: &QpContext,
        cx: &mut Cx<'_>,
    ) -> Option<Finished> {
        cx.out.counters.rdma_recvs += 1;
        let grh = if matches!(packet.header.service, Service::Ud { .. }) { GRH_LEN as u32 } else { 0 };
        cx.out.counters.totals.count_success(kind, byte_len - grh);
        let source_qpn =
            if let Service::Ud { source_qp, .. } = packet.header.service { Some(source_qp) } else { None };
        let ipv6 = packet.route.source.is_ipv6();
        let (source_lid, is_by_lid) = sender_lid(packet.route, qp.subnet);
        self.receives.finish(packet.header.solicited, |wr_id| Completion {
            byte_len,
            extra,
            source_qpn,
            ipv6,
            source_lid,
            is_by_lid,
            ..Completion::new(wr_id, Status::Success, kind, qp.qpn, cx.now)
        })
    }

    /// An XRC request must name an SRQ of the QP's own domain.
    #[inline]
    fn xrc_srq(&self, packet: &Packet<'_>) -> Result<Option<Arc<Srq>>, Refusal> {
        let (ReceiveSource::Xrc(xrcd), Service::Xrc { srq }) = (&self.receives.source, packet.header.service)
        else {
            return Ok(None);
        };
        xrcd.find(srq)
            .map(Some)
            .ok_or_else(|| Refusal::invalid(format_args!("SRQ {srq:#08x} is not in the QP's XRC domain")))
    }

    /// Opcode validity: the QP's access flags must allow the operation. On XRC the SRQ stands in for its PD.
    #[inline]
    fn accessor(&self, packet: &Packet<'_>, need: Access, qp: &QpContext) -> Result<Accessor, Refusal> {
        require!(qp.attr.access.contains(need), "the QP's access flags lack {need:?}");
        Ok(Accessor { pd: self.xrc_srq(packet)?.map_or(qp.pd, |srq| srq.pd), qpn: qp.qpn })
    }

    /// Resources: a request that gets a response of its own needs the QP to have responder resources.
    fn may_answer(&self, packet: &Packet<'_>, need: Access, qp: &QpContext) -> Result<Accessor, Refusal> {
        let by = self.accessor(packet, need, qp)?;
        require!(
            qp.attr.max_dest_rd_atomic > 0,
            "the QP's max_dest_rd_atomic is 0, so it takes no reads or atomics"
        );
        Ok(by)
    }

    pub fn may_read(&self, packet: &Packet<'_>, qp: &QpContext) -> Result<Accessor, Refusal> {
        self.may_answer(packet, Access::REMOTE_READ, qp)
    }
}

/// Length: a First or Middle packet carries exactly the path MTU, and any other at most that.
#[inline]
fn check_segment(position: Position, payload: &[u8], qp: &QpContext) -> Result<(), Refusal> {
    let (len, mtu) = (payload.len(), qp.attr.path_mtu.bytes() as usize);
    require!(
        len == mtu || len < mtu && position.ends(),
        "a {position:?} packet has {len} bytes, and the path MTU is {mtu}"
    );
    Ok(())
}
