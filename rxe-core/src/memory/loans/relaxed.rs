//! The parts of WRITEs with relaxed ordering that later bytes have overtaken.

use std::ops::Range;

use super::Span;
use super::index::Index;

#[derive(Default)]
pub(super) struct LateWrites {
    writes: Vec<(Span, Vec<u8>)>,
    index: Index,
}

impl LateWrites {
    pub fn is_empty(&self) -> bool {
        self.writes.is_empty()
    }

    pub fn overlaps(&self, place: &Range<u128>) -> bool {
        self.index.overlapping(place).next().is_some()
    }

    /// Keeps all of `data` for `span`, or all but its last word. Returns how much it has kept.
    pub fn keep(&mut self, span: &Span, data: &[u8], keeps_last_word: bool) -> usize {
        let place = span.place();
        let last_word = ((place.end - 1) & !7).max(place.start);
        let count = if keeps_last_word { data.len() } else { (last_word - place.start) as usize };
        if count > 0 {
            let kept = Span { len: count as u64, ..span.clone() };
            self.index.insert(&kept.place(), self.writes.len() as u64);
            self.writes.push((kept, data[..count].to_vec()));
        }
        count
    }

    /// Writes them all, the newest first.
    pub fn land(&mut self) {
        for (span, data) in std::mem::take(self).writes.into_iter().rev() {
            // Memory that has gone is reported as a stale region.
            let _ = span.memory.write(span.offset, &data);
        }
    }
}
