//! One scatter/gather entry that the device holds, and the ways to hide it from the program.

use std::ops::Range;
use std::sync::Arc;

use crate::memory::checker::addresses_of;
use crate::memory::{Checker, Fault, Memory};

/// Only this much of a buffer that awaits data gets a checksum and garbage. Programs post huge receives for
/// small messages, and each byte costs time at every post.
const WATCHED_BYTES: u64 = 256 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The source of a SEND or WRITE.
    Send,
    Receive,
    /// The destination of a READ or an atomic.
    Response,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Posted,
    /// The device's writes to the buffer are the data that it was posted for.
    Filling,
    Finished,
}

/// Bytes of registered memory.
#[derive(Clone)]
pub(crate) struct Span {
    pub memory: Arc<dyn Memory>,
    pub offset: u64,
    pub len: u64,
}

impl Span {
    /// Returns the span's addresses in the process, if it has any.
    pub(super) fn addresses(&self) -> Option<Range<u64>> {
        self.memory.address().map(|base| base + self.offset..base + self.offset + self.len)
    }

    /// Returns a range that is the same for the same bytes, through whichever region they are reached.
    pub(super) fn place(&self) -> Range<u128> {
        let own_space = || (Arc::as_ptr(&self.memory).addr() as u128) << 64;
        let start = self.memory.address().map_or_else(own_space, u128::from) + u128::from(self.offset);
        start..start + u128::from(self.len)
    }
}

/// The true contents of the start of a buffer, saved while the memory holds garbage.
struct Veil {
    garbage: u8,
    contents: Vec<u8>,
    /// How many leading bytes of `contents` are newly received data.
    filled: usize,
}

pub(super) struct Buffer {
    pub span: Span,
    pub purpose: Purpose,
    pub wr_id: u64,
    pub stage: Stage,
    /// True if a send was posted from this buffer before its data arrived. That send must get the garbage.
    pub is_raced: bool,
    checker: Option<Arc<dyn Checker>>,
    checksum: Option<u32>,
    veil: Option<Veil>,
    is_poisoned: bool,
}

/// Runs one of the device's own accesses, which the checker must not blame on the program.
pub(super) fn excused(
    checker: Option<&dyn Checker>,
    mut access: impl FnMut() -> Result<(), Fault>,
) -> Result<(), Fault> {
    let Some(checker) = checker else { return access() };
    let mut result = Ok(());
    checker.excuse(&mut || result = access());
    result
}

impl Buffer {
    pub fn new(span: Span, purpose: Purpose, wr_id: u64, checker: Option<Arc<dyn Checker>>) -> Self {
        let stage = if purpose == Purpose::Response { Stage::Filling } else { Stage::Posted };
        Self {
            span,
            purpose,
            wr_id,
            stage,
            is_raced: false,
            checker,
            checksum: None,
            veil: None,
            is_poisoned: false,
        }
    }

    fn watched_len(&self) -> usize {
        (if self.purpose == Purpose::Send { self.span.len } else { self.span.len.min(WATCHED_BYTES) })
            as usize
    }

    fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Fault> {
        excused(self.checker.as_deref(), || self.span.memory.read(self.span.offset + offset as u64, into))?;
        if let Some(checker) = &self.checker {
            checker.define(addresses_of(into));
        }
        Ok(())
    }

    fn write(&self, from: &[u8]) -> Result<(), Fault> {
        excused(self.checker.as_deref(), || self.span.memory.write(self.span.offset, from))
    }

    /// Returns `None` if the memory is unmapped, which is reported elsewhere.
    fn current_checksum(&self) -> Option<u32> {
        let (mut hasher, mut chunk, len) = (crc32fast::Hasher::new(), [0; 4096], self.watched_len());
        for offset in (0..len).step_by(chunk.len()) {
            let part = &mut chunk[..(len - offset).min(4096)];
            self.read(offset, part).ok()?;
            hasher.update(part);
        }
        Some(hasher.finalize())
    }

    pub fn take_checksum(&mut self) {
        self.checksum = self.current_checksum();
    }

    /// Returns true if the contents no longer match their checksum. Only the first call compares.
    pub fn is_changed(&mut self) -> bool {
        self.checksum.take().is_some_and(|posted| self.current_checksum().is_some_and(|now| now != posted))
    }

    /// Returns true if the buffer is still valid memory. Otherwise the checker reports it.
    pub fn check(&mut self) -> bool {
        let was_poisoned = self.is_poisoned;
        self.set_poisoned(false);
        let is_sound =
            self.checker.as_ref().zip(self.span.addresses()).is_none_or(|(it, range)| it.check(range));
        self.set_poisoned(was_poisoned && is_sound);
        is_sound
    }

    pub fn is_poisoned(&self) -> bool {
        self.is_poisoned
    }

    pub fn set_poisoned(&mut self, wanted: bool) {
        if let Some((checker, range)) = self.checker.as_ref().zip(self.span.addresses())
            && std::mem::replace(&mut self.is_poisoned, wanted) != wanted
        {
            if wanted { checker.poison(range) } else { checker.unpoison(range) }
        }
    }

    /// Returns the memory that the saved contents use.
    pub fn veiled_bytes(&self) -> usize {
        self.veil.as_ref().map_or(0, |veil| veil.contents.len())
    }

    pub fn veil(&mut self, garbage: u8) {
        let mut contents = vec![0; self.watched_len()];
        if self.read(0, &mut contents).and_then(|()| self.write(&vec![garbage; contents.len()])).is_ok() {
            self.veil = Some(Veil { garbage, contents, filled: 0 });
        }
    }

    /// Stores the part of `data` that the veil covers in the saved contents, and returns its length.
    pub fn fill(&mut self, place: u128, data: &[u8]) -> usize {
        let Some((veil, start)) = self.veil.as_mut().zip(place.checked_sub(self.span.place().start)) else {
            return 0;
        };
        let Some(room) = veil.contents.get_mut(start as usize..) else { return 0 };
        let count = room.len().min(data.len());
        room[..count].copy_from_slice(&data[..count]);
        veil.filled = veil.filled.max(start as usize + count);
        count
    }

    /// Writes the true contents back. Beyond the new data, bytes that the program has overwritten are kept.
    pub fn unveil(&mut self) {
        let Some(Veil { garbage, mut contents, filled }) = self.veil.take() else { return };
        let mut rest = vec![0; contents.len() - filled];
        if self.read(filled, &mut rest).is_ok() {
            for (byte, now) in contents[filled..].iter_mut().zip(rest).filter(|&(_, now)| now != garbage) {
                *byte = now;
            }
            // Unmapped memory is reported elsewhere, as a stale region.
            let _ = self.write(&contents);
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.set_poisoned(false);
    }
}
