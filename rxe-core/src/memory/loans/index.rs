//! Finding the ranges that overlap a given one.

use std::collections::BTreeMap;
use std::ops::Range;

/// Numbered ranges, none of them empty or longer than 4 GiB, which may overlap.
///
/// Ranges are sorted by class, which is the logarithm of their length, and then by start. So a search of each
/// class needs to look back only as far as that class's longest range could reach.
#[derive(Default)]
pub(super) struct Index {
    /// The end of each range, by its class, start and number.
    ends: BTreeMap<(u32, u128, u64), u128>,
}

fn key(range: &Range<u128>, id: u64) -> (u32, u128, u64) {
    ((range.end - range.start).ilog2(), range.start, id)
}

impl Index {
    pub fn insert(&mut self, range: &Range<u128>, id: u64) {
        self.ends.insert(key(range, id), range.end);
    }

    pub fn remove(&mut self, range: &Range<u128>, id: u64) {
        self.ends.remove(&key(range, id));
    }

    pub fn overlapping(&self, range: &Range<u128>) -> impl Iterator<Item = u64> {
        let Range { start, end } = *range;
        let class_from = |class| self.ends.range((class, 0, 0)..).next().map(|(key, _)| key.0);
        std::iter::successors(class_from(0), move |class| class_from(class + 1))
            .flat_map(move |class| {
                self.ends.range((class, start.saturating_sub(2 << class), 0)..(class, end, 0))
            })
            .filter(move |&(_, &its_end)| its_end > start)
            .map(|(key, _)| key.2)
    }
}

#[test]
fn a_search_finds_what_a_scan_does() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut draw = || {
        let (start, scale) = (rng.u128(..5000), rng.u32(1..12));
        start..start + rng.u128(1..1 << scale)
    };
    let (mut index, ranges) = (Index::default(), Vec::from_iter((0..200).map(|id| (id, draw()))));
    ranges.iter().for_each(|(id, range)| index.insert(range, *id));
    ranges[100..].iter().for_each(|(id, range)| index.remove(range, *id));
    for wanted in (0..500).map(|_| draw()) {
        let scanned = ranges[..100].iter().filter(|(_, it)| it.start < wanted.end && wanted.start < it.end);
        let mut found = Vec::from_iter(index.overlapping(&wanted));
        found.sort_unstable();
        assert_eq!(found, Vec::from_iter(scanned.map(|(id, _)| *id)));
    }
}
