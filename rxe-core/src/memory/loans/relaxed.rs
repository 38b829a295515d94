//! Holds back parts of relaxed-ordering WRITEs with `--worst-case`, so that later bytes overtake them.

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

    /// Holds back `data` for `span`, except its last word unless `keeps_last_word`. Returns how many bytes it
    /// held.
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

    /// Writes all held data to memory, newest first.
    pub fn land(&mut self) {
        for (span, data) in std::mem::take(self).writes.into_iter().rev() {
            // Unmapped memory is reported elsewhere, as a stale region.
            let _ = span.memory.write(span.offset, &data);
        }
    }
}
