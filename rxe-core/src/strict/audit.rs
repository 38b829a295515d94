//! Watching over one send queue.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::memory::{Accessor, Keys};
use crate::queue::Slots;
use crate::{Operation, Payload, SendWr, Sge};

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
            tracing::warn!(
                "strict: QP {} wr_id {wr_id}: the send buffer was changed before its completion",
                by.qpn
            );
        }
    }
}

/// What polling one completion settles: the slots of its request and of the unsignaled ones before it.
pub struct Receipt {
    slots: u32,
    fingerprint: Option<Fingerprint>,
}

impl Receipt {
    pub const RECEIVE: Self = Self { slots: 1, fingerprint: None };

    pub(super) fn settle(self, slots: &Slots) {
        slots.free(self.slots);
        self.fingerprint.into_iter().for_each(Fingerprint::verify);
    }

    /// Its completion will never be polled.
    pub(super) fn void(self, slots: &Slots) {
        slots.free(self.slots);
    }
}

pub struct Audit {
    keys: Arc<Keys>,
    /// One for each request in the send queue.
    fingerprints: VecDeque<Option<Fingerprint>>,
    /// Finished unsignaled requests that no completion covers yet. They keep their slots.
    pub uncovered: u32,
    /// One for each send completion that has not been published yet.
    pub receipts: VecDeque<Receipt>,
}

impl Audit {
    pub fn new(keys: Arc<Keys>) -> Self {
        Self { keys, fingerprints: VecDeque::new(), uncovered: 0, receipts: VecDeque::new() }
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
    pub fn reported(&mut self) {
        let slots = std::mem::take(&mut self.uncovered) + 1;
        self.receipts.push_back(Receipt { slots, fingerprint: self.fingerprints.pop_front().flatten() });
    }

    /// The oldest request has ended with no completion.
    pub fn unreported(&mut self) {
        self.uncovered += 1;
        self.fingerprints.pop_front().flatten().into_iter().for_each(Fingerprint::verify);
    }

    pub fn clear(&mut self, slots: &Slots) {
        self.fingerprints.clear();
        slots.free(std::mem::take(&mut self.uncovered));
    }
}
