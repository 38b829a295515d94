//! One function for each event that the protocol records.

use std::ops::Range;

use super::{Event, Moment, Packets, What, is_on, note};
use crate::inspect::Queue;
use crate::wire::{Body, Header, Service};
use crate::{Completion, CompletionKind, Instant, Operation, Psn, QpState, Qpn, SendFlags};

#[inline(always)]
pub fn send(qpn: Qpn, wr_id: u64, operation: &Operation, flags: SendFlags, length: u32, psns: &Range<u64>) {
    note(Moment::Now, move || {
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
    note(Moment::Now, move || Event::of_qp(qpn, What::Sent(Packets::new(first, count))));
}

/// Records a received packet. For RC SENDs and WRITEs only those that request an ACK are recorded, and for
/// other messages only the last packet. Recording them all would add a third to the recorder's cost.
#[inline(always)]
pub fn packet_received(qpn: Qpn, header: &Header, now: Instant) {
    let is_telling = || match header.body {
        Body::Send(..) | Body::Write(..) if header.service == Service::Rc => header.ack_request,
        Body::Send(position, _) | Body::Write(position, ..) | Body::ReadResponse(position, _) => {
            position.ends()
        }
        _ => true,
    };
    if is_on() && is_telling() {
        note(Moment::Of(now), move || Event::of_qp(qpn, What::Received(Packets::new(header, 1))));
    }
}

#[inline(always)]
pub fn packet_ignored(qpn: Qpn, header: &Header, now: Instant) {
    note(Moment::Of(now), move || Event::of_qp(qpn, What::Ignored(Packets::new(header, 1))));
}

pub fn packet_dropped(qpn: Qpn, header: &Header) {
    note(Moment::Now, move || Event::of_qp(qpn, What::Dropped(Packets::new(header, 1))));
}

#[inline(always)]
pub fn unsignaled_end(qpn: Qpn, wr_id: u64, now: Instant) {
    note(Moment::Of(now), move || Event { qpn, wr_id, what: What::Retired });
}

#[inline(always)]
pub fn completion(completion: &Completion, is_of_send: bool) {
    if is_on() {
        let &Completion { qpn, wr_id, status, byte_len: length, timestamp, .. } = completion;
        let queue = if is_of_send { Queue::Send } else { Queue::Recv };
        let what = What::Completed { queue, status: status as u8, length };
        note(Moment::Of(Instant::from_nanos(timestamp)), move || Event { qpn, wr_id, what });
    }
}

/// Records that a completion found its CQ full, and either waits or is lost.
pub fn full_cq(&Completion { qpn, wr_id, .. }: &Completion, is_lost: bool) {
    note(Moment::Same, move || Event { qpn, wr_id, what: if is_lost { What::Lost } else { What::NoRoom } });
}

pub fn discard(qpn: Qpn, queue: Queue, wr_id: u64) {
    note(Moment::Same, move || Event { qpn, wr_id, what: What::Discarded(queue) });
}

pub fn discarded_sends(qpn: Qpn, wr_ids: impl Iterator<Item = u64>) {
    if is_on() {
        wr_ids.for_each(|wr_id| discard(qpn, Queue::Send, wr_id));
    }
}

/// Records that a reset or a reconnect has removed `count` completions from their CQs.
#[inline(always)]
pub fn withdrawal(qpn: Qpn, by_reset: bool, count: u64) {
    if count > 0 {
        note(Moment::Same, move || Event::of_qp(qpn, What::Withdrawn { count: count as u32, by_reset }));
    }
}

pub fn move_by_program(qpn: Qpn, from: QpState, to: QpState) {
    if from != to {
        note(Moment::Now, move || Event::of_qp(qpn, What::Moved(to as u8)));
    }
}

pub fn failure(qpn: Qpn, state: QpState) {
    note(Moment::Now, move || Event::of_qp(qpn, What::Failed(state as u8)));
}
