//! The responder's queue of answers, which are sent in the order of their requests. A finished receive is
//! held here until its ACK has been built.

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

/// The most packets in one burst, so that a READ from a peer that does not pace it cannot starve other QPs.
const BURST: u32 = 256;
/// With this many answers queued, requests are dropped. A peer that honours its read depth never reaches it.
const MOST_QUEUED: usize = 4 * Limits::MOST_RD_ATOMIC as usize;

enum Response {
    Packet(Answer),
    Read(Read),
    /// The QP fails at this point, after the preceding NAK has been sent.
    Failure(Violated),
}

/// An answer of one packet.
struct Answer {
    psn: Psn,
    body: Body,
    report: Option<Report>,
    /// How many held receives this answer acknowledges.
    receives: usize,
}

impl Answer {
    /// Returns true if a later ACK or NAK makes this answer redundant.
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
    /// How many of the held receives no queued answer acknowledges yet.
    uncovered: usize,
    /// While responses are paced: how many have been booked with the peer. They may not be sent before
    /// `wait_until`.
    booked: u32,
    wait_until: Option<Instant>,
    /// True if the wait is a `--worst-case` stall instead of pacing.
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

    /// Sends nothing before `until`. Call this only while no wait is in progress.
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

    /// Returns true while new requests must be dropped.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.queue.len() >= MOST_QUEUED || matches!(self.queue.back(), Some(Response::Failure(_)))
    }

    /// Returns true if a READ has responses left to send.
    pub fn owes_read(&self) -> bool {
        self.queue.iter().any(|response| matches!(response, Response::Read(_)))
    }

    #[inline]
    pub fn holds_receives(&self) -> bool {
        !self.held.is_empty()
    }

    /// Holds a receive's completion until the next answer to be queued has been sent.
    #[inline]
    pub fn hold(&mut self, finished: Finished) {
        self.held.push_back(finished);
        self.uncovered += 1;
    }

    /// Queues an ACK or a NAK, replacing an unsent ACK that it covers.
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

    /// Cancels queued READ responses from `psn` on. The requester has gone back, and will request them again.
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
    /// Sends a burst, and returns the number of packets.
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

    /// Sends every queued answer except the rest of any READ, which releases every held receive.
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
            if let Some(report) = &report {
                report.write(room);
            }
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

    /// Returns how many responses may be sent now.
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

    /// Sends responses until `sent` reaches `end`. Returns true if the READ is complete.
    fn send(&mut self, sent: &mut u32, end: u32, qp: &QpContext, cx: &mut Cx<'_>) -> Result<bool, Violation> {
        while *sent < end {
            let Reth { remote, length } = self.reth;
            let len = length.min(qp.attr.path_mtu.bytes());
            // A Middle response has no AETH and is shorter than the others, which would split the GSO send
            // twice for each READ. A urxe peer uses only the PSN, so it is sent Only responses throughout.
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
