//! The responder's answers, which leave in the order of their requests. A finished receive is kept
//! here until its ACK has been made.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::iter::from_fn;

use super::Violated;
use crate::memory::{Accessor, Violation};
use crate::peer::Size;
use crate::qp::{Cx, QpContext, QpType};
use crate::queue::Finished;
use crate::wire::{Aeth, Body, Header, Nak, Position, Report, Reth, Service, Syndrome};
use crate::{Access, Instant, Limits, Memory, Mtu, Psn};

/// The most packets in one go. A READ from a peer that does not pace it must not starve the rest.
const BURST: u32 = 256;
/// Past this, requests are dropped. A peer that keeps to its read depth never gets here.
const MOST_QUEUED: usize = 4 * Limits::MOST_RD_ATOMIC as usize;

enum Response {
    Packet(Answer),
    Read(Read),
    /// The QP fails here, for the request that the packet before has refused.
    Failure(Violated),
}

/// An answer of one packet.
struct Answer {
    psn: Psn,
    body: Body,
    report: Option<Report>,
    /// How many held receives it acknowledges.
    receives: usize,
}

impl Answer {
    /// Whether the next ACK or NAK says all that it does.
    #[inline]
    fn is_superseded(&self) -> bool {
        self.report.is_some() || matches!(self.body, Body::Ack(Aeth { syndrome: Syndrome::Ack, .. }))
    }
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
    /// While responses are paced: how many have been booked with the peer, and until when they wait.
    booked: u32,
    wait_until: Option<Instant>,
    /// Whether that wait is the worst case's instead.
    is_stalled: bool,
}

/// Queueing.
impl Responses {
    #[inline]
    pub fn are_due(&self) -> bool {
        !self.queue.is_empty() && self.wait_until.is_none()
    }

    #[inline]
    pub fn deadline(&self) -> Instant {
        self.wait_until.unwrap_or(Instant::NEVER)
    }

    pub fn expire(&mut self, until: Instant) {
        self.wait_until.take_if(|at| *at <= until);
        self.is_stalled &= self.wait_until.is_some();
    }

    /// Sends nothing before `until`. It is called only while nothing waits.
    pub fn stall(&mut self, until: Instant) {
        (self.wait_until, self.is_stalled) = (Some(until), true);
    }

    #[inline]
    pub fn is_stalled(&self) -> bool {
        self.is_stalled
    }

    pub fn is_waiting(&self) -> bool {
        self.wait_until.is_some()
    }

    /// Whether requests are dropped for now.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.queue.len() >= MOST_QUEUED || matches!(self.queue.back(), Some(Response::Failure(_)))
    }

    /// Whether a READ has responses left to send.
    pub fn owes_read(&self) -> bool {
        self.queue.iter().any(|response| matches!(response, Response::Read(_)))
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
    pub fn acknowledge(
        &mut self,
        psn: Psn,
        syndrome: Syndrome,
        msn: u32,
        mut report: Option<Report>,
        cx: &mut Cx<'_>,
    ) {
        let is_superseded =
            |last: &mut Response| matches!(last, Response::Packet(answer) if answer.is_superseded());
        if let Some(Response::Packet(last)) = self.queue.pop_back_if(is_superseded) {
            cx.out.counters.ack_deferred += 1;
            self.uncovered += last.receives;
            if syndrome == Syndrome::Ack && last.report.is_some_and(|last| last.is_for_duplicate) {
                report.get_or_insert_default().is_for_duplicate = true;
            }
        }
        self.push(psn, Body::Ack(Aeth::new(syndrome, msn)), report);
    }

    pub fn atomic(&mut self, psn: Psn, original: u64, msn: u32) {
        self.push(psn, Body::AtomicAck(Aeth::new(Syndrome::Ack, msn), original), None);
    }

    pub fn empty(&mut self, psn: Psn, msn: u32) {
        self.push(psn, Body::ReadResponse(Position::Only, Some(Aeth::new(Syndrome::Ack, msn))), None);
    }

    #[inline]
    fn push(&mut self, psn: Psn, body: Body, report: Option<Report>) {
        self.queue.push_back(Response::Packet(Answer {
            psn,
            body,
            report,
            receives: std::mem::take(&mut self.uncovered),
        }));
    }

    pub fn read(&mut self, psn: Psn, reth: Reth, by: Accessor, msn: u32) {
        self.queue.push_back(Response::Read(Read::new(psn, reth, by, msn)));
    }

    /// The requester has gone back to `psn`, so it will ask again for all that follows.
    pub fn cancel_reads_from(&mut self, psn: Psn, mtu: Mtu) {
        self.queue.retain(|response| match response {
            Response::Read(old) => (old.psn + (mtu.packets(old.reth.length) - 1)).since(psn) < 0,
            _ => true,
        });
    }

    pub fn read_again(&mut self, psn: Psn, reth: Reth, by: Accessor, msn: u32) {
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
            && self.wait_until.is_none()
            && let Some(response) = self.queue.pop_front()
        {
            match response {
                Response::Packet(answer) => {
                    self.send_packet(answer, qp, cx);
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
        (self.booked, self.wait_until, self.is_stalled) = (0, None, false);
        while let Some(response) = self.queue.pop_front() {
            if let Response::Packet(answer) = response {
                self.send_packet(answer, qp, cx);
            }
        }
    }

    #[inline]
    fn send_packet(
        &mut self,
        Answer { psn, body, report, receives }: Answer,
        qp: &QpContext,
        cx: &mut Cx<'_>,
    ) {
        let len = report.as_ref().map_or(0, Report::payload_len);
        let Ok(_) = cx.out.send(cx.wire, qp.qpn, &qp.route, &header(psn, body, qp), (len, 1), |_, room| {
            report.iter().for_each(|report| report.write(room));
            Ok::<_, Infallible>(())
        });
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
        let (before, most) = (*sent, (BURST - *sent).min(self.allowance(&read, qp, cx)));
        let result = read.send(sent, before + most, qp, cx);
        self.booked = self.booked.saturating_sub(*sent - before);
        match result {
            Ok(true) => {}
            Ok(false) => self.queue.push_front(Response::Read(read)),
            // The R_Key must stay valid for as long as its READ is being answered.
            Err(violation) => {
                let nak = Aeth::new(Syndrome::Nak(Nak::RemoteAccess), read.msn);
                self.send_packet(
                    Answer { psn: read.psn, body: Body::Ack(nak), report: None, receives: 0 },
                    qp,
                    cx,
                );
                // A stray duplicate may well outlive its region, and must not break the connection.
                if !read.is_duplicate {
                    return Err(Violated::access(violation));
                }
            }
        }
        Ok(())
    }

    /// How many responses may leave now.
    fn allowance(&mut self, read: &Read, qp: &QpContext, cx: &mut Cx<'_>) -> u32 {
        if !cx.path.paces_responses() {
            return BURST;
        }
        if self.booked == 0 {
            let (mtu, length) = (qp.attr.path_mtu, read.reth.length);
            let booking = cx.path.with_peer(|peer| {
                peer.book_responses(Size::of_packet(mtu, length), mtu.packets(length), cx.now)
            });
            (self.booked, self.wait_until) = booking.unwrap_or((BURST, None));
        }
        if self.wait_until.is_some() { 0 } else { self.booked }
    }
}

impl Read {
    fn new(psn: Psn, reth: Reth, by: Accessor, msn: u32) -> Self {
        Self { psn, reth, by, msn, is_started: false, is_duplicate: false }
    }

    /// Goes on until `sent` has reached `end`, and returns whether it is done.
    fn send(&mut self, sent: &mut u32, end: u32, qp: &QpContext, cx: &mut Cx<'_>) -> Result<bool, Violation> {
        while *sent < end {
            let Reth { remote, length } = self.reth;
            let len = length.min(qp.attr.path_mtu.bytes());
            // A Middle response is shorter than the others, which would cut the GSO send twice for each
            // READ. A urxe goes by the PSN alone, so to one every response is an Only.
            let is_alike = cx.path.is_selective();
            let position = Position::new(!self.is_started || is_alike, len == length || is_alike);
            let aeth = (position != Position::Middle).then_some(Aeth::new(Syndrome::Ack, self.msn));
            let header = header(self.psn, Body::ReadResponse(position, aeth), qp);
            let alike = match position {
                Position::Middle => qp.attr.path_mtu.packets(length) - 1,
                Position::Only if len > 0 => length / len,
                _ => 1,
            };
            let run = (len, alike.min(end - *sent));
            let count = cx.out.send(cx.wire, qp.qpn, &qp.route, &header, run, |offset, room| {
                let read = |memory: &dyn Memory, at| memory.read(at + u64::from(offset), room);
                cx.keys.remote(self.by, remote, length, Access::REMOTE_READ, read)
            })?;
            *sent += count;
            if count * len == length {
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
