//! Executing a request packet. The checks come in InfiniBand's order: opcode sequence, opcode
//! validity, resources, length, key.

use std::sync::Arc;

use super::{Cx, Packet, Qp, Receives};
use crate::memory::{Accessor, Violation};
use crate::outbox::{Outcome, Received};
use crate::wire::{Body, GRH_LEN, Nak, Position, Reth, Service, Syndrome, grh};
use crate::{Access, Atomic, Completion, CompletionKind, Extra, Flush, RemoteAddress, Srq, Status};

/// The message that is under way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Message {
    #[default]
    None,
    Send {
        placed: u32,
    },
    Write {
        reth: Reth,
        placed: u32,
    },
}

pub(super) enum Refusal {
    /// There is no receive. Nothing has changed.
    NotReady,
    /// `status` is for the receive in use, if there is one.
    Fatal { nak: Nak, status: Status, reason: String },
}

impl Refusal {
    #[cold]
    fn new(nak: Nak, status: Status, reason: impl ToString) -> Self {
        Self::Fatal { nak, status, reason: reason.to_string() }
    }

    fn invalid(reason: impl ToString) -> Self {
        Self::new(Nak::InvalidRequest, Status::RemoteInvalidRequest, reason)
    }

    fn access(violation: Violation) -> Self {
        Self::new(Nak::RemoteAccess, Status::LocalAccessError, violation)
    }
}

macro_rules! require {
    ($condition:expr, $($reason:tt)+) => {
        if !$condition {
            return Err(Refusal::invalid(format_args!($($reason)+)));
        }
    };
}

impl Qp {
    /// Executes a request that is in sequence, and gives the number of PSNs that it takes.
    #[inline]
    pub(super) fn execute(&mut self, packet: &Packet<'_>, cx: &mut Cx<'_>) -> Result<u32, Refusal> {
        let body = packet.header.body;
        match (body, self.responder.message) {
            (Body::Send(position, extra), Message::None) if position.starts() => {
                self.execute_send(packet, position, extra, 0, cx)?
            }
            (Body::Send(position, extra), Message::Send { placed }) if !position.starts() => {
                self.execute_send(packet, position, extra, placed, cx)?;
            }
            (Body::Write(position, Some(reth), immediate), Message::None) => {
                self.execute_write(packet, position, reth, immediate, 0, cx)?;
            }
            (Body::Write(position, None, immediate), Message::Write { reth, placed }) => {
                self.execute_write(packet, position, reth, immediate, placed, cx)?;
            }
            (Body::ReadRequest(reth), Message::None) => return self.execute_read(packet, reth, cx),
            (Body::Atomic(remote, atomic), Message::None) => {
                self.execute_atomic(packet, remote, atomic, cx)?
            }
            (Body::AtomicWrite(reth), Message::None) => self.execute_atomic_write(packet, reth, cx)?,
            (Body::Flush(remote, flush), Message::None) => self.execute_flush(packet, remote, flush, cx)?,
            (_, message) => return Err(Refusal::invalid(format_args!("{body:?} cannot follow {message:?}"))),
        }
        Ok(1)
    }

    #[inline]
    fn execute_send(
        &mut self,
        packet: &Packet<'_>,
        position: Position,
        extra: Extra,
        mut placed: u32,
        cx: &mut Cx<'_>,
    ) -> Result<(), Refusal> {
        let is_datagram = matches!(packet.header.service, Service::Ud { .. });
        if !is_datagram {
            self.check_segment(position, packet.payload)?;
        }
        let (capacity, by) = self.take_receive(packet)?;
        let grh = is_datagram.then(|| grh(packet.route, packet.identification, packet.len));
        let end = u64::from(placed) + (grh.map_or(0, |_| GRH_LEN) + packet.payload.len()) as u64;
        if end > capacity.into() {
            let reason =
                format_args!("the message has at least {end} bytes, and the receive has room for {capacity}");
            return Err(Refusal::new(Nak::InvalidRequest, Status::LocalLengthError, reason));
        }
        for part in grh.iter().map(|grh| &grh[..]).chain([packet.payload]) {
            let placing = cx.keys.scatter(by, &self.responder.sges, placed, part);
            placing.map_err(|violation| {
                Refusal::new(Nak::RemoteOperation, Status::LocalProtectionError, violation)
            })?;
            placed += part.len() as u32;
        }
        if let Extra::Invalidate(key) = extra {
            cx.keys
                .invalidate(self.remote_accessor(packet, Access::empty())?, key)
                .map_err(Refusal::access)?;
        }
        let received = position.ends().then_some((CompletionKind::Receive, placed, extra));
        self.finish_packet(packet, position, Message::Send { placed }, received, cx);
        Ok(())
    }

    #[inline]
    fn execute_write(
        &mut self,
        packet: &Packet<'_>,
        position: Position,
        reth: Reth,
        immediate: Option<u32>,
        placed: u32,
        cx: &mut Cx<'_>,
    ) -> Result<(), Refusal> {
        let by = self.remote_accessor(packet, Access::REMOTE_WRITE)?;
        self.check_segment(position, packet.payload)?;
        let (len, left) = (packet.payload.len() as u32, reth.length - placed);
        require!(
            if position.ends() { len == left } else { len < left },
            "a WRITE has {len} bytes where {left} are left"
        );
        if immediate.is_some() {
            self.take_receive(packet)?;
        }
        // All that is left is checked, so that a write past its region's end moves no byte.
        let remote = RemoteAddress { addr: reth.remote.addr.saturating_add(placed.into()), ..reth.remote };
        let place = |memory: &dyn crate::Memory, at| memory.write(at, packet.payload);
        cx.keys.remote(by, remote, left, Access::REMOTE_WRITE, place).map_err(Refusal::access)?;
        let received =
            immediate.map(|word| (CompletionKind::ReceiveWrite, reth.length, Extra::Immediate(word)));
        self.finish_packet(packet, position, Message::Write { reth, placed: placed + len }, received, cx);
        Ok(())
    }

    fn execute_read(&mut self, packet: &Packet<'_>, reth: Reth, cx: &mut Cx<'_>) -> Result<u32, Refusal> {
        let by = self.may_read(packet)?;
        require!(reth.length <= 1 << 31, "a READ asks for {} bytes", reth.length);
        cx.keys
            .remote(by, reth.remote, reth.length, Access::REMOTE_READ, |_, _| Ok(()))
            .map_err(Refusal::access)?;
        self.responder.msn = self.responder.msn.wrapping_add(1);
        self.answer_read(packet.header.psn, reth, by);
        Ok(self.attr.path_mtu.packets(reth.length))
    }

    fn execute_atomic(
        &mut self,
        packet: &Packet<'_>,
        remote: RemoteAddress,
        atomic: Atomic,
        cx: &mut Cx<'_>,
    ) -> Result<(), Refusal> {
        let original = self.update(packet, remote, Access::REMOTE_ATOMIC, &|old| atomic.apply(old), cx)?;
        self.responder.save_atomic(packet.header.psn, original);
        self.answer(packet.header.psn, Body::AtomicAck(self.aeth(Syndrome::Ack), original));
        Ok(())
    }

    fn execute_atomic_write(
        &mut self,
        packet: &Packet<'_>,
        reth: Reth,
        cx: &mut Cx<'_>,
    ) -> Result<(), Refusal> {
        let (Ok(bytes), 8) = (packet.payload.try_into(), reth.length) else {
            return Err(Refusal::invalid("an ATOMIC WRITE is not of 8 bytes"));
        };
        self.update(packet, reth.remote, Access::REMOTE_WRITE, &|_| u64::from_ne_bytes(bytes), cx)?;
        self.answer_empty(packet.header.psn);
        Ok(())
    }

    fn update(
        &mut self,
        packet: &Packet<'_>,
        remote: RemoteAddress,
        need: Access,
        change: &dyn Fn(u64) -> u64,
        cx: &mut Cx<'_>,
    ) -> Result<u64, Refusal> {
        let by = self.may_answer(packet, need)?;
        require!(
            remote.addr.is_multiple_of(8),
            "the atomic's address {:#x} is no multiple of 8",
            remote.addr
        );
        let original = cx.keys.remote(by, remote, 8, need, |memory, at| memory.update(at, change));
        self.responder.msn = self.responder.msn.wrapping_add(original.is_ok().into());
        original.map_err(Refusal::access)
    }

    fn execute_flush(
        &mut self,
        packet: &Packet<'_>,
        remote: RemoteAddress,
        flush: Flush,
        cx: &Cx<'_>,
    ) -> Result<(), Refusal> {
        let mut need = Access::empty();
        need.set(Access::FLUSH_GLOBAL, flush.global);
        need.set(Access::FLUSH_PERSISTENT, flush.persistent);
        require!(!need.is_empty(), "a FLUSH asks for neither visibility nor persistence");
        cx.keys.flush(self.may_answer(packet, need)?, remote, &flush, need).map_err(Refusal::access)?;
        self.responder.msn = self.responder.msn.wrapping_add(1);
        self.answer_empty(packet.header.psn);
        Ok(())
    }

    /// Ends a SEND or WRITE packet: completes its receive, if it is done with one, and acknowledges it.
    #[inline]
    fn finish_packet(
        &mut self,
        packet: &Packet<'_>,
        position: Position,
        message: Message,
        received: Option<(CompletionKind, u32, Extra)>,
        cx: &mut Cx<'_>,
    ) {
        let (header, responder) = (&packet.header, &mut self.responder);
        responder.message = if position.ends() { Message::None } else { message };
        responder.msn = responder.msn.wrapping_add(position.ends().into());
        if let Some((kind, byte_len, extra)) = received
            && let Some((wqe, srq)) = responder.receive.take()
        {
            cx.out.counters.rdma_recvs += 1;
            let source_qpn =
                if let Service::Ud { source_qp, .. } = header.service { Some(source_qp) } else { None };
            let completion = Completion::new(wqe.wr_id, Status::Success, kind, self.qpn, cx.now);
            let ipv6 = packet.route.source.is_ipv6();
            let completion = Completion { byte_len, extra, source_qpn, ipv6, ..completion };
            let received = Received { completion, solicited: header.solicited, srq };
            if self.kind.is_reliable() {
                responder.responses.hold(received);
            } else {
                cx.out.outcomes.push((self.qpn, Outcome::Received(received)));
            }
        }
        if self.kind.is_reliable() && (header.ack_request || received.is_some()) {
            self.acknowledge_with(Syndrome::Ack, header.psn, cx);
        }
    }

    fn check_segment(&self, position: Position, payload: &[u8]) -> Result<(), Refusal> {
        let (len, mtu) = (payload.len(), self.attr.path_mtu.bytes() as usize);
        require!(
            len == mtu || len < mtu && position.ends(),
            "a {position:?} packet has {len} bytes, and the path MTU is {mtu}"
        );
        Ok(())
    }

    /// Makes sure that a receive is in use, and gives its size and who accesses its memory.
    #[inline]
    fn take_receive(&mut self, packet: &Packet<'_>) -> Result<(u32, Accessor), Refusal> {
        if self.responder.receive.is_none() {
            let srq = self.xrc_srq(packet)?;
            let sges = &mut self.responder.sges;
            let wqe = match &mut self.receives {
                Receives::Own(queue) => queue.pop(sges),
                Receives::Shared(srq) => srq.pop(sges),
                Receives::Xrc(_) | Receives::None => srq.as_ref().and_then(|srq| srq.pop(sges)),
            };
            self.responder.receive = wqe.map(|wqe| (wqe, srq));
        }
        let (wqe, srq) = self.responder.receive.as_ref().ok_or(Refusal::NotReady)?;
        let pd = match (&self.receives, srq) {
            (Receives::Shared(srq), _) | (_, Some(srq)) => srq.pd,
            _ => self.pd,
        };
        Ok((wqe.capacity, Accessor { pd, qpn: self.qpn }))
    }

    fn xrc_srq(&self, packet: &Packet<'_>) -> Result<Option<Arc<Srq>>, Refusal> {
        let (Receives::Xrc(xrcd), Service::Xrc { srq }) = (&self.receives, packet.header.service) else {
            return Ok(None);
        };
        xrcd.find(srq)
            .map(Some)
            .ok_or_else(|| Refusal::invalid(format_args!("SRQ {srq:#08x} is not in the QP's XRC domain")))
    }

    /// Checks that the QP gives its peer the rights `need`. On XRC the SRQ stands in for its PD.
    #[inline]
    fn remote_accessor(&self, packet: &Packet<'_>, need: Access) -> Result<Accessor, Refusal> {
        require!(self.attr.access.contains(need), "the QP's access flags lack {need:?}");
        Ok(Accessor { pd: self.xrc_srq(packet)?.map_or(self.pd, |srq| srq.pd), qpn: self.qpn })
    }

    /// The checks of any request that gets a response of its own.
    fn may_answer(&self, packet: &Packet<'_>, need: Access) -> Result<Accessor, Refusal> {
        let by = self.remote_accessor(packet, need)?;
        require!(
            self.attr.max_dest_rd_atomic > 0,
            "the QP's max_dest_rd_atomic is 0, so it takes no reads or atomics"
        );
        Ok(by)
    }

    pub(super) fn may_read(&self, packet: &Packet<'_>) -> Result<Accessor, Refusal> {
        self.may_answer(packet, Access::REMOTE_READ)
    }
}
