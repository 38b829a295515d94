//! One call for each place in the protocol that has something to record.

use std::ops::Range;

use super::{Event, Moment, Packets, What, is_on, note};
use crate::inspect::Queue;
use crate::outbox::Outcome;
use crate::queue::{Finished, WorkQueue};
use crate::wire::{Body, Header, Position};
use crate::{Completion, CompletionKind, Instant, Operation, Psn, QpState, Qpn, SendFlags};

#[inline(always)]
pub fn send(qpn: Qpn, wr_id: u64, operation: &Operation, flags: SendFlags, length: u32, psns: &Range<u64>) {
    note(Moment::Now, || {
        let what = What::PostedSend {
            kind: CompletionKind::from(operation) as u8,
            is_signaled: flags.contains(SendFlags::SIGNALED),
            length,
            psn: Psn::new(psns.start as u32),
            packets: (psns.end - psns.start) as u32,
        };
        Event { qpn, wr_id, what }
    });
}

#[inline(always)]
pub fn packets_sent(qpn: Qpn, first: &Header, count: u32) {
    note(Moment::Now, || Event::of_qp(qpn, What::Sent(Packets::new(first, count))));
}

/// The middle of a message is left out, or bulk transfers would spend their time here.
#[inline(always)]
pub fn packet_received(qpn: Qpn, header: &Header, now: Instant) {
    use Body::{ReadResponse, Send, Write};
    use Position::Middle;
    if is_on() && !matches!(header.body, Send(Middle, _) | Write(Middle, ..) | ReadResponse(Middle, _)) {
        note(Moment::Of(now), || Event::of_qp(qpn, What::Received(Packets::new(header, 1))));
    }
}

#[inline(always)]
pub fn packet_ignored(qpn: Qpn, header: &Header, now: Instant) {
    note(Moment::Of(now), || Event::of_qp(qpn, What::Ignored(Packets::new(header, 1))));
}

pub fn packet_dropped(qpn: Qpn, header: &Header) {
    note(Moment::Now, || Event::of_qp(qpn, What::Dropped(Packets::new(header, 1))));
}

#[inline(always)]
pub fn unsignaled_end(qpn: Qpn, wr_id: u64, now: Instant) {
    note(Moment::Of(now), || Event { qpn, wr_id, what: What::Retired });
}

#[inline(always)]
pub fn completion(finished: &Finished) {
    let Completion { qpn, wr_id, status, byte_len: length, timestamp, .. } = finished.completion;
    note(Moment::Of(Instant::from_nanos(timestamp)), || {
        let queue = if matches!(finished.queue, WorkQueue::Send) { Queue::Send } else { Queue::Recv };
        Event { qpn, wr_id, what: What::Completed { queue, status: status as u8, length } }
    });
}

/// A completion has met a full CQ, and either waits or is lost.
pub fn full_cq(&Completion { qpn, wr_id, .. }: &Completion, is_lost: bool) {
    note(Moment::Same, || Event { qpn, wr_id, what: if is_lost { What::Lost } else { What::NoRoom } });
}

pub fn discard(qpn: Qpn, queue: Queue, wr_id: u64) {
    note(Moment::Same, || Event { qpn, wr_id, what: What::Discarded(queue) });
}

pub fn discarded_sends(qpn: Qpn, wr_ids: impl Iterator<Item = u64>) {
    if is_on() {
        wr_ids.for_each(|wr_id| discard(qpn, Queue::Send, wr_id));
    }
}

/// `outcome` has taken `count` completions back from their CQs.
#[inline(always)]
pub fn withdrawal(qpn: Qpn, outcome: Outcome, count: u64) {
    if count > 0 {
        let by_reset = matches!(outcome, Outcome::Reset);
        note(Moment::Same, || Event::of_qp(qpn, What::Withdrawn { count: count as u32, by_reset }));
    }
}

pub fn move_by_program(qpn: Qpn, from: QpState, to: QpState) {
    if from != to {
        note(Moment::Now, || Event::of_qp(qpn, What::Moved(to as u8)));
    }
}

pub fn failure(qpn: Qpn, state: QpState) {
    note(Moment::Now, || Event::of_qp(qpn, What::Failed(state as u8)));
}
