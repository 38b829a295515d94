//! The responder's answers, sent in order. A finished receive is kept here until its ACK has gone.

use std::collections::VecDeque;

use super::{Cx, Qp, QpType};
use crate::memory::{Accessor, Violation};
use crate::outbox::{Outcome, Received};
use crate::wire::{Aeth, Body, Header, Nak, Position, Reth, Service, Syndrome};
use crate::{Access, Limits, Psn, Status};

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
    Failure(Nak, Status, Box<str>),
}

/// What is left of a READ.
#[derive(Clone, Copy)]
struct Read {
    psn: Psn,
    reth: Reth,
    by: Accessor,
    aeth: Aeth,
    started: bool,
    is_replay: bool,
}

#[derive(Default)]
pub(super) struct Responses {
    queue: VecDeque<Response>,
    held: VecDeque<Received>,
    /// How many of those no queued packet acknowledges yet.
    uncovered: usize,
}

impl Responses {
    /// Whether requests are dropped for now.
    pub fn is_closed(&self) -> bool {
        self.queue.len() >= MOST_QUEUED || matches!(self.queue.back(), Some(Response::Failure(..)))
    }

    /// Keeps a receive until the next packet to be queued has been sent.
    pub fn hold(&mut self, received: Received) {
        self.held.push_back(received);
        self.uncovered += 1;
    }
}

impl Qp {
    pub fn owes_response(&self) -> bool {
        !self.responder.responses.queue.is_empty()
    }

    pub(super) fn aeth(&self, syndrome: Syndrome) -> Aeth {
        Aeth { syndrome, msn: self.responder.msn }
    }

    /// Queues an ACK or a NAK. It takes the place of an ACK that has not left, which it covers.
    #[inline]
    pub(super) fn acknowledge_with(&mut self, syndrome: Syndrome, psn: Psn, cx: &mut Cx<'_>) {
        let ack = Body::Ack(self.aeth(syndrome));
        let responses = &mut self.responder.responses;
        match responses.queue.back_mut() {
            Some(Response::Packet {
                psn: old,
                body: body @ Body::Ack(Aeth { syndrome: Syndrome::Ack, .. }),
                receives,
            }) => {
                cx.out.counters.ack_deferred += 1;
                (*old, *body) = (psn, ack);
                *receives += std::mem::take(&mut responses.uncovered);
            }
            _ => self.answer(psn, ack),
        }
    }

    pub(super) fn answer(&mut self, psn: Psn, body: Body) {
        let responses = &mut self.responder.responses;
        responses.queue.push_back(Response::Packet {
            psn,
            body,
            receives: std::mem::take(&mut responses.uncovered),
        });
    }

    /// ATOMIC WRITE and FLUSH are answered as a READ of nothing is.
    pub(super) fn answer_empty(&mut self, psn: Psn) {
        self.answer(psn, Body::ReadResponse(Position::Only, Some(self.aeth(Syndrome::Ack))));
    }

    pub(super) fn answer_read(&mut self, psn: Psn, reth: Reth, by: Accessor) {
        let read = Read { psn, reth, by, aeth: self.aeth(Syndrome::Ack), started: false, is_replay: false };
        self.responder.responses.queue.push_back(Response::Read(read));
    }

    /// The requester has gone back to `psn`, so it will ask again for all that follows.
    pub(super) fn replay_read(&mut self, psn: Psn, reth: Reth, by: Accessor, cx: &mut Cx<'_>) {
        let read = Read { psn, reth, by, aeth: self.aeth(Syndrome::Ack), started: false, is_replay: true };
        let (mtu, queue) = (self.attr.path_mtu, &mut self.responder.responses.queue);
        queue.retain(|response| match response {
            Response::Read(old) => (old.psn + (mtu.packets(old.reth.length) - 1)).since(psn) < 0,
            _ => true,
        });
        queue.push_back(Response::Read(read));
        self.respond(cx);
    }

    /// The READs before a refused request are good, and must not take the blame for it.
    pub(super) fn fail_once_answered(&mut self, nak: Nak, status: Status, reason: String, cx: &mut Cx<'_>) {
        self.responder.responses.queue.push_back(Response::Failure(nak, status, reason.into()));
        self.respond(cx);
    }

    /// Sends a burst of answers, and counts the packets.
    pub fn respond(&mut self, cx: &mut Cx<'_>) -> u32 {
        let mut sent = 0;
        while sent < BURST
            && let Some(response) = self.responder.responses.queue.pop_front()
        {
            let mut read = match response {
                Response::Read(read) => read,
                Response::Packet { psn, body, receives } => {
                    self.send_answer(psn, body, receives, cx);
                    sent += 1;
                    continue;
                }
                Response::Failure(nak, status, reason) => {
                    self.fail_responder(nak, status, &reason, cx);
                    break;
                }
            };
            match self.send_read(&mut read, &mut sent, cx) {
                Ok(true) => {}
                Ok(false) => self.responder.responses.queue.push_front(Response::Read(read)),
                Err(violation) => {
                    self.send_answer(read.psn, Body::Ack(self.aeth(Syndrome::Nak(Nak::RemoteAccess))), 0, cx);
                    // A stray duplicate may well outlive its region, and must not break the connection.
                    if !read.is_replay {
                        self.fail_responder(
                            Nak::RemoteAccess,
                            Status::LocalAccessError,
                            &violation.to_string(),
                            cx,
                        );
                    }
                }
            }
        }
        sent
    }

    /// Sends what is owed, apart from the rest of any READ, and so lets go of every held receive.
    pub(super) fn stop_responding(&mut self, cx: &mut Cx<'_>) {
        while let Some(response) = self.responder.responses.queue.pop_front() {
            if let Response::Packet { psn, body, receives } = response {
                self.send_answer(psn, body, receives, cx);
            }
        }
    }

    fn send_answer(&mut self, psn: Psn, body: Body, receives: usize, cx: &mut Cx<'_>) {
        cx.out.send_bytes(self.qpn, &self.route, &self.response_header(psn, body), &[]);
        let acknowledged = self.responder.responses.held.drain(..receives);
        cx.out.outcomes.extend(acknowledged.map(|received| (self.qpn, Outcome::Received(received))));
    }

    /// Goes on with `read` to the end of the burst, and gives whether it is done.
    fn send_read(&self, read: &mut Read, sent: &mut u32, cx: &mut Cx<'_>) -> Result<bool, Violation> {
        while *sent < BURST {
            let Reth { remote, length } = read.reth;
            let len = length.min(self.attr.path_mtu.bytes());
            let position = Position::new(!read.started, len == length);
            let body = Body::ReadResponse(position, (position != Position::Middle).then_some(read.aeth));
            cx.out.send(
                self.qpn,
                &self.route,
                &self.response_header(read.psn, body),
                len as usize,
                |room| {
                    cx.keys.remote(read.by, remote, length, Access::REMOTE_READ, |memory, at| {
                        memory.read(at, room)
                    })
                },
            )?;
            *sent += 1;
            if position.ends() {
                return Ok(true);
            }
            (read.psn, read.started) = (read.psn + 1, true);
            read.reth.remote.addr += u64::from(len);
            read.reth.length -= len;
        }
        Ok(false)
    }

    fn response_header(&self, psn: Psn, body: Body) -> Header {
        let service = if self.kind == QpType::XrcRecv { Service::Xrc { srq: 0 } } else { Service::Rc };
        Header::new(service, self.attr.dest_qpn, psn, body)
    }
}
