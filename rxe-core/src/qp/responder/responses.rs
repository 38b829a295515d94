//! The responder's answers, which leave in the order of their requests. A finished receive is kept
//! here until its ACK has been made.

use std::collections::VecDeque;
use std::iter::from_fn;

use super::Violated;
use crate::memory::{Accessor, Violation};
use crate::outbox::Finished;
use crate::qp::{Cx, QpContext, QpType};
use crate::wire::{Aeth, Body, Header, Nak, Position, Reth, Service, Syndrome};
use crate::{Access, Limits, Memory, Mtu, Psn};

/// The most packets in one go. A READ from a peer that does not pace it must not starve the rest.
const BURST: u32 = 256;
/// Past this, requests are dropped. A peer that keeps to its read depth never gets here.
const MOST_QUEUED: usize = 4 * Limits::MOST_RD_ATOMIC as usize;

enum Response {
    /// One packet, and how many held receives it acknowledges.
    Packet {
        psn: Psn,
        body: Body,
        receives: usize,
    },
    Read(Read),
    /// The QP fails here, for the request that the packet before has refused.
    Failure(Violated),
}

/// What is left of a READ.
#[derive(Clone, Copy)]
struct Read {
    psn: Psn,
    reth: Reth,
    by: Accessor,
    msn: u32,
    is_started: bool,
    is_duplicate: bool,
}

#[derive(Default)]
pub(super) struct Responses {
    queue: VecDeque<Response>,
    held: VecDeque<Finished>,
    /// How many of those no queued packet acknowledges yet.
    uncovered: usize,
}

/// Queueing.
impl Responses {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether requests are dropped for now.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.queue.len() >= MOST_QUEUED || matches!(self.queue.back(), Some(Response::Failure(_)))
    }

    #[inline]
    pub fn holds_receives(&self) -> bool {
        !self.held.is_empty()
    }

    /// Keeps a receive until the next packet to be queued has been sent.
    #[inline]
    pub fn hold(&mut self, finished: Finished) {
        self.held.push_back(finished);
        self.uncovered += 1;
    }

    /// Queues an ACK or a NAK. It takes the place of an ACK that has not left, which it covers.
    #[inline]
    pub fn acknowledge(&mut self, psn: Psn, syndrome: Syndrome, msn: u32, cx: &mut Cx<'_>) {
        let is_ack = |last: &mut Response| {
            matches!(last, Response::Packet { body: Body::Ack(Aeth { syndrome: Syndrome::Ack, .. }), .. })
        };
        if let Some(Response::Packet { receives, .. }) = self.queue.pop_back_if(is_ack) {
            cx.out.counters.ack_deferred += 1;
            self.uncovered += receives;
        }
        self.push(psn, Body::Ack(Aeth { syndrome, msn, acks_unasked: cx.out.delays_acks }));
    }

    pub fn atomic(&mut self, psn: Psn, original: u64, msn: u32) {
        self.push(psn, Body::AtomicAck(Aeth::new(Syndrome::Ack, msn), original));
    }

    pub fn empty(&mut self, psn: Psn, msn: u32) {
        self.push(psn, Body::ReadResponse(Position::Only, Some(Aeth::new(Syndrome::Ack, msn))));
    }

    #[inline]
    fn push(&mut self, psn: Psn, body: Body) {
        self.queue.push_back(Response::Packet { psn, body, receives: std::mem::take(&mut self.uncovered) });
    }

    pub fn read(&mut self, psn: Psn, reth: Reth, by: Accessor, msn: u32) {
        self.queue.push_back(Response::Read(Read::new(psn, reth, by, msn)));
    }

    /// The requester has gone back to `psn`, so it will ask again for all that follows.
    pub fn read_again(&mut self, psn: Psn, reth: Reth, by: Accessor, msn: u32, mtu: Mtu) {
        self.queue.retain(|response| match response {
            Response::Read(old) => (old.psn + (mtu.packets(old.reth.length) - 1)).since(psn) < 0,
            _ => true,
        });
        self.queue.push_back(Response::Read(Read { is_duplicate: true, ..Read::new(psn, reth, by, msn) }));
    }

    pub fn fail_when_sent(&mut self, violated: Violated) {
        self.queue.push_back(Response::Failure(violated));
    }
}

/// Sending.
impl Responses {
    /// Sends a burst, and counts the packets.
    #[inline]
    pub fn send(&mut self, qp: &QpContext, cx: &mut Cx<'_>) -> Result<u32, Violated> {
        let mut sent = 0;
        while sent < BURST
            && let Some(response) = self.queue.pop_front()
        {
            match response {
                Response::Packet { psn, body, receives } => {
                    self.send_packet(psn, body, receives, qp, cx);
                    sent += 1;
                }
                Response::Read(read) => self.send_read(read, &mut sent, qp, cx)?,
                Response::Failure(violated) => return Err(violated),
            }
        }
        Ok(sent)
    }

    /// Sends all but the rest of any READ, and so lets go of every held receive.
    pub fn send_last(&mut self, qp: &QpContext, cx: &mut Cx<'_>) {
        while let Some(response) = self.queue.pop_front() {
            if let Response::Packet { psn, body, receives } = response {
                self.send_packet(psn, body, receives, qp, cx);
            }
        }
    }

    #[inline]
    fn send_packet(&mut self, psn: Psn, body: Body, receives: usize, qp: &QpContext, cx: &mut Cx<'_>) {
        cx.out.send_bytes(cx.wire, qp.qpn, &qp.route, &header(psn, body, qp), &[]);
        from_fn(|| self.held.pop_front()).take(receives).for_each(|finished| cx.out.complete(finished));
    }

    #[inline(never)]
    fn send_read(
        &mut self,
        mut read: Read,
        sent: &mut u32,
        qp: &QpContext,
        cx: &mut Cx<'_>,
    ) -> Result<(), Violated> {
        match read.send(sent, qp, cx) {
            Ok(true) => {}
            Ok(false) => self.queue.push_front(Response::Read(read)),
            // The R_Key must stay valid for as long as its READ is being answered.
            Err(violation) => {
                let nak = Aeth::new(Syndrome::Nak(Nak::RemoteAccess), read.msn);
                self.send_packet(read.psn, Body::Ack(nak), 0, qp, cx);
                // A stray duplicate may well outlive its region, and must not break the connection.
                if !read.is_duplicate {
                    return Err(Violated::access(violation));
                }
            }
        }
        Ok(())
    }
}

impl Read {
    fn new(psn: Psn, reth: Reth, by: Accessor, msn: u32) -> Self {
        Self { psn, reth, by, msn, is_started: false, is_duplicate: false }
    }

    /// Goes on to the end of the burst, and gives whether it is done.
    fn send(&mut self, sent: &mut u32, qp: &QpContext, cx: &mut Cx<'_>) -> Result<bool, Violation> {
        while *sent < BURST {
            let Reth { remote, length } = self.reth;
            let len = length.min(qp.attr.path_mtu.bytes());
            let position = Position::new(!self.is_started, len == length);
            let aeth = (position != Position::Middle).then_some(Aeth::new(Syndrome::Ack, self.msn));
            let header = header(self.psn, Body::ReadResponse(position, aeth), qp);
            let alike = if position == Position::Middle { qp.attr.path_mtu.packets(length) - 1 } else { 1 };
            let run = (len, alike.min(BURST - *sent));
            let count = cx.out.send(cx.wire, qp.qpn, &qp.route, &header, run, |offset, room| {
                let read = |memory: &dyn Memory, at| memory.read(at + u64::from(offset), room);
                cx.keys.remote(self.by, remote, length, Access::REMOTE_READ, read)
            })?;
            *sent += count;
            if position.ends() {
                return Ok(true);
            }
            (self.psn, self.is_started) = (self.psn + count, true);
            self.reth.remote.addr += u64::from(count * len);
            self.reth.length -= count * len;
        }
        Ok(false)
    }
}

#[inline]
fn header(psn: Psn, body: Body, qp: &QpContext) -> Header {
    let service = if qp.kind == QpType::XrcRecv { Service::Xrc { srq: 0 } } else { Service::Rc };
    Header::new(service, qp.attr.dest_qpn, psn, body)
}
