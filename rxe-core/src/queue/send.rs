//! The send queue: what has been posted and has not finished.

use std::collections::VecDeque;
use std::fmt::Display;
use std::mem::discriminant;
use std::ops::Range;
use std::sync::Arc;

use super::audit::Audit;
use super::fifo::{Fifo, Span};
use super::read_count::ReadCount;
use super::send_check::checked_length;
use super::write_span::WriteSpan;
use super::{Receipt, SendLoans, Slots};
use crate::allocation::MakeRoom;
use crate::peer::{Load, Size};
use crate::qp_context::QpContext;
use crate::queue::{Finished, WorkQueue};
use crate::{
    Completion, CompletionKind, Error, Instant, Interval, Limits, Operation, Payload, QpType, Qpn, Result,
    SendFlags, SendWr, Sge, Status, Target,
};

/// A posted send work request.
pub(crate) struct SendWqe {
    wr_id: u64,
    pub operation: Operation,
    /// `SIGNALED` is set too if the QP signals all.
    pub flags: SendFlags,
    pub target: Target,
    pub length: u32,
    /// The request's PSNs, extended to 64 bits so that they never wrap.
    pub psns: Range<u64>,
    /// True for a WRITE whose every packet is sent as a message of its own.
    pub is_split: bool,
    /// The average size of the request's packets, or for a READ of its responses.
    pub packet: Size,
    /// The size of all packets of earlier requests.
    size_before: Size,
    /// The number of the first request of this one's *series*: consecutive one-packet messages with the same
    /// size, opcode and route.
    series: u64,
    /// An error that is reported once all earlier requests have completed.
    pub error: Option<Status>,
    stored: Stored,
}

impl SendWqe {
    #[inline]
    pub fn load(&self) -> Load {
        if self.operation.wants_response() { Load::Responses } else { Load::Requests }
    }

    /// Returns true if the request's last packet must request an ACK. One ACK can serve many requests, but
    /// the peer's receive waits for it to be sent only if its own message asked.
    #[inline]
    pub fn needs_own_ack(&self) -> bool {
        self.flags.contains(SendFlags::SIGNALED) && self.operation.takes_receive()
    }

    /// Returns true if `wr`, with `length` bytes, may follow this request in a series.
    #[inline]
    fn is_like(&self, wr: &SendWr<'_>, length: u32) -> bool {
        let has_same_opcode = match (&self.operation, &wr.operation) {
            (Operation::Send(first), Operation::Send(next)) => discriminant(first) == discriminant(next),
            (Operation::Write(_, first), Operation::Write(_, next)) => first.is_some() == next.is_some(),
            _ => false,
        };
        has_same_opcode
            && self.length == length
            && self.target == wr.target
            && !wr.flags.contains(SendFlags::FENCE)
    }
}

#[derive(Clone, Copy)]
enum Stored {
    Sges(Span),
    Inline(Span),
}

/// A `--worst-case` delay of the requests that have not begun.
#[derive(Clone, Copy)]
enum Hold {
    /// A post has no timestamp, so the delay starts when the QP is next scheduled.
    For(Interval),
    Until(Instant),
}

/// Requests are numbered in the order of posting.
#[derive(Default)]
pub(crate) struct SendQueue {
    wqes: VecDeque<SendWqe>,
    /// The number of the oldest request.
    first: u64,
    pub slots: Arc<Slots>,
    /// Finished unsignaled requests whose slots are yet to be freed.
    unfreed: u32,
    /// Requests posted since the last signaled one.
    unsignaled: u64,
    covered_by_newest: u64,
    end_psn: u64,
    /// The first PSN of the first request that has an error.
    failed_psn: Option<u64>,
    total_size: Size,
    sges: Fifo<Sge>,
    inline: Fifo<u8>,
    write_span: WriteSpan,
    read_count: ReadCount,
    has_had_local_requests: bool,
    always: SendFlags,
    /// Present only in strict mode.
    audit: Option<Box<Audit>>,
    loans: Option<Box<SendLoans>>,
    hold: Option<Hold>,
}

/// Posting.
impl SendQueue {
    pub fn new(signal_all: bool, is_strict: bool, loans: Option<Box<SendLoans>>) -> Self {
        Self {
            always: if signal_all { SendFlags::SIGNALED } else { SendFlags::empty() },
            audit: is_strict.then(Box::default),
            loans,
            ..Self::default()
        }
    }

    /// Sets the PSN of the next request. The queue must be empty.
    pub fn set_psn(&mut self, psn: u64) {
        (self.end_psn, self.failed_psn) = (psn, None);
    }

    /// Checks a request as if `ahead` others were posted before it, and returns its length.
    #[inline]
    fn check(&self, wr: &SendWr<'_>, ahead: u32, qp: &QpContext, limits: &Limits) -> Result<u32> {
        let length = checked_length(wr, qp, limits)?;
        if self.slots.used() + ahead >= qp.attr.capacity.max_send_wr {
            Err(self.full(wr, qp))
        } else {
            Ok(length)
        }
    }

    /// Ensures that [`Self::post`] will take `wr` after `ahead` others, whatever their payloads.
    #[inline]
    pub fn prepare(&mut self, wr: &SendWr<'_>, ahead: u32, qp: &QpContext, limits: &Limits) -> Result<()> {
        self.check(wr, ahead, qp, limits)?;
        let (count, capacity) = (ahead as usize + 1, qp.attr.capacity);
        self.wqes.make_room(count)?;
        self.sges.make_room(count * capacity.max_send_sge.max(1) as usize)?;
        self.inline.make_room(count * capacity.max_inline_data as usize)
    }

    #[cold]
    fn full(&self, refused: &SendWr<'_>, qp: &QpContext) -> Error {
        if let Some(audit) = &self.audit {
            let unsignaled =
                self.wqes.iter().take_while(|wqe| !wqe.flags.contains(SendFlags::SIGNALED)).count();
            audit.refused(unsignaled, refused.wr_id, qp);
        }
        Error::queue_full("the send queue is full; poll its CQ")
    }

    #[inline]
    pub fn post(&mut self, wr: SendWr<'_>, qp: &QpContext, limits: &Limits) -> Result<()> {
        let (length, mtu) = (self.check(&wr, 0, qp, limits)?, qp.attr.path_mtu);
        self.wqes.make_room(1)?;
        match wr.payload {
            Payload::Sges(sges) => self.sges.make_room(sges.len())?,
            Payload::Inline(bytes) => self.inline.make_room(bytes.len())?,
        }
        if let Some(audit) = &mut self.audit {
            audit.read_depth.posted(&wr, self.slots.used(), qp.attr.max_rd_atomic);
        }
        let previous = self.newest().filter(|newest| length <= mtu.bytes() && newest.is_like(&wr, length));
        let series = previous.map_or(self.numbers().end, |previous| previous.series);
        let SendWr { wr_id, operation, payload, flags, target } = wr;
        let packets = match operation {
            _ if operation.is_local() => 0,
            _ if qp.kind == QpType::Ud => 1,
            _ => u64::from(mtu.packets(length)),
        };
        let is_split = match operation {
            Operation::Write(remote, immediate) if packets > 1 && qp.kind == QpType::Rc => {
                self.write_span.add(remote, length, self.numbers()) && immediate.is_none()
            }
            _ => false,
        };
        self.has_had_local_requests |= packets == 0;
        let stored = match payload {
            Payload::Sges(sges) => Stored::Sges(self.sges.store(sges)),
            Payload::Inline(bytes) => Stored::Inline(self.inline.store(bytes)),
        };
        if let Some(loans) = &mut self.loans {
            let copy = if let Stored::Inline(span) = stored {
                Payload::Inline(self.inline.get(span))
            } else {
                payload
            };
            loans.posted(wr_id, &operation, flags, copy, qp.accessor());
        }
        let (psns, flags) = (self.end_psn..self.end_psn + packets, flags | self.always);
        crate::history::of::send(qp.qpn, wr_id, &operation, flags, length, &psns);
        let (packet, size_before) = (Size::of_packet(mtu, length), self.total_size);
        (self.end_psn, self.total_size) = (psns.end, size_before + packet * packets);
        (self.covered_by_newest, self.unsignaled) =
            if flags.contains(SendFlags::SIGNALED) { (self.unsignaled, 0) } else { (0, self.unsignaled + 1) };
        self.read_count.post(
            self.numbers().end,
            operation.wants_response(),
            flags.contains(SendFlags::FENCE),
        );
        self.slots.take();
        self.wqes.push_back(SendWqe {
            wr_id,
            operation,
            flags,
            target,
            length,
            psns,
            is_split,
            packet,
            size_before,
            series,
            error: None,
            stored,
        });
        Ok(())
    }
}

/// The worst case.
impl SendQueue {
    pub fn hold(&mut self, time: Interval) {
        self.hold = Some(Hold::For(time));
    }

    #[inline]
    pub fn is_held(&self) -> bool {
        self.hold.is_some()
    }

    #[inline]
    pub fn held_until(&mut self, now: Instant) -> Instant {
        let until = match self.hold {
            None => return Instant::NEVER,
            Some(Hold::For(time)) => now + time,
            Some(Hold::Until(until)) => until,
        };
        self.hold = Some(Hold::Until(until));
        until
    }

    pub fn end_hold(&mut self, until: Instant) {
        self.hold.take_if(|hold| matches!(hold, Hold::Until(end) if *end <= until));
    }
}

/// Queries.
impl SendQueue {
    #[inline]
    pub fn numbers(&self) -> Range<u64> {
        self.first..self.first + self.wqes.len() as u64
    }

    #[inline]
    pub fn has_had_local_requests(&self) -> bool {
        self.has_had_local_requests
    }

    #[inline]
    pub fn has_failures(&self) -> bool {
        self.failed_psn.is_some()
    }

    /// In strict mode, returns a new maximum of READs and atomics in flight that the peer must be told of.
    #[inline]
    pub fn take_read_depth(&mut self) -> Option<u8> {
        self.audit.as_mut()?.read_depth.take_news()
    }

    /// Returns how many responder slots the program's own requests would take while the request `number` is
    /// being sent.
    #[inline]
    pub fn read_slots(&self, number: u64, max_rd_atomic: u8) -> usize {
        self.read_count.unfenced(number).min(max_rd_atomic.into()).max(1) as usize
    }

    pub fn end_psn(&self) -> u64 {
        self.end_psn
    }

    #[inline]
    pub fn get(&self, number: u64) -> Option<&SendWqe> {
        self.wqes.get(number.wrapping_sub(self.first) as usize)
    }

    #[inline]
    pub fn oldest(&self) -> Option<&SendWqe> {
        self.wqes.front()
    }

    #[inline]
    pub fn newest(&self) -> Option<&SendWqe> {
        self.wqes.back()
    }

    /// Returns how many unsignaled requests the newest one's completion will cover, or 0 if it is unsignaled.
    #[inline]
    pub fn covered_by_newest(&self) -> u64 {
        self.covered_by_newest
    }

    /// Returns how many requests follow the request `number` in its series, up to the first that has an
    /// error.
    #[inline]
    pub fn rest_of_series(&self, number: u64) -> u64 {
        let Some(next) = self.get(number + 1).filter(|next| next.series <= number) else { return 0 };
        let end_before_failure = self.end_before_failure(u64::MAX);
        let end =
            self.wqes.partition_point(|wqe| wqe.series <= next.series && wqe.psns.end <= end_before_failure);
        (self.first + end as u64).saturating_sub(number + 1)
    }

    /// Returns the request that contains `psn`, with its number.
    pub fn find(&self, psn: u64) -> Option<(u64, &SendWqe)> {
        let index = self.wqes.partition_point(|wqe| wqe.psns.end <= psn);
        Some((self.first + index as u64, self.wqes.get(index)?))
    }

    pub fn wr_ids(&self) -> impl Iterator<Item = u64> {
        self.wqes.iter().map(|wqe| wqe.wr_id)
    }

    /// Returns the `wr_id` of the oldest request whose scatter/gather list `matches`.
    pub fn find_wr_id(&self, matches: impl Fn(&[Sge]) -> bool) -> Option<u64> {
        self.wqes.iter().find(|wqe| matches(self.sges(wqe))).map(|wqe| wqe.wr_id)
    }

    /// Returns `end`, or the first PSN of the first failed request if that is lower.
    pub fn end_before_failure(&self, end: u64) -> u64 {
        self.failed_psn.map_or(end, |failed| failed.min(end))
    }

    /// Returns the size of all packets from `psn` on. `psn` must be in `wqe`.
    #[inline]
    pub fn size_from(&self, wqe: &SendWqe, psn: u64) -> Size {
        self.total_size - (wqe.size_before + wqe.packet * (psn - wqe.psns.start))
    }

    #[inline]
    pub fn data(&self, wqe: &SendWqe) -> Payload<'_> {
        match wqe.stored {
            Stored::Sges(span) => Payload::Sges(self.sges.get(span)),
            Stored::Inline(span) => Payload::Inline(self.inline.get(span)),
        }
    }

    /// Returns a request's scatter/gather list, which is empty if its data is inline.
    #[inline]
    pub fn sges(&self, wqe: &SendWqe) -> &[Sge] {
        match self.data(wqe) {
            Payload::Sges(sges) => sges,
            Payload::Inline(_) => &[],
        }
    }
}

/// Finishing.
impl SendQueue {
    /// Marks a request to fail when its turn to complete comes.
    #[cold]
    pub fn fail(&mut self, number: u64, status: Status, qpn: Qpn, reason: &dyn Display) {
        if let Some(wqe) = self.wqes.get_mut(number.wrapping_sub(self.first) as usize) {
            tracing::info!("QP {qpn} send {} fails with {status:?}: {reason}", wqe.wr_id);
            wqe.error = Some(status);
            self.failed_psn = Some(wqe.psns.start.min(self.failed_psn.unwrap_or(u64::MAX)));
        }
    }

    /// Removes the oldest request, and returns its completion if it is signaled or has failed.
    #[inline]
    pub fn finish_oldest(&mut self, status: Status, qpn: Qpn, now: Instant) -> Option<Finished> {
        let &SendWqe { wr_id, ref operation, flags, length, .. } = self.oldest()?;
        let kind = CompletionKind::from(operation);
        self.remove_oldest();
        if status == Status::Success && !flags.contains(SendFlags::SIGNALED) {
            match &mut self.audit {
                Some(audit) => audit.unreported(),
                None => self.unfreed += 1,
            }
            crate::history::of::unsignaled_end(qpn, wr_id, now);
            if let Some(loans) = &mut self.loans {
                loans.unreported(qpn, wr_id);
            }
            return None;
        }
        let completion = Completion::new(wr_id, status, kind, qpn, now);
        // A strict device always keeps a ledger.
        let receipt = self.loans.as_mut().map(|loans| {
            let mut receipt = Receipt::of(loans.reported(status));
            receipt.slots = self.audit.as_mut().map(|audit| (self.slots.clone(), audit.reported()));
            receipt
        });
        Some(Finished {
            completion: Completion { byte_len: length, ..completion },
            solicited: false,
            queue: WorkQueue::Send,
            receipt,
        })
    }

    /// Frees the slots of finished unsignaled requests. Call this after a run of [`Self::finish_oldest`].
    #[inline]
    pub fn free_unsignaled(&mut self) {
        self.slots.free(std::mem::take(&mut self.unfreed));
    }

    /// Empties the queue with no completions, and returns the number of requests.
    pub fn discard(&mut self) -> u64 {
        let count = self.wqes.len() as u32;
        (0..count).for_each(|_| self.remove_oldest());
        self.slots.free(count + self.audit.as_mut().map_or(0, |audit| audit.clear()));
        if let Some(loans) = &mut self.loans {
            loans.clear();
        }
        count.into()
    }

    #[inline]
    fn remove_oldest(&mut self) {
        let Some(SendWqe { stored, operation, .. }) = self.wqes.pop_front() else { return };
        self.read_count.finish(self.first, operation.wants_response());
        self.first += 1;
        match stored {
            Stored::Sges(span) => self.sges.free(span),
            Stored::Inline(span) => self.inline.free(span),
        }
    }
}
