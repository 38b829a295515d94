//! Strict mode's watch over one send queue.

use std::collections::VecDeque;
use std::sync::Arc;

use super::read_depth::ReadDepth;
use crate::memory::{Accessor, Keys};
use crate::qp_context::QpContext;
use crate::queue::{QpEvents, Slots};
use crate::strict::Misuse;
use crate::{Completion, Operation, Payload, SendWr, Sge};

/// What a send buffer held when it was posted.
struct Fingerprint {
    keys: Arc<Keys>,
    by: Accessor,
    wr_id: u64,
    sges: Vec<Sge>,
    crc: u32,
}

/// None if the list is not valid, which is reported in other ways.
fn crc(keys: &Keys, by: Accessor, sges: &[Sge]) -> Option<u32> {
    let (mut hasher, mut chunk) = (crc32fast::Hasher::new(), [0; 4096]);
    for sge in sges {
        for offset in (0..sge.length).step_by(chunk.len()) {
            let len = chunk.len().min((sge.length - offset) as usize);
            keys.peek(by, sge, offset, &mut chunk[..len])?;
            hasher.update(&chunk[..len]);
        }
    }
    Some(hasher.finalize())
}

impl Fingerprint {
    fn verify(self) {
        let Self { keys, by, wr_id, sges, crc: posted } = self;
        if crc(&keys, by, &sges).is_some_and(|now| now != posted) {
            Misuse::BufferChanged.report(format_args!(
                "QP {} wr_id {wr_id}: the send buffer was changed before its completion",
                by.qpn
            ));
        }
    }
}

/// Keeps the slots of a request, and of the unsignaled ones before it, for as long as its completion is in the CQ.
pub(crate) struct Receipt {
    slots: Arc<Slots>,
    count: u32,
    fingerprint: Option<Fingerprint>,
    /// The QP whose destruction would take the completion out of a card's CQ.
    pub qp: Option<Arc<QpEvents>>,
}

impl Receipt {
    pub fn for_receive(slots: &Arc<Slots>) -> Box<Self> {
        Box::new(Self { slots: slots.clone(), count: 1, fingerprint: None, qp: None })
    }

    pub fn polled(mut self, Completion { qpn, wr_id, .. }: &Completion) {
        if self.qp.as_ref().is_some_and(|qp| qp.take_destroyed()) {
            Misuse::PolledAfterDestroy.report(format_args!(
                "QP {qpn} wr_id {wr_id}: the completion was polled after the QP was destroyed, and a card discards it; poll first"
            ));
        }
        self.fingerprint.take().into_iter().for_each(Fingerprint::verify);
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        self.slots.free(self.count);
    }
}

pub(crate) struct Audit {
    keys: Arc<Keys>,
    /// One for each request in the send queue.
    fingerprints: VecDeque<Option<Fingerprint>>,
    /// Finished unsignaled requests that no completion covers yet. They keep their slots.
    uncovered: u32,
    pub read_depth: ReadDepth,
}

impl Audit {
    pub fn new(keys: Arc<Keys>) -> Self {
        Self { keys, fingerprints: VecDeque::new(), uncovered: 0, read_depth: ReadDepth::default() }
    }

    pub fn posted(&mut self, wr: &SendWr<'_>, by: Accessor) {
        self.fingerprints.push_back(match (&wr.operation, wr.payload) {
            (Operation::Send(_) | Operation::Write(..), Payload::Sges(sges)) => crc(&self.keys, by, sges)
                .map(|crc| Fingerprint {
                    keys: self.keys.clone(),
                    by,
                    wr_id: wr.wr_id,
                    sges: sges.to_vec(),
                    crc,
                }),
            _ => None,
        });
    }

    /// The oldest request has ended with a completion. Its buffer is not the program's until that is polled.
    pub fn reported(&mut self, slots: &Arc<Slots>) -> Box<Receipt> {
        let count = std::mem::take(&mut self.uncovered) + 1;
        Box::new(Receipt {
            slots: slots.clone(),
            count,
            fingerprint: self.fingerprints.pop_front().flatten(),
            qp: None,
        })
    }

    /// The oldest request has ended with no completion.
    pub fn unreported(&mut self) {
        self.uncovered += 1;
        self.fingerprints.pop_front().flatten().into_iter().for_each(Fingerprint::verify);
    }

    /// The queue is full, and starts with `unsignaled` requests.
    pub fn refused(&self, unsignaled: usize, wr_id: u64, qp: &QpContext) {
        let (qpn, depth) = (qp.qpn, qp.attr.capacity.max_send_wr);
        if self.uncovered as usize + unsignaled >= depth.max(1) as usize {
            Misuse::UnsignaledQueue.report(format_args!(
                "QP {qpn} wr_id {wr_id}: all {depth} sends in the queue are unsignaled, so no slot will ever be freed"
            ));
        }
    }

    /// Gives how many slots it was keeping.
    pub fn clear(&mut self) -> u32 {
        self.fingerprints.clear();
        self.read_depth = ReadDepth::default();
        std::mem::take(&mut self.uncovered)
    }
}
