//! The ledger's buffers, and the effect of each post or device access on those that it overlaps.

use std::ops::Range;
use std::sync::Arc;

use super::buffer::{Buffer, Purpose, Span, Stage, excused};
use super::index::Index;
use super::relaxed::LateWrites;
use crate::memory::checker::addresses_of;
use crate::memory::{Checker, Fault, Memory};
use crate::number_map::NumberMap;
use crate::worst_case::{Delay, WorstCase};
use crate::{Interval, Limits};

/// The most memory for saving the true contents of buffers that hold garbage. Past it, buffers get no
/// garbage.
const MOST_VEILED_BYTES: usize = 256 << 20;

/// The part of a ledger that changes.
pub struct Book {
    buffers: NumberMap<u64, Buffer>,
    /// The buffers that are sent from. `incoming` has those that await data, no two of which overlap.
    outgoing: Index,
    incoming: Index,
    next_id: u64,
    veiled_bytes: usize,
    late_writes: LateWrites,
    checker: Option<Arc<dyn Checker>>,
    is_strict: bool,
    worst_case: Option<WorstCase>,
    sleep: fn(Interval),
}

/// Posts and completions.
impl Book {
    pub(super) fn new(limits: &Limits, checker: Option<Arc<dyn Checker>>, sleep: fn(Interval)) -> Self {
        Self {
            buffers: NumberMap::default(),
            outgoing: Index::default(),
            incoming: Index::default(),
            next_id: 0,
            veiled_bytes: 0,
            late_writes: LateWrites::default(),
            checker,
            is_strict: limits.strict,
            worst_case: limits.worst_case.map(WorstCase::new),
            sleep,
        }
    }

    /// Adds a request's buffers. Returns their ids, and the `wr_id` of any request that they clash with.
    pub(super) fn lend(
        &mut self,
        spans: Vec<Span>,
        purpose: Purpose,
        wr_id: u64,
    ) -> (Range<u64>, Option<u64>) {
        let ids = self.next_id..self.next_id + spans.len() as u64;
        self.next_id = ids.end;
        let mut clashes = Vec::new();
        for (id, span) in ids.clone().zip(spans) {
            let place = span.place();
            if self.late_writes.overlaps(&place) {
                self.land_late_writes();
            }
            let mut buffer = Buffer::new(span, purpose, wr_id, self.checker.clone());
            if purpose == Purpose::Send {
                clashes.push(self.watch_outgoing(&mut buffer, &place));
                self.outgoing.insert(&place, id);
            } else {
                clashes.push(self.hide_incoming(&mut buffer, &place));
                self.incoming.insert(&place, id);
            }
            self.buffers.insert(id, buffer);
        }
        // Receives may legitimately share one entry, as scratch space for the GRH or for excess bytes.
        let is_clash = purpose == Purpose::Send || clashes.iter().all(Option::is_some);
        (ids, clashes.into_iter().flatten().next().filter(|_| is_clash))
    }

    /// Starts watching a send buffer. Returns the `wr_id` of an unfinished READ or atomic that writes to it.
    fn watch_outgoing(&mut self, buffer: &mut Buffer, place: &Range<u128>) -> Option<u64> {
        let mut raced = None;
        for id in Vec::from_iter(self.incoming.overlapping(place)) {
            match self.buffers.get_mut(&id).filter(|other| other.purpose == Purpose::Response) {
                Some(response) => (response.is_raced, raced) = (true, Some(response.wr_id)),
                None => self.disclose(id),
            }
        }
        if raced.is_none() && buffer.check() && self.is_strict {
            buffer.take_checksum();
        }
        raced
    }

    /// Hides a buffer that awaits data. If it is a receive, returns the `wr_id` of another unfinished receive
    /// with the same bytes.
    fn hide_incoming(&mut self, buffer: &mut Buffer, place: &Range<u128>) -> Option<u64> {
        let others = Vec::from_iter(self.incoming.overlapping(place));
        let is_twin = |other: &&Buffer| {
            other.purpose == Purpose::Receive
                && buffer.purpose == Purpose::Receive
                && other.stage != Stage::Finished
        };
        let twin = others.iter().filter_map(|id| self.buffers.get(id)).find(is_twin).map(|other| other.wr_id);
        let is_shared = !others.is_empty() || self.outgoing.overlapping(place).next().is_some();
        for id in others {
            self.disclose(id);
        }
        if buffer.check() && !is_shared {
            if let Some(worst_case) =
                self.worst_case.as_mut().filter(|_| self.veiled_bytes < MOST_VEILED_BYTES)
            {
                // Avoid zero, all ones and ASCII, which programs use as markers.
                buffer.veil(0x80 + (worst_case.garbage() % 0x7f) as u8);
                self.veiled_bytes += buffer.veiled_bytes();
            }
            if self.is_strict && buffer.purpose == Purpose::Receive {
                buffer.take_checksum();
            }
            buffer.set_poisoned(true);
        }
        twin
    }

    /// Returns true if the program has changed the buffer. A checker also reports it if it has been freed.
    pub(super) fn is_changed(&mut self, id: u64) -> bool {
        self.buffers.get_mut(&id).is_some_and(|buffer| buffer.check() && buffer.is_changed())
    }

    pub(super) fn set_stage(&mut self, id: u64, stage: Stage) {
        if let Some(buffer) = self.buffers.get_mut(&id) {
            buffer.stage = stage;
        }
    }

    fn take(&mut self, id: u64) -> Option<Buffer> {
        let buffer = self.buffers.remove(&id)?;
        let index = if buffer.purpose == Purpose::Send { &mut self.outgoing } else { &mut self.incoming };
        index.remove(&buffer.span.place(), id);
        self.veiled_bytes -= buffer.veiled_bytes();
        Some(buffer)
    }

    pub(super) fn remove(&mut self, id: u64) {
        self.take(id);
    }

    pub(super) fn disclose(&mut self, id: u64) {
        if let Some(mut buffer) = self.take(id) {
            buffer.unveil();
        }
    }

    /// Drops the buffers in a region that is being deregistered. Delivered data is put in place. Other
    /// buffers are not touched, since the program may have freed them.
    pub(super) fn forget(&mut self, memory: &Arc<dyn Memory>) {
        self.land_late_writes();
        let place = Span { memory: memory.clone(), offset: 0, len: memory.size() }.place();
        for id in Vec::from_iter(self.outgoing.overlapping(&place).chain(self.incoming.overlapping(&place))) {
            match self.buffers.get(&id).filter(|buffer| Arc::ptr_eq(&buffer.span.memory, memory)) {
                Some(buffer) if buffer.stage == Stage::Finished => self.disclose(id),
                Some(_) => self.remove(id),
                None => {}
            }
        }
    }
}

/// The device's accesses.
impl Book {
    pub(super) fn has_late_writes(&self) -> bool {
        !self.late_writes.is_empty()
    }

    pub(super) fn land_late_writes(&mut self) {
        self.late_writes.land();
    }

    /// Discloses the hidden buffers that overlap `place`, except those for which `stay` returns true. Returns
    /// the latter.
    fn disclose_at(&mut self, place: &Range<u128>, stay: impl Fn(&Buffer) -> bool) -> Vec<u64> {
        let (staying, others): (Vec<_>, Vec<_>) =
            self.incoming.overlapping(place).partition(|id| self.buffers.get(id).is_some_and(&stay));
        for id in others {
            self.disclose(id);
        }
        staying
    }

    /// Stops watching send buffers at `place`, where the device is about to write. Their checksums would
    /// blame the program.
    fn forget_outgoing_at(&mut self, place: &Range<u128>) {
        for id in Vec::from_iter(self.outgoing.overlapping(place)) {
            self.remove(id);
        }
    }

    /// Returns the checker, if any of these buffers is poisoned.
    fn objector(&self, ids: &[u64]) -> Option<&dyn Checker> {
        let is_poisoned = ids.iter().filter_map(|id| self.buffers.get(id)).any(Buffer::is_poisoned);
        self.checker.as_deref().filter(|_| is_poisoned)
    }

    pub(super) fn read(&mut self, span: &Span, into: &mut [u8]) -> Result<(), Fault> {
        if self.late_writes.overlaps(&span.place()) {
            self.land_late_writes();
        }
        let hidden = self.disclose_at(&span.place(), |buffer| buffer.is_raced);
        excused(self.objector(&hidden), || span.memory.read(span.offset, into))?;
        if let Some(checker) = &self.checker {
            checker.define(addresses_of(into));
        }
        Ok(())
    }

    pub(super) fn write(&mut self, span: &Span, from: &[u8], is_relaxed: bool) -> Result<(), Fault> {
        let place = span.place();
        if !is_relaxed || self.late_writes.overlaps(&place) {
            self.land_late_writes();
        }
        self.forget_outgoing_at(&place);
        let is_its_data = |buffer: &Buffer| {
            let own = buffer.span.place();
            buffer.stage == Stage::Filling && own.start <= place.start && place.end <= own.end
        };
        let hidden = self.disclose_at(&place, is_its_data);
        let kept = match (hidden.first().and_then(|id| self.buffers.get_mut(id)), &mut self.worst_case) {
            (Some(buffer), _) => buffer.fill(place.start, from),
            (None, Some(worst_case)) if is_relaxed => {
                self.late_writes.keep(span, from, worst_case.garbage() % 3 == 0)
            }
            (None, _) => 0,
        };
        if kept < from.len() {
            excused(self.objector(&hidden), || span.memory.write(span.offset + kept as u64, &from[kept..]))?;
        }
        // A checker does not see what the kernel copies.
        if let Some((checker, range)) = self.checker.as_ref().zip(span.addresses()) {
            checker.define(range);
        }
        Ok(())
    }

    pub(super) fn update(&mut self, span: &Span, change: &dyn Fn(u64) -> u64) -> Result<u64, Fault> {
        self.land_late_writes();
        self.forget_outgoing_at(&span.place());
        self.disclose_at(&span.place(), |_| false);
        let Some(pause) = self.worst_case.as_mut().and_then(|it| it.delay(Delay::AtomicStore)) else {
            return span.memory.update(span.offset, change);
        };
        // Like a card's, this is atomic against the device's other atomics (by the ledger's lock), but not
        // against the CPU's.
        let old = span.memory.update(span.offset, &|old| old)?;
        let new = change(old);
        if new != old {
            (self.sleep)(pause);
            span.memory.update(span.offset, &|_| new)?;
        }
        Ok(old)
    }
}
